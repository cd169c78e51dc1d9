"""What a step found and did."""

from collections import Counter
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NonFinite:
    """A gradient that made a step skip, with counts of its elements."""

    name: str
    rank: int
    nans: int
    infs: int
    too_large: int
    """Finite, but the square would overflow float32."""


@dataclass(frozen=True)
class Report:
    """One step. Groups are keyed by their "name" if it is unique, and else by their index."""

    step: int
    """Counts from 1, skipped steps included."""
    skipped: bool
    reason: str | None
    grad_norm: float
    """Unscaled, before clipping. Not finite if a gradient is not."""
    group_norms: dict[str | int, float]
    clip_coef: float
    """The smallest of the groups'."""
    group_clip_coefs: dict[str | int, float]
    loss_scale: float
    """The one that this step's gradients carried."""
    next_loss_scale: float
    non_finite: list[NonFinite]
    timings: dict[str, float]
    """Seconds in each phase."""
    threads: int
    """Those that the host was given for the update. 0 if a GPU did it."""


def make_report(values: dict[str, Any]) -> Report:
    groups = values.pop("groups")
    uses = Counter(name for name, _, _ in groups)
    keyed = {
        name if name and uses[name] == 1 else index: numbers
        for index, (name, *numbers) in enumerate(groups)
    }
    values["group_norms"] = {key: norm for key, (norm, _) in keyed.items()}
    values["group_clip_coefs"] = {key: coef for key, (_, coef) in keyed.items()}
    values["non_finite"] = [NonFinite(*counts) for counts in values["non_finite"]]
    return Report(**values)

"""The report of one step."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class NonFinite:
    """A gradient that made a step skip, with counts of its elements."""

    name: str
    rank: int
    nans: int
    infs: int
    too_large: int
    """The count of finite elements whose square would overflow float32."""


@dataclass(frozen=True)
class Growth:
    """A tensor's share in a spike, as unscaled 2-norms of its gradient in the unsplit model."""

    name: str
    norm: float
    usual: float | None
    """The norm in one of the last 32 steps that were taken. None just after a resume."""


@dataclass(frozen=True)
class Mismatch:
    name: str
    tensor: str
    """"weight", or a key of the optimizer's state."""
    ranks: list[int]
    """The ranks outside the majority; all replicas if there is none."""


@dataclass(frozen=True)
class Report:
    """One step. Groups are keyed by their "name" if it is unique, and else by their index."""

    step: int
    """The step's number from 1, skipped steps included."""
    skipped: bool
    reason: str | None
    """Why the step was skipped: None, "non_finite" or "spike"."""
    grad_norm: float
    """The unscaled gradient norm before clipping. Not finite if a gradient is not."""
    group_norms: dict[str | int, float]
    clip_coef: float
    """The smallest of the groups' clip coefficients."""
    group_clip_coefs: dict[str | int, float]
    loss_scale: float
    """The loss scale that this step's gradients carried."""
    next_loss_scale: float
    non_finite: list[NonFinite]
    timings: dict[str, float]
    """Seconds in each phase."""
    threads: int
    """The CPU threads that the update was given. 0 if a GPU did it."""
    spike_limit: float | None = None
    """The norm past which this step was to be skipped."""
    grown: list[Growth] = field(default_factory=list)
    """On a spike, the five tensors that grew most, in that order."""
    mismatches: list[Mismatch] = field(default_factory=list)
    """The mismatches that `check_replicas_every` found after this step."""

    def as_dict(self) -> dict[str, float]:
        """The report as a flat dict of numbers, for TensorBoard or W&B."""
        flat = {
            "step": self.step,
            "skipped": int(self.skipped),
            "spike": int(self.reason == "spike"),
            "non_finite_tensors": len(self.non_finite),
            "replica_mismatches": len(self.mismatches),
            "grad_norm": self.grad_norm,
            "clip_coef": self.clip_coef,
            "loss_scale": self.loss_scale,
        }
        if self.spike_limit is not None:
            flat["spike_limit"] = self.spike_limit
        if len(self.group_norms) > 1:
            flat |= {f"group_norm/{key}": norm for key, norm in self.group_norms.items()}
            flat |= {f"group_clip_coef/{key}": coef for key, coef in self.group_clip_coefs.items()}
        return flat | {f"seconds/{phase}": seconds for phase, seconds in self.timings.items()}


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
    values["grown"] = [Growth(*tensor) for tensor in values["grown"]]
    values["mismatches"] = [Mismatch(*found) for found in values["mismatches"]]
    return Report(**values)

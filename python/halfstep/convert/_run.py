"""Another library's saved run, matched to a live optimizer but not yet loaded."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from halfstep._params import Group


@dataclass(frozen=True)
class Moments:
    step: int
    exp_avg: Tensor
    exp_avg_sq: Tensor


@dataclass(frozen=True)
class Saved:
    """One parameter's state. Where they can, its tensors view the source."""

    master: Tensor | None
    """None if the saved optimizer kept no master for the parameter."""
    moments: Moments | None
    """None if the parameter was never stepped."""


@dataclass(frozen=True)
class DynamicScale:
    policy: str
    settings: dict[str, Any]
    """The settings that the checkpoint has, as keywords of DynamicLossScale."""
    scale: float
    clean_steps: int
    hysteresis_left: int = 1
    overflows: int | None = None
    """Overflows since the last growth, which InternEvo saves in place of `hysteresis_left`."""


@dataclass
class Run:
    scale: DynamicScale | float | None
    max_grad_norm: float | None = None
    """0 is no clipping, and None is unknown."""
    steps: Any = None
    """The step count, skipped steps included. None is unknown."""
    state: dict[Tensor, Saved] = field(default_factory=dict)
    settings: dict[int, Group] = field(default_factory=dict)
    """The saved settings, by the index of the live group."""
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Buffers and frozen weights, each with its saved value."""

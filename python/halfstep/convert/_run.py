"""A peer's run, matched to a live optimizer but not yet loaded."""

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
    """None where the peer kept it only in the model."""
    moments: Moments | None
    """None if the parameter was never stepped."""


@dataclass(frozen=True)
class DynamicScale:
    policy: str
    settings: dict[str, Any]
    """Those that the source tells, as keywords of DynamicLossScale."""
    scale: float
    clean_steps: int
    hysteresis_left: int = 1
    overflows: int | None = None
    """Since the last growth, from a peer that counts these in place of `hysteresis_left`."""


@dataclass
class Run:
    scale: DynamicScale | float | None
    max_grad_norm: float | None = None
    """0 is no clipping, and None is unknown."""
    steps: Any = None
    """Skipped ones included. None is unknown."""
    state: dict[Tensor, Saved] = field(default_factory=dict)
    settings: dict[int, Group] = field(default_factory=dict)
    """By the index of the live group."""
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Buffers and frozen weights, each with its saved value."""

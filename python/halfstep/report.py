"""The report of one step."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class NonFinite:
    """A gradient that made the optimizer skip a step. See `Report.non_finite`.

    Attributes:
        name: the parameter's name.
        rank: the rank that found it.
        nans: the number of NaN elements.
        infs: the number of infinite elements.
        too_large: the number of finite elements whose square would overflow float32.
    """

    name: str
    rank: int
    nans: int
    infs: int
    too_large: int


@dataclass(frozen=True)
class Growth:
    """A tensor whose gradient grew in a spike. See `Report.grown`.

    Attributes:
        name: the parameter's name.
        norm: the unscaled 2-norm of its whole gradient in this step.
        usual: the same norm in one of the last 32 steps that were taken. It is None just after a
            resume or `add_param_group`.
    """

    name: str
    norm: float
    usual: float | None


@dataclass(frozen=True)
class Mismatch:
    """A tensor that differs between ranks that should hold equal copies. See `check_replicas`.

    Attributes:
        name: the parameter's name.
        tensor: "weight", or a key of the optimizer's `state[p]`.
        ranks: the ranks that differ from the majority, or all replicas if there is no majority.
    """

    name: str
    tensor: str
    ranks: list[int]


@dataclass(frozen=True)
class Report:
    """What one call of `step` did. Read it from `Optimizer.report`.

    The `logging` logger "halfstep" also gets each change of the loss scale at INFO, and each
    skipped step: at INFO if a dynamic loss scale explains it, and otherwise at WARNING.

    Attributes:
        step: the number of calls of `step` so far, skipped steps included.
        skipped: whether the update was skipped.
        reason: why it was skipped: None, "non_finite" or "spike".
        grad_norm: the unscaled gradient norm before clipping. It is not finite if a gradient is
            not.
        group_norms: the same norm for each parameter group. A group's key is its "name" if that is
            unique, and otherwise its index.
        clip_coef: the factor that clipping applied, or the smallest of the groups' factors.
        group_clip_coefs: that factor for each parameter group.
        loss_scale: the loss scale that this step's gradients carried.
        next_loss_scale: the loss scale for the next step.
        non_finite: a `NonFinite` for each gradient that made the optimizer skip the step.
        timings: the seconds spent in "prepare", "measure", "combine", "decide" and "update".
        threads: the number of CPU threads that the update was given, or 0 if a GPU ran it.
        spike_limit: with `skip_spikes`, the norm above which this step counts as a spike.
        grown: after a spike, a `Growth` for the five tensors that grew most, in that order.
        mismatches: each `Mismatch` that `check_replicas_every` found after this step.
    """

    step: int
    skipped: bool
    reason: str | None
    grad_norm: float
    group_norms: dict[str | int, float]
    clip_coef: float
    group_clip_coefs: dict[str | int, float]
    loss_scale: float
    next_loss_scale: float
    non_finite: list[NonFinite]
    timings: dict[str, float]
    threads: int
    spike_limit: float | None = None
    grown: list[Growth] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)

    def as_dict(self) -> dict[str, float]:
        """Returns the report as a flat dict of numbers, for TensorBoard or W&B."""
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

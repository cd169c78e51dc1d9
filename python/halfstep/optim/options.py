"""The keywords that all optimizers share."""

import copy
import os
from dataclasses import dataclass
from typing import Any, TypedDict

import torch.distributed as dist

from halfstep import _native
from halfstep._params import Models
from halfstep._values import checked_seed, integer, local_path, norm_order, number, optional
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Choice, Parallel
from halfstep.distributed.zero.settings import Zero
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.loss_scale import DynamicLossScale


@dataclass(frozen=True)
class SpikeGuard:
    """Skips a step whose gradient norm is far above those of the last steps that were taken.

    Args:
        sigmas: a spike is more than this many standard deviations over their mean,
        min_ratio: and more than this many times the mean.
        window: how many norms count. At most 1024.
        armed_after: no step is skipped until this many are known.
        patience: after this many skips in a row, the new level is accepted.
    """

    sigmas: float = 6.0
    min_ratio: float = 2.5
    window: int = 128
    armed_after: int = 64
    patience: int = 3

    def native(self) -> _native.SpikeGuard:
        return _native.SpikeGuard(
            number("sigmas", self.sigmas),
            number("min_ratio", self.min_ratio),
            integer("window", self.window),
            integer("armed_after", self.armed_after),
            integer("patience", self.patience),
        )


class Keywords(TypedDict, total=False):
    max_grad_norm: float | None
    norm_type: float | str
    clip_per_group: bool
    loss_scale: float | str | DynamicLossScale | None
    max_skipped_steps: int | None
    accumulate_in_fp32: bool
    moments: str
    master_weights: bool
    seed: int
    offload: bool
    parallel: Choice
    zero: int | Zero
    model: Models | None
    skip_spikes: bool | SpikeGuard
    log_path: str | os.PathLike[str] | None
    log_tensors_every: int
    check_replicas_every: int | None


class Options:
    """The checked keywords that an optimizer keeps."""

    def __init__(self, given: Keywords, choice: Choice, chosen: Parallel | None) -> None:
        if unknown := sorted(given.keys() - Keywords.__annotations__.keys()):
            raise ArgumentTypeError(
                f"The optimizer got an unexpected keyword argument {unknown[0]!r}."
            )
        self.max_grad_norm = optional(number, "max_grad_norm", given.get("max_grad_norm"))
        self.norm_type = norm_order(given.get("norm_type", 2.0))
        self.clip_per_group = bool(given.get("clip_per_group"))
        self.scale = _choose_scale(given.get("loss_scale", "auto"))  # None stands for "auto".
        most_skips = given.get("max_skipped_steps", 100)
        self.max_skipped_steps = optional(integer, "max_skipped_steps", most_skips)
        self.sums_in_fp32 = bool(given.get("accumulate_in_fp32"))
        self.seed = checked_seed(given.get("seed", 0))
        self.offload = bool(given.get("offload"))
        self.parallel = choice  # As the user gave it, and not as chosen from the parameters.
        self.guard = _choose_guard(given.get("skip_spikes"))
        self.log_path = _choose_path(given.get("log_path"), chosen)
        self.log_tensors_every = integer("log_tensors_every", given.get("log_tensors_every", 100))
        self.check_replicas_every = _choose_period(given.get("check_replicas_every"), choice)

    def for_copy(self) -> "Options":
        """The options for a copied optimizer, which writes no log and compares no replicas."""
        copied = copy.copy(self)
        copied.log_path, copied.check_replicas_every = b"", None
        return copied

    def for_engine(self) -> dict[str, Any]:
        same = (
            *("max_grad_norm", "norm_type", "clip_per_group", "max_skipped_steps", "sums_in_fp32"),
            *("seed", "offload", "log_path", "log_tensors_every"),
        )
        scale = self.scale._native if isinstance(self.scale, DynamicLossScale) else self.scale
        guard = self.guard and self.guard.native()
        return {k: getattr(self, k) for k in same} | {"loss_scale": scale, "skip_spikes": guard}


def _choose_scale(choice: float | str | DynamicLossScale | None) -> float | DynamicLossScale | None:
    if isinstance(choice, DynamicLossScale):
        return choice
    if not isinstance(choice, str):
        return 1.0 if choice is None else number("loss_scale", choice)
    if choice not in ("auto", "dynamic"):
        raise ArgumentError(
            "loss_scale must be 'auto', 'dynamic', None, a number or a DynamicLossScale, "
            f"not {choice!r}."
        )
    return DynamicLossScale() if choice == "dynamic" else None


def _choose_guard(choice: bool | SpikeGuard | None) -> SpikeGuard | None:
    if isinstance(choice, SpikeGuard):
        return choice
    if choice not in (True, False, None):
        raise ArgumentTypeError(f"skip_spikes must be True, False or a SpikeGuard, not {choice!r}.")
    return SpikeGuard() if choice else None


def _choose_path(path: str | os.PathLike[str] | None, parallel: Parallel | None) -> bytes:
    """This rank's log path, or empty. Optimizers that step locally, as under DDP, look alike."""
    if path is None:
        return b""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"log_path must be a path or None, not {path!r}.")
    if not os.fspath(path):
        raise ArgumentError("log_path is empty. Pass None for no log.")
    encoded = local_path(path)
    rank = dist.get_rank() if communicator.is_running() else 0
    if b"{rank}" in encoded:
        return encoded.replace(b"{rank}", b"%d" % rank)
    if rank == 0 or (parallel is not None and parallel.group is None):
        return encoded
    return encoded if parallel and 0 in dist.get_process_group_ranks(parallel.group) else b""


def _choose_period(every: int | None, parallel: Choice) -> int | None:
    if every is None:
        return None
    if integer("check_replicas_every", every) < 1:
        raise ArgumentError(f"check_replicas_every must be at least 1, or None, not {every}.")
    if parallel is False:
        raise ArgumentError(
            "check_replicas_every needs the other ranks, and parallel=False forbids that."
        )
    return int(every)

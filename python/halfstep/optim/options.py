"""The keywords that all optimizers share."""

import os
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch.distributed as dist

from halfstep._params import Models
from halfstep._values import checked_seed, integer, local_path, norm_order, number, optional
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Choice, Parallel
from halfstep.distributed.zero.settings import Zero
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.loss_scale import DynamicLossScale
from halfstep.optim.spike_guard import SpikeGuard, choose_guard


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


@dataclass
class Options:
    """The validated keywords that an optimizer keeps."""

    max_grad_norm: float | None
    norm_type: float
    clip_per_group: bool
    scale: float | DynamicLossScale | None
    """None stands for "auto"."""
    max_skipped_steps: int | None
    sums_in_fp32: bool
    seed: int
    offload: bool
    parallel: Choice
    """The argument as it was given, and not as it was resolved from the parameters."""
    guard: SpikeGuard | None
    log_path: bytes
    log_tensors_every: int
    check_replicas_every: int | None

    @staticmethod
    def of(given: Keywords, choice: Choice, chosen: Parallel | None) -> "Options":
        if unknown := sorted(given.keys() - Keywords.__annotations__.keys()):
            raise ArgumentTypeError(
                f"The optimizer got an unexpected keyword argument {unknown[0]!r}."
            )
        return Options(
            optional(number, "max_grad_norm", given.get("max_grad_norm")),
            norm_order(given.get("norm_type", 2.0)),
            bool(given.get("clip_per_group")),
            _choose_scale(given.get("loss_scale", "auto")),
            optional(integer, "max_skipped_steps", given.get("max_skipped_steps", 100)),
            bool(given.get("accumulate_in_fp32")),
            checked_seed(given.get("seed", 0)),
            bool(given.get("offload")),
            choice,
            choose_guard(given.get("skip_spikes")),
            _choose_path(given.get("log_path"), chosen),
            integer("log_tensors_every", given.get("log_tensors_every", 100)),
            _choose_period(given.get("check_replicas_every"), choice),
        )

    def for_copy(self) -> "Options":
        """The options for a copied optimizer, which writes no log and compares no replicas."""
        return replace(self, log_path=b"", check_replicas_every=None)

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

"""The values of the keywords that all optimizers share, checked."""

import copy
import os
from typing import Any

import torch.distributed as dist

from halfstep._values import checked_seed, integer, local_path, norm_order, number, optional
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Choice, Parallel
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.loss_scale import DynamicLossScale
from halfstep.optim.keywords import DEFAULTS, EMA, Keywords, Offload, SpikeGuard


class Options:
    """The checked keywords that an optimizer keeps."""

    def __init__(self, given: Keywords, choice: Choice, chosen: Parallel | None) -> None:
        given = DEFAULTS | given
        self.max_grad_norm = optional(number, "max_grad_norm", given["max_grad_norm"])
        self.norm_type = norm_order(given["norm_type"])
        self.clip_per_group = bool(given["clip_per_group"])
        self.scale = _choose_scale(given["loss_scale"])  # None stands for "auto".
        most_skips = given["max_skipped_steps"]
        self.max_skipped_steps = optional(integer, "max_skipped_steps", most_skips)
        self.sums_in_fp32 = bool(given["accumulate_in_fp32"])
        self.seed = checked_seed(given["seed"])
        self.offload = _choose_offload(given["offload"])
        self.parallel = choice  # As the user gave it, and not as chosen from the parameters.
        self.guard = _choose_guard(given["skip_spikes"])
        self.ema = _choose_ema(given["ema"])
        self.log_path = _choose_path(given["log_path"], chosen)
        self.log_tensors_every = integer("log_tensors_every", given["log_tensors_every"])
        self.check_replicas_every = _choose_period(given["check_replicas_every"], choice)

    def for_copy(self) -> "Options":
        """The options for a copied optimizer, which writes no log and compares no replicas."""
        copied = copy.copy(self)
        copied.log_path, copied.check_replicas_every = b"", None
        return copied

    def describe(self) -> dict[str, object]:
        """The options that `repr` shows. It waits for no GPU, so a dynamic scale has no value."""
        scale = self.scale
        if isinstance(scale, DynamicLossScale):
            shown = f"dynamic ({scale.policy})"
        else:
            shown = "auto" if scale is None else "None" if scale == 1 else str(scale)
        others = {
            "norm_type": self.norm_type != 2 and self.norm_type,
            "clip_per_group": self.clip_per_group,
            "accumulate_in_fp32": self.sums_in_fp32,
            "offload": self.offload == Offload() or self.offload,
            "skip_spikes": self.guard,
            "ema": self.ema,
        }
        always = {"max_grad_norm": self.max_grad_norm, "loss_scale": shown}
        return always | {name: value for name, value in others.items() if value}

    def for_engine(self) -> dict[str, Any]:
        same = (
            *("max_grad_norm", "norm_type", "clip_per_group", "max_skipped_steps", "sums_in_fp32"),
            *("seed", "log_path", "log_tensors_every"),
        )
        scale = self.scale._native if isinstance(self.scale, DynamicLossScale) else self.scale
        guard = self.guard and self.guard.native()
        others = {"loss_scale": scale, "skip_spikes": guard, "ema": self.ema and self.ema.native()}
        return {k: getattr(self, k) for k in same} | others | {"offload": self.offload}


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


def _choose_offload(choice: bool | Offload | None) -> Offload | None:
    if isinstance(choice, Offload):
        return choice
    if choice not in (True, False, None):
        raise ArgumentTypeError(f"offload must be True, False or an Offload, not {choice!r}.")
    return Offload() if choice else None


def _choose_ema(choice: float | EMA | None) -> EMA | None:
    if isinstance(choice, bool):
        raise ArgumentTypeError(f"ema must be a decay such as 0.999, an EMA or None, not {choice}.")
    return choice if isinstance(choice, EMA | None) else EMA(number("ema", choice))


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

"""Reads the state dict of the Adam inside a DeepSpeed, Megatron or InternEvo optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep._params import Group
from halfstep._values import fields, integer, number
from halfstep.convert._run import Moments
from halfstep.errors import CheckpointError
from halfstep.optim.groups import OWN_KEYS
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.run_state import RUN_KEY

_STATE = {"step", "exp_avg", "exp_avg_sq"}
# Settings that only LAMB has. Its state looks like Adam's.
_LAMB = ("max_coeff", "grad_averaging")
_TORCH_FLAGS = ("capturable", "decoupled_weight_decay", "differentiable", "foreach", "fused")
_NOT_CARRIED = (*OWN_KEYS, RUN_KEY, "name", "step", "bias_correction", *_TORCH_FLAGS)


@dataclass(frozen=True)
class AdamGroup:
    settings: Group
    moments: list[Moments | None]
    """The moments of each tensor that the saved Adam stepped, in its order."""


def read_adam(saved: Any, decoupled: bool | None = None) -> list[AdamGroup]:
    """Reads the groups. `decoupled` is the kind of weight decay if they omit it, or None."""
    state, groups = fields("The inner optimizer's state", saved, "state", "param_groups")
    found = []
    for index, group in enumerate(groups):
        settings = _settings_of(index, group, decoupled)
        # Fused Adams count steps in the group, and Megatron's sharded saves count them once.
        step = state.get("common_step", group.get("step"))
        moments = [moments_of(state.get(key), step) for key in group["params"]]
        found.append(AdamGroup(settings, moments))
    return found


def moments_of(entry: Mapping[str, Any] | None, shared_step: Any) -> Moments | None:
    if not entry:
        return None
    if set(entry) | {"step"} != _STATE:
        raise CheckpointError(
            f"The saved optimizer is not plain Adam or AdamW: its state has {list(entry)}."
        )
    step = integer("The saved step count", entry.get("step", shared_step))
    return Moments(step, entry["exp_avg"], entry["exp_avg_sq"])


def _settings_of(index: int, group: Group, decoupled: bool | None) -> Group:
    # Of torch's optimizers with these settings, only Adam and AdamW have `amsgrad`.
    is_variant = "decoupled_weight_decay" in group and "amsgrad" not in group
    if "betas" not in group or "eps" not in group or is_variant or any(k in group for k in _LAMB):
        raise CheckpointError(
            f"The saved optimizer is not Adam or AdamW: group {index} has {list(group)}."
        )
    for key, usual in (("amsgrad", False), ("bias_correction", True), ("correct_bias", True)):
        if bool(group.get(key, usual)) != usual:
            raise CheckpointError(f"Saved group {index} has {key}={not usual}, unlike plain Adam.")
    decay = number("weight_decay", group.get("weight_decay", 0))
    # Keys that schedulers keep in a group are carried over.
    notes = {k: v for k, v in group.items() if isinstance(v, int | float | str)}
    carried: Group = {k: v for k, v in notes.items() if k not in _NOT_CARRIED}
    if decay != 0 and (kind := group.get("decoupled_weight_decay", decoupled)) is not None:
        carried["decoupled_weight_decay"] = bool(kind)
    return carried | {
        "lr": number("lr", group["lr"]),
        "betas": tuple(number("betas", beta) for beta in group["betas"]),
        "eps": number("eps", group["eps"]),
        "weight_decay": decay,
        "maximize": bool(group.get("maximize")),
        "amsgrad": False,
    }


def pair_groups(opt: Optimizer, saved: Sequence[AdamGroup]) -> list[tuple[int, int]]:
    """Pairs live with saved group indices. If the counts differ, untrained groups are left out."""
    if len(saved) == len(opt.param_groups):
        return [(index, index) for index in range(len(saved))]
    ours = [i for i, group in enumerate(opt.param_groups) if trainable(group["params"])]
    theirs = [i for i, group in enumerate(saved) if group.moments]
    if len(ours) != len(theirs):
        raise CheckpointError(
            f"The checkpoint has {len(theirs)} parameter groups, and the optimizer {len(ours)}. "
            "It has no names, so the optimizer needs the same groups in the same order."
        )
    return list(zip(ours, theirs, strict=True))


def trainable(params: Sequence[Tensor]) -> list[Tensor]:
    return [param for param in params if param.requires_grad]


def listed_params(opt: Optimizer, index: int, saved: AdamGroup) -> list[Tensor]:
    """The parameters of a live group that a saved one lists. Frozen ones may be left out."""
    params: list[Tensor] = opt.param_groups[index]["params"]
    for candidates in (params, trainable(params)):
        if len(candidates) == len(saved.moments):
            return candidates
    raise CheckpointError(
        f"Group {index} has {len(saved.moments)} parameters in the checkpoint, but {len(params)} "
        f"in the optimizer, of which {len(trainable(params))} are not frozen."
    )


def check_dense(what: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise CheckpointError(f"{what} is not a dense tensor with values.")

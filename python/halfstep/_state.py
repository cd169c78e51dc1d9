"""Moves state between torch's dicts and the engine's memory."""

import copy
import logging
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep import _local, _native
from halfstep._groups import Group
from halfstep._values import check_version, fields, integer, number, optional
from halfstep.errors import ArgumentError
from halfstep.loss_scale import load_scale, save_scale

FORMAT_VERSION = 1
# torch.distributed.checkpoint keeps extra keys only in the groups, so the first holds this one.
RUN_KEY = "halfstep"

_MOMENTS = ("exp_avg", "exp_avg_sq")
_PLAIN = (Tensor, torch.nn.Parameter)
_MASTERS = ("master", "master_remainder")
LIKE_WEIGHT = (*_MOMENTS, *_MASTERS)

# Under ZeRO, a begin and an end, and the strides in whose order they count.
Shard: TypeAlias = tuple[int, int, list[int]] | None


def save_run(run: _native.RunState) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "steps": run.steps,
        "hopeless_skips": run.hopeless_skips,
        "loss_scale": None if run.loss_scale is None else save_scale(run.loss_scale),
        "loss_scale_override": run.loss_scale_override,
    }


def load_run(saved: Any) -> _native.RunState:
    what = "The optimizer's saved state"
    check_version(what, saved, FORMAT_VERSION)
    steps, skips, scale, pinned = fields(
        what, saved, "steps", "hopeless_skips", "loss_scale", "loss_scale_override"
    )
    return _native.RunState(
        integer("steps", steps),
        integer("hopeless_skips", skips),
        None if scale is None else load_scale(scale),
        optional(number, "loss_scale_override", pinned),
    )


def check_entry(name: str, param: Tensor, entry: Any, shard: Shard) -> None:
    """Refuses state that `fill_entry` could not copy, or that is not this parameter's."""
    what = f"The state of '{name}'"
    step, *_ = fields(what, entry, "step", *_MOMENTS)
    if integer(f"The step count of '{name}'", step) < 0:
        raise ArgumentError(f"{what} has a negative step count, {step}.")
    for key in (*_MOMENTS, *(key for key in _MASTERS if key in entry)):
        value = entry[key]
        if type(value) not in _PLAIN or value.layout != torch.strided or value.is_meta:
            raise ArgumentError(f"{what} needs a plain dense tensor with values as '{key}'.")
        if value.shape != param.shape and not (shard and value.shape == (shard[1] - shard[0],)):
            raise ArgumentError(
                f"{what} has '{key}' of shape {list(value.shape)}, but the parameter's is "
                f"{list(param.shape)}."
            )
        if key in _MOMENTS and value.dtype not in _local.FLOATS:
            raise ArgumentError(
                f"{what} has '{key}' of {value.dtype}, not of a floating type of 16 bits or more."
            )


@torch.no_grad()
def fill_entry(live: dict[str, Tensor], saved: Mapping[str, Any], shard: Shard) -> dict[str, Any]:
    """Copies checked state into the engine's zeroed tensors. Keys of the user's own are kept."""
    live["step"].fill_(integer("step", saved["step"]))
    for key in _MOMENTS:
        _copy(live[key], saved[key], shard)
    for key in _MASTERS:
        if key in live and key in saved and saved[key].dtype == live[key].dtype:
            _copy(live[key], saved[key], shard)
            continue
        if key in live:
            live[key].zero_()  # The weight stands in for the master.
        if key in saved:
            logging.getLogger("halfstep").warning(
                "A loaded '%s' of %s does not suit its parameter, so the weight stands in for it.",
                key,
                saved[key].dtype,
            )
    return {key: value for key, value in saved.items() if key not in _MASTERS} | live


def _copy(live: Tensor, saved: Tensor, shard: Shard) -> None:
    if shard is not None and saved.shape != live.shape:
        begin, end, strides = shard
        slowest_first = sorted(range(saved.dim()), key=lambda d: -strides[d])
        saved = saved.permute(slowest_first).reshape(-1)[begin:end]
    live.copy_(saved)


def match_saved(
    groups: list[Group], saved_groups: Any, saved_state: Any
) -> dict[Tensor, dict[str, Any]]:
    """Each parameter's entry in a state dict, by name if both sides have the same ones."""
    if not isinstance(saved_groups, list | tuple) or not isinstance(saved_state, Mapping):
        raise ArgumentError("A state dict needs a list of 'param_groups' and a dict of 'state'.")
    if len(saved_groups) != len(groups):
        raise ArgumentError(
            "The state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, and the optimizer has {len(groups)}."
        )
    state = {}
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        (listed,) = fields(f"Saved parameter group {index}", saved, "params")
        keys = list(dict.fromkeys(listed))  # torch keeps a parameter that was listed twice.
        if len(keys) != len(group["params"]):
            raise ArgumentError(
                f"Parameter group {index} has {len(keys)} parameters in the state dict, which "
                f"doesn't match the size of the optimizer's group, {len(group['params'])}."
            )
        names, saved_names = group.get("param_names", ()), saved.get("param_names", ())
        by_name = dict(zip(saved_names, listed, strict=False))
        if len(by_name) == len(names) == len(keys) and by_name.keys() == set(names):
            keys = [by_name[name] for name in names]
        for key, param in zip(keys, group["params"], strict=True):
            if key in saved_state:
                state[param] = copy.copy(saved_state[key])
    return state

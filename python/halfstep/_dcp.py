"""What torch.distributed.checkpoint needs of an optimizer."""

import inspect
from typing import Any

import torch
from torch import Tensor

from halfstep import _local
from halfstep._groups import Group
from halfstep._run_state import RUN_KEY
from halfstep.errors import ArgumentError

_MODULE = "torch.distributed.checkpoint.state_dict"
# Neither gloo nor NCCL gathers int16, so the remainder's bits travel as this. bfloat16 would pass
# for a remainder that torch's load_state_dict has cast to its weight's type.
_CARRIER = torch.float16


def is_priming() -> bool:
    """Whether this step is the pretended one by which DCP has an optimizer make its state.

    Only the caller tells: a real run may also start with a rate of 0 and zero gradients.
    """
    return _called_from("_init_optim_state")


def refuse_zero_shards() -> None:
    """DCP would save one rank's shard as everyone's, and the loss would show only at the resume."""
    if _called_from("_get_optim_state_dict"):
        raise ArgumentError(
            "torch.distributed.checkpoint takes ZeRO's shards for replicas, and would keep only "
            "one. Use halfstep.save and halfstep.load."
        )


def _called_from(function: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (_MODULE, function):
            return True
        frame = frame.f_back
    return False


def reserve_run_key(groups: list[Group]) -> None:
    """From a flattened state dict, DCP takes back only the keys that the live groups have."""
    groups[0].setdefault(RUN_KEY, None)


def as_sharded(param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
    """A DTensor's state as DTensors on the same memory. DCP takes plain ones for replicas."""
    if any(str(key).endswith("_codes") for key in entry) and _called_from("_get_optim_state_dict"):
        raise ArgumentError(
            "torch.distributed.checkpoint cannot cut the scales of 8-bit moments. Use "
            "halfstep.save and halfstep.load."
        )
    if not _local.is_dtensor(param):
        return entry
    entry = _with_remainder_as(entry, torch.int16, _CARRIER)
    shape = _local.weight_of(param).shape
    return entry | {
        key: _local.like(param, value)
        for key, value in entry.items()
        if key != "step" and type(value) is Tensor and value.shape == shape
    }


def as_local(param: Any, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    local = dict(entry)
    for key, value in entry.items():
        if not _local.is_dtensor(value):
            continue
        if not _local.is_dtensor(param) or _local.layout_of(value) != _local.layout_of(param):
            raise ArgumentError(
                f"The state dict has '{key}' as a DTensor that is not laid out like its parameter. "
                "To change the layout, use halfstep.load or torch.distributed.checkpoint."
            )
        local[key] = _local.weight_of(value)
    return _with_remainder_as(local, _CARRIER, torch.int16)


def _with_remainder_as(entry: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    value = entry.get("master_remainder")
    if isinstance(value, Tensor) and value.dtype == old:
        return entry | {"master_remainder": value.view(new)}
    return entry

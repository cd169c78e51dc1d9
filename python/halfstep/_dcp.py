"""What torch.distributed.checkpoint needs of an optimizer."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep import _local, _sharding
from halfstep._groups import Group
from halfstep._run_state import RUN_KEY
from halfstep.errors import ArgumentError

_PACKAGE = "torch.distributed.checkpoint"
# Neither gloo nor NCCL gathers int16, so the remainder's bits travel as this. bfloat16 would pass
# for a remainder that torch's load_state_dict has cast to its weight's type.
_CARRIER = torch.float16


def is_priming() -> bool:
    """Whether this step is the pretended one by which DCP has an optimizer make its state.

    Only the caller tells: a real run may also start with a rate of 0 and zero gradients.
    """
    return _called_from("_init_optim_state")


def is_calling() -> bool:
    """Whether any part of DCP is among the callers."""
    return next(_callers(), None) is not None


def is_setting_state() -> bool:
    return _called_from("_load_optim_state_dict")


def refusal(is_shard: bool, coded: Iterable[Tensor]) -> str:
    """Why DCP would keep only one rank's part of a state dict. Empty if it would keep all.

    `coded` are the parameters with 8-bit moments.
    """
    if is_shard:
        cause = "takes ZeRO's shards for replicas, and would keep only one"
    elif any(_local.is_dtensor(p) or _sharding.is_fsdp1(p) for p in coded):
        cause = "cannot cut the scales of 8-bit moments"
    else:
        return ""
    return f"{_PACKAGE} {cause}. Use halfstep.save and halfstep.load."


def _called_from(function: str) -> bool:
    return (f"{_PACKAGE}.state_dict", function) in _callers()


def _callers() -> Iterator[tuple[str, str]]:
    """The modules and names of DCP's functions on this thread's stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(module := frame.f_globals.get("__name__")).startswith(_PACKAGE):
            yield str(module), frame.f_code.co_name
        frame = frame.f_back


def reserve_run_key(groups: list[Group]) -> None:
    """From a flattened state dict, DCP takes back only the keys that the live groups have."""
    groups[0].setdefault(RUN_KEY, None)


def as_sharded(param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
    """A DTensor's state as DTensors on the same memory. DCP takes plain ones for replicas."""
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
                f"The state has '{key}' as a DTensor that is not laid out like its parameter. "
                "To change the layout, use halfstep.load or torch.distributed.checkpoint."
            )
        local[key] = _local.weight_of(value)
    return _with_remainder_as(local, _CARRIER, torch.int16)


def _with_remainder_as(entry: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    value = entry.get("master_remainder")
    if isinstance(value, Tensor) and value.dtype == old:
        return entry | {"master_remainder": value.view(new)}
    return entry

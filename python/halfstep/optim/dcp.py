"""Support for torch.distributed.checkpoint (DCP)."""

import inspect
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from halfstep import _native
from halfstep._params import Group, listed
from halfstep._torch import local_tensors
from halfstep.distributed import communicator, torch_sharding
from halfstep.errors import ArgumentError
from halfstep.optim.run_state import RUN_KEY

_PACKAGE = "torch.distributed.checkpoint"
# Neither gloo nor NCCL gathers int16, so the remainder's bits travel as this. bfloat16 would pass
# for a remainder that torch's load_state_dict has cast to its weight's type.
_CARRIER = torch.float16

PARTIAL_STATE = (
    f"This optimizer has state for only some of its parameters, and {_PACKAGE} loads none for the "
    "others. Load into a new optimizer, or use halfstep.save and halfstep.load."
)


def is_priming() -> bool:
    """Whether this step is the pretended one by which DCP has an optimizer make its state.

    Only the caller tells: a real run may also start with lr=0 and zero gradients.
    """
    return _caller("state_dict", "_init_optim_state") is not None


def is_calling() -> bool:
    """Whether any part of DCP is among the callers."""
    return next(_callers(), None) is not None


def is_setting_state() -> bool:
    return bool(_setting())


def is_setting_flattened_state() -> bool:
    """Whether DCP is setting a flattened dict, of which it passes on only keys that exist."""
    given = _setting().get("state_dict")
    return bool(given) and "state" not in (given or ())


def is_reading_files() -> bool:
    return _caller("state_dict_loader", "load") is not None


def check_load(
    saved: dict[str, Any],
    groups: list[Group],
    state: MutableMapping[Tensor, Any],
    without_state: Callable[[list[Group], MutableMapping[Tensor, Any]], list[Tensor]],
) -> None:
    """Raises if DCP is loading, and has left out some of the state that its files have."""
    _check_broadcast()
    has_state = any(state.values())
    if is_setting_flattened_state() and has_state and without_state(groups, state):
        raise ArgumentError(PARTIAL_STATE)
    if saved.get("state") or has_state or not is_setting_state():
        return
    if any(param.grad is not None for param in listed(groups)):
        raise ArgumentError(
            f"{_PACKAGE} leaves out the optimizer's state while a parameter has a gradient. Call "
            "zero_grad() before loading."
        )


def _check_broadcast() -> None:
    """Collective under `broadcast_from_rank0`. Raises if only some ranks set the model."""
    info = _setting().get("info")
    if not getattr(info, "broadcast_from_rank0", False):
        return
    sets_model = b"1" if getattr(info, "handle_model", False) else b""
    if len(set(_native.gather(communicator.connect(None), sets_model))) > 1:
        raise ArgumentError(
            "set_state_dict skips the model on ranks whose dict is empty, and the others would "
            "wait for ever. Call set_model_state_dict and set_optimizer_state_dict instead."
        )


def _setting() -> dict[str, Any]:
    """The variables of the function by which DCP sets optimizers' state, if it is a caller."""
    frame = _caller("state_dict", "_load_optim_state_dict")
    return {} if frame is None else dict(frame.f_locals)


def refusal(is_shard: bool, coded: Iterable[Tensor]) -> str:
    """Why DCP would keep only one rank's part of a state dict. Empty if it would keep all.

    `coded` are the parameters with 8-bit moments.
    """
    if is_shard:
        cause = "takes ZeRO's shards for replicas, and would keep only one"
    elif any(local_tensors.is_dtensor(p) or torch_sharding.is_fsdp1(p) for p in coded):
        cause = "cannot cut the scales of 8-bit moments"
    else:
        return ""
    return f"{_PACKAGE} {cause}. Use halfstep.save and halfstep.load."


def _caller(module: str, function: str) -> FrameType | None:
    wanted = f"{_PACKAGE}.{module}", function
    return next(
        (f for f in _callers() if (f.f_globals["__name__"], f.f_code.co_name) == wanted), None
    )


def _callers() -> Iterator[FrameType]:
    """The frames of DCP's functions on this thread's stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGE):
            yield frame
        frame = frame.f_back


def reserve_run_key(groups: list[Group]) -> None:
    """Adds the run's key: from a flattened dict, DCP loads only keys that the groups have."""
    groups[0].setdefault(RUN_KEY, None)


def as_sharded(param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
    """A DTensor's state as DTensors on the same memory. DCP takes plain ones for replicas."""
    if not local_tensors.is_dtensor(param):
        return entry
    entry = _with_remainder_as(entry, torch.int16, _CARRIER)
    shape = local_tensors.weight_of(param).shape
    return entry | {
        key: local_tensors.like(param, value)
        for key, value in entry.items()
        if key != "step" and type(value) is Tensor and value.shape == shape
    }


def as_local(param: Any, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    local = dict(entry)
    for key, value in entry.items():
        if not local_tensors.is_dtensor(value):
            continue
        if not local_tensors.is_dtensor(param) or local_tensors.layout_of(
            value
        ) != local_tensors.layout_of(param):
            raise ArgumentError(
                f"The state has '{key}' as a DTensor that is not laid out like its parameter. "
                "To change the layout, use halfstep.load or torch.distributed.checkpoint."
            )
        local[key] = local_tensors.weight_of(value)
    return _with_remainder_as(local, _CARRIER, torch.int16)


def _with_remainder_as(entry: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    value = entry.get("master_remainder")
    if isinstance(value, Tensor) and value.dtype == old:
        return entry | {"master_remainder": value.view(new)}
    return entry

"""Support for torch.distributed.checkpoint (DCP)."""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import _native
from halfstep._params import Group, listed
from halfstep._torch import dcp_calls, fsdp, local_tensors
from halfstep._torch.dcp_calls import DCP
from halfstep._torch.dcp_tensors import CARRIER, Bits
from halfstep.distributed import communicator
from halfstep.errors import ArgumentError
from halfstep.optim.run_state import RUN_KEY
from halfstep.optim.state_entries import SCALES

REMAINDER = "master_remainder"

PARTIAL_STATE = (
    f"This optimizer has state for only some of its parameters, and {DCP} loads none for the "
    "others. Load into a new optimizer, or use halfstep.save and halfstep.load."
)
ONLY_A_PART = (
    f"This dict has one rank's part of the state, which only {DCP} can store, on all ranks. "
    "For all of it, use consolidated_state_dict() or halfstep.save."
)


def check_load(
    saved: dict[str, Any],
    groups: list[Group],
    state: MutableMapping[Tensor, Any],
    without_state: Callable[[list[Group], MutableMapping[Tensor, Any]], list[Tensor]],
) -> None:
    """Raises if DCP is loading, and has left out some of the state that its files have."""
    _check_broadcast()
    _share_run(saved)
    has_state = any(state.values())
    if dcp_calls.is_setting_flattened_state() and has_state and without_state(groups, state):
        raise ArgumentError(PARTIAL_STATE)
    if has_state or not dcp_calls.is_setting_state():
        return
    # Older versions of DCP pass an empty entry for each parameter, and newer ones none.
    if any(entry != {} for entry in saved.get("state", {}).values()):
        return
    if any(param.grad is not None for param in listed(groups)):
        raise ArgumentError(
            f"{DCP} leaves out the optimizer's state while a parameter has a gradient. Call "
            "zero_grad() before loading."
        )


def _check_broadcast() -> None:
    """Collective under `broadcast_from_rank0`. Raises if only some ranks set the model."""
    if (sets_model := dcp_calls.broadcast_sets_model()) is None:
        return
    if len(set(_native.gather(communicator.connect(None), b"1" if sets_model else b""))) > 1:
        raise ArgumentError(
            "set_state_dict skips the model on ranks whose dict is empty, and the others would "
            "wait for ever. Call set_model_state_dict and set_optimizer_state_dict instead."
        )


def _share_run(saved: dict[str, Any]) -> None:
    """Collective under `broadcast_from_rank0`. Gives all ranks the run's part of rank 0's dict.

    torch sends only the list items that a rank's own dict has too, and leaves its other ones there.
    """
    groups = saved.get("param_groups")
    if dcp_calls.broadcast_sets_model() is None or not communicator.several_ranks():
        return
    first = groups[0] if isinstance(groups, list) and groups else {}
    sent = [own := first.get(RUN_KEY)]
    dist.broadcast_object_list(sent, src=0)
    if groups and isinstance(own, dict) and isinstance(sent[0], dict):
        mark = {key: own[key] for key in ("zero",) if key in own}  # It says whose shard this is.
        saved["param_groups"] = [first | {RUN_KEY: sent[0] | mark}, *groups[1:]]


def refusal(is_shard: bool, coded: Iterable[Tensor]) -> str:
    """Why DCP would keep only one rank's part of a plain `state_dict()`. Empty if it would not.

    `coded` are the parameters with 8-bit moments.
    """
    if is_shard:
        cause = "takes the ZeRO shards in state_dict() for replicas, and would keep only one"
    elif any(local_tensors.is_dtensor(p) or fsdp.is_fsdp1(p) for p in coded):
        cause = "cannot cut the scales of the 8-bit moments in state_dict()"
    else:
        return ""
    return f"{DCP} {cause}. Use halfstep.save, or give it the optimizer itself or get_state_dict()."


def reserve_run_key(groups: list[Group]) -> None:
    """Adds the run's key: from a flattened dict, DCP loads only keys that the groups have."""
    groups[0].setdefault(RUN_KEY, None)


def as_sharded(param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
    """A DTensor's state as DTensors on the same memory. DCP takes plain ones for replicas."""
    if not local_tensors.is_dtensor(param):
        return with_bits(entry)
    entry = with_carrier(entry)
    shape = local_tensors.weight_of(param).shape
    return entry | {
        key: local_tensors.like(param, value)
        for key, value in entry.items()
        if key != "step" and key not in SCALES
        if type(value) in (Tensor, Bits) and value.shape == shape
    }


def as_local(param: Any, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    local = dict(entry)
    for key, value in entry.items():
        if not local_tensors.is_dtensor(value):
            continue
        if not local_tensors.is_sharded_like(value, param):
            raise ArgumentError(
                f"The state has '{key}' as a DTensor that is not laid out like its parameter. "
                "To change the layout, use halfstep.load or torch.distributed.checkpoint."
            )
        local[key] = local_tensors.weight_of(value)
    bits: Any = local.get(REMAINDER)
    if type(bits) in (Tensor, Bits) and bits.dtype in (CARRIER, torch.int16):
        local[REMAINDER] = bits.as_subclass(Tensor).view(torch.int16)
    elif type(bits) is Bits:
        local[REMAINDER] = bits.as_subclass(Tensor)
    return local


def with_bits(entry: dict[str, Any]) -> dict[str, Any]:
    """`entry` with a remainder into which DCP can load files that have it in another type."""
    value: Any = entry.get(REMAINDER)
    if type(value) is Tensor and value.dtype == torch.int16:
        return entry | {REMAINDER: value.as_subclass(Bits)}
    return entry


def with_carrier(entry: dict[str, Any]) -> dict[str, Any]:
    """`entry` with its remainder in the type that DCP can gather, unless that is `Bits` already."""
    value: Any = entry.get(REMAINDER)
    if type(value) is Tensor and value.dtype == torch.int16:
        return entry | {REMAINDER: value.view(CARRIER).as_subclass(Bits)}
    return entry

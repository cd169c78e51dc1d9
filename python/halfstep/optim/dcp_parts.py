"""Shows torch.distributed.checkpoint (DCP) which part of each whole tensor a rank's state is.

A ZeRO shard is a flat range, and DCP knows only boxes. The files then have the keys, shapes and
types that they have with no sharding, so DCP itself loads them in any layout.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep._native import CODES_PER_SCALE
from halfstep._params import Group
from halfstep._torch import dcp_calls, fsdp, local_tensors
from halfstep._torch.dcp_calls import DCP
from halfstep._torch.dcp_tensors import Bits, Box, Index, Layout, PartialTensor
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.parallel import Parallel
from halfstep.distributed.placement import placed
from halfstep.distributed.torch_sharding import dtensor_part
from halfstep.errors import ArgumentError
from halfstep.optim.dcp import REMAINDER, with_carrier
from halfstep.optim.engine import Engine
from halfstep.optim.formats import RULES
from halfstep.optim.state_entries import MASTERS, MOMENTS

_SCALES = frozenset(f"{moment}_scales" for moment in MOMENTS)
_ARRAYS = _SCALES | {*MASTERS, *MOMENTS, *(f"{moment}_codes" for moment in MOMENTS)}


def _moves_whole_state() -> bool:
    # DCP asks for the state while it sets one only under `full_state_dict`.
    return dcp_calls.wants_whole_state() or dcp_calls.is_setting_state()


def check_data_groups(groups: list[Group], parallel: Parallel | None) -> None:
    """Under ZeRO, raises if DCP could take different parameters' state for replicas."""
    if parallel is None:
        return
    ranks = communicator.as_group(parallel.group).size()
    for group in groups:
        own = group.get("data_group")
        data = parallel.data if own is None else own
        is_plain = not all(map(local_tensors.is_dtensor, group["params"]))
        if data is None or communicator.as_group(data).size() == ranks:
            continue
        if own is not None and is_plain:
            _refuse("cannot tell experts in a data_group from replicas under ZeRO")
        if not (dcp_calls.is_getting_state() or dcp_calls.is_setting_state()):
            raise ArgumentError(
                f"{DCP} would match the state of different data groups by position. Give it the "
                "result of get_state_dict(), which has names, or use halfstep.save."
            )


def check_layout(engine: Engine, under_zero: bool) -> None:
    """Raises if DCP would keep only one rank's part of some state."""
    is_whole = _moves_whole_state()
    if under_zero and is_whole and not RULES[engine.rule].is_fused:
        _refuse("cannot gather or scatter a wrapped optimizer's state under ZeRO")
    for index, param in enumerate(engine.params):
        name, is_dtensor = engine.native.name(index), local_tensors.is_dtensor(param)
        moments = engine.format_at(index).moments
        if is_dtensor and param.is_complex() and moments != "fp32":
            _refuse(f"cannot cut the low-precision moments of '{name}', which is complex")
        if moments == "8bit" and (is_dtensor or fsdp.is_fsdp1(param)):
            if not (is_dtensor and _is_cut_between_scales(param)):
                _refuse(
                    f"cannot cut the 8-bit moments of '{name}', whose shards are not whole rows "
                    f"in multiples of {CODES_PER_SCALE} elements"
                )
            if is_whole:
                _refuse("cannot gather or scatter the scales of 8-bit moments")
        if under_zero and not _is_one_box(param):
            _refuse(f"cannot tell which part of the model '{name}' is under ZeRO")


def _refuse(cause: str) -> None:
    raise ArgumentError(f"{DCP} {cause}. Use halfstep.save and halfstep.load.")


def _is_one_box(param: Tensor) -> bool:
    """Whether the local weight is all of the parameter that DCP sees, or one box of it."""
    if placed(param) != (None, None) or param_attributes.is_expert(param):
        return False
    if local_tensors.is_dtensor(param):
        return all(len(spans) <= 1 for spans in dtensor_part("", param).indices)
    is_flat = fsdp.is_fsdp1(param) or local_tensors.is_indirect(param)
    return not (is_flat or param_attributes.is_split(param))


def _is_cut_between_scales(param: Any) -> bool:
    """Whether every rank's codes of a DTensor are one range, with scales of the uncut tensor."""
    cuts = [(axis, d) for axis, d in enumerate(local_tensors.shard_dims(param)) if d is not None]
    if any(dim % param.dim() != 0 for _, dim in cuts) or not _is_one_box(param):
        return False
    if not cuts:
        return True
    rows = -(-param.shape[0] // param.device_mesh.size(cuts[0][0])) if len(cuts) == 1 else 1
    return bool(rows >= param.shape[0] or rows * math.prod(param.shape[1:]) % CODES_PER_SCALE == 0)


def describe(engine: Engine, index: int, entry: dict[str, Any]) -> dict[str, Any]:
    """A parameter's entry for DCP, on the same memory."""
    if not RULES[engine.rule].is_fused:
        return entry  # A wrapped optimizer's state is whole, or on another rank.
    param, partial = engine.params[index], _ARRAYS
    if engine.native.shard(index) is None:
        # FSDP1 converts the entry itself, and a DTensor's other state becomes DTensors.
        if REMAINDER in entry and not fsdp.is_fsdp1(param):
            # Files get int16 where they can, which a plain `state_dict()` can take too.
            bits = entry | {REMAINDER: entry[REMAINDER].as_subclass(Bits)}
            entry = with_carrier(entry) if _moves_whole_state() else bits
        partial = _SCALES if local_tensors.is_dtensor(param) else frozenset()
    return {
        key: _as_partial(engine, index, key, value) if key in partial else value
        for key, value in entry.items()
    }


def describe_whole(entry: dict[str, Any]) -> dict[str, Any]:
    """A gathered entry for DCP, whose broadcast takes every tensor for row-major."""
    dense = {k: v.contiguous() if isinstance(v, Tensor) else v for k, v in entry.items()}
    return with_carrier(dense)


def _as_partial(engine: Engine, index: int, key: str, flat: Tensor | None) -> Tensor | None:
    if flat is None:
        return None
    # With no sharding, float32 and float64 state of a complex weight is complex too.
    if engine.params[index].is_complex() and flat.dtype in (torch.float32, torch.float64):
        flat = flat.view(flat.dtype.to_complex())
    layout = _layout(engine, index, key, flat.is_complex())
    assert layout is not None
    if math.prod(layout.shape) == 0:
        return flat.view(layout.shape)  # With no box on any rank, the files would lack the key.
    return PartialTensor(flat, layout, key == REMAINDER)


def as_flat(engine: Engine, state: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
    """Loaded entries with plain tensors in place of those that `describe` made."""
    plain = dict(state)
    for index, param in enumerate(engine.params):
        if isinstance(entry := state.get(param), dict):
            plain[param] = {k: _as_plain(engine, index, k, value) for k, value in entry.items()}
    return plain


def _as_plain(engine: Engine, index: int, key: str, value: Any) -> Any:
    if not isinstance(value, PartialTensor):
        return value
    if value.part != _layout(engine, index, key, value.is_complex()):
        raise ArgumentError(
            f"The state of '{engine.native.name(index)}' has another part of '{key}' than this "
            f"rank keeps. To change the layout, save it with {DCP} and load the files."
        )
    return value.flat.view(value.dtype.to_real())


def _layout(engine: Engine, index: int, key: str, is_complex: bool) -> Layout | None:
    """Where this rank's shard of `key` lies in the whole tensor. None if there is no shard."""
    param, shard = engine.params[index], engine.native.shard(index)
    if shard is None and not (key in _SCALES and local_tensors.is_dtensor(param)):
        return None
    begin, end, strides = shard or (0, local_tensors.weight_of(param).numel(), [])
    whole, local = tuple(param.shape), tuple(local_tensors.weight_of(param).shape)
    origin = (0,) * len(whole)
    if local_tensors.is_dtensor(param):
        origin = tuple(spans[0][0] if spans else 0 for spans in dtensor_part("", param).indices)
    if is_complex:
        begin, end = begin // 2, end // 2
    elif param.is_complex():
        whole, local, origin = (*whole, 2), (*local, 2), (*origin, 0)
    if key in _SCALES:
        before = origin[0] * math.prod(whole[1:]) if whole else 0
        return _scales_layout(math.prod(whole), before + begin, before + end)
    order = tuple(sorted(range(len(local)), key=lambda dim: -strides[dim]))
    back = [order.index(dim) for dim in range(len(order))]
    boxes = (
        Box(
            tuple(start + offsets[at] for start, at in zip(origin, back, strict=True)),
            tuple(sizes[at] for at in back),
        )
        for offsets, sizes in boxes_of([local[dim] for dim in order], begin, end)
    )
    return Layout(whole, tuple(boxes), order)


def _scales_layout(codes: int, begin: int, end: int) -> Layout:
    """That of the scales for a range of the codes, which begins with a scale's first code."""
    count, first, last = (-(-n // CODES_PER_SCALE) for n in (codes, begin, end))
    return Layout((count,), tuple(boxes_of([count], first, last)), (0,))


def boxes_of(shape: Sequence[int], begin: int, end: int) -> Iterator[Box]:
    """The boxes that a range of a row-major tensor fills, in order: at most two a dimension."""
    if not shape and begin < end:
        yield Box((), ())
    rest: Index = tuple(shape[1:])
    length = math.prod(rest)
    while shape and begin < end:
        row, within = divmod(begin, length)
        if within == 0 and (rows := (end - begin) // length):
            yield Box((row, *(0 for _ in rest)), (rows, *rest))
            begin += rows * length
            continue
        stop = min(length, end - row * length)
        for offsets, sizes in boxes_of(rest, within, stop):
            yield Box((row, *offsets), (1, *sizes))
        begin = row * length + stop

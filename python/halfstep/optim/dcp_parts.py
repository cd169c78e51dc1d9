"""Shows torch.distributed.checkpoint (DCP) which part of each whole tensor a rank's state is.

A ZeRO shard is a flat range, and DCP knows only boxes. The files then have the keys, shapes and
types that they have with no sharding, so DCP itself loads them in any layout.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import _native
from halfstep._native import CODES_PER_SCALE
from halfstep._params import Group
from halfstep._torch import dcp_calls, fsdp, local_tensors
from halfstep._torch.dcp_calls import DCP
from halfstep._torch.dcp_tensors import Box, Index, Layout, PartialTensor
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.parallel import Parallel
from halfstep.distributed.placement import placed
from halfstep.distributed.torch_sharding import dtensor_part
from halfstep.errors import ArgumentError
from halfstep.optim import dcp, dcp_codes, dcp_load
from halfstep.optim.dcp import REMAINDER
from halfstep.optim.engine import Engine, State
from halfstep.optim.formats import RULES
from halfstep.optim.run_state import RUN_KEY
from halfstep.optim.state_dict import pack, pickled_as_str
from halfstep.optim.state_entries import AVERAGE, MASTERS, MOMENTS, SCALES, decoded
from halfstep.optim.update import Entry, Update

_ARRAYS = SCALES | {AVERAGE, *MASTERS, *MOMENTS, *(f"{moment}_codes" for moment in MOMENTS)}


def is_asking(engine: Engine) -> bool:
    """Whether DCP is asking for the state dict, or FSDP1 in order to gather it."""
    if dcp_calls.is_calling():
        return True
    is_fused = RULES[engine.rule].is_fused
    return is_fused and dcp_calls.is_fsdp1_calling() and engine.shard_saves is None


def prepare(
    engine: Engine,
    update: Update,
    groups: list[Group],
    state: State,
    parallel: Parallel | None,
    zero_world: _native.Communicator | None,
) -> None:
    """Collective under ZeRO. Refuses what DCP cannot store, and makes the state that it needs."""
    _check_layout(engine, zero_world is not None)
    # DCP loads only the keys that it finds here, and makes none if a gradient is left over.
    if zero_world is None:
        update.prime(engine, groups, state)
    else:
        _check_data_groups(groups, parallel)
        update.prime_shards(engine, groups, state, zero_world)
    update.add_optional_state(engine, groups, state)
    dcp.reserve_run_key(groups)


def own_dict(engine: Engine, update: Update, groups: list[Group], state: State) -> dict[str, Any]:
    """This rank's state dict for DCP."""
    entries, further = update.entries(engine, state)
    described = (_describe(engine, *item) for item in enumerate(entries))
    saved = pack(engine, groups, described, further, None, for_dcp=True)
    update.finish_dict(saved)
    return _with_key(saved, dcp_load.Live(engine, entries), update.lacks_entries())


def whole_dict(
    engine: Engine, groups: list[Group], entries: Iterable[Entry], further: dict[str, Any]
) -> dict[str, Any]:
    """The state dict for DCP of `entries` that have no ZeRO shards."""
    given = list(entries)
    described = (_describe_whole(engine, *item) for item in enumerate(given))
    saved = pack(engine, groups, described, further, None, for_dcp=True)
    return _with_key(saved, dcp_load.Live(engine, given), False)


class _Key(str):
    """A str key that tells halfstep when DCP loads into its dict, or one rank alone stores it.

    It is in the run's part of the first group, which outlasts flattening and offloading.
    """

    live: dcp_load.Live
    is_part: bool

    def __str__(self) -> str:
        """DCP calls this to make the path of a value."""
        if self.is_part and dcp_calls.is_saving_alone():
            raise ArgumentError(dcp.ONLY_A_PART)
        if (planner := dcp_calls.load_planner()) is not None:
            dcp_load.extend(planner, self.live)
        return super().__str__()

    def __reduce_ex__(self, protocol: object) -> Any:
        if self.is_part and not dcp_calls.is_calling():
            raise ArgumentError(dcp.ONLY_A_PART)
        return pickled_as_str(super().__str__())

    def __copy__(self) -> "_Key":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Key":
        return self


def _with_key(saved: dict[str, Any], live: dcp_load.Live, is_part: bool) -> dict[str, Any]:
    group = saved["param_groups"][0]
    (first, value), *rest = group[RUN_KEY].items()
    key = _Key(first)
    key.live, key.is_part = live, is_part
    group[RUN_KEY] = dict([(key, value), *rest])
    return saved


def _moves_whole_state() -> bool:
    # DCP asks for the state while it sets one only under `full_state_dict`.
    return dcp_calls.wants_whole_state() or dcp_calls.is_setting_state()


def _check_data_groups(groups: list[Group], parallel: Parallel | None) -> None:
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


def _check_layout(engine: Engine, under_zero: bool) -> None:
    """Raises if DCP would keep only one rank's part of some state."""
    if under_zero and _moves_whole_state() and not RULES[engine.rule].is_fused:
        _refuse("cannot gather or scatter a wrapped optimizer's state under ZeRO")
    for index, param in enumerate(engine.params):
        name, is_dtensor = engine.native.name(index), local_tensors.is_dtensor(param)
        moments = engine.format_at(index).moments
        if is_dtensor and param.is_complex() and moments != "fp32":
            _refuse(f"cannot cut the low-precision moments of '{name}', which is complex")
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
    """Whether every rank's codes are one range, with scales of the uncut tensor."""
    if not local_tensors.is_dtensor(param):
        return True
    cuts = [(axis, d) for axis, d in enumerate(local_tensors.shard_dims(param)) if d is not None]
    if any(dim % param.dim() != 0 for _, dim in cuts) or not _is_one_box(param):
        return False
    if not cuts:
        return True
    rows = -(-param.shape[0] // param.device_mesh.size(cuts[0][0])) if len(cuts) == 1 else 1
    return bool(rows >= param.shape[0] or rows * math.prod(param.shape[1:]) % CODES_PER_SCALE == 0)


def _describe(engine: Engine, index: int, entry: Entry) -> Entry:
    """A parameter's entry for DCP, on the same memory where it can be."""
    if not RULES[engine.rule].is_fused:
        return entry  # A wrapped optimizer's state is whole, or on another rank.
    param, partial = engine.params[index], _ARRAYS
    is_shard = engine.native.shard(index) is not None
    if not is_shard:
        if fsdp.is_fsdp1(param):
            return _widened(decoded(entry, engine.rule_at(index)))
        if _moves_whole_state():
            return _describe_whole(engine, index, entry)
        entry = dcp.with_bits(entry)  # Files get int16 where they can.
        partial = SCALES if local_tensors.is_dtensor(param) else frozenset()
    for moment, codes, scales in list(dcp_codes.coded(entry)):
        if not _is_cut_between_scales(param):
            each = dcp_codes.per_element(scales, codes)
            entry = entry | {
                f"{moment}_scales": each if is_shard else local_tensors.like(param, each)
            }
            partial = partial if is_shard else frozenset()
    return {
        key: _as_partial(engine, index, key, value) if key in partial else value
        for key, value in entry.items()
    }


def _widened(entry: Entry) -> Entry:
    """FSDP1 gathers all of a parameter's state in one type. float32 holds each kind exactly."""
    arrays = {k: v for k, v in entry.items() if k in _ARRAYS and isinstance(v, Tensor)}
    return entry | {k: v.float() for k, v in arrays.items() if v.itemsize < 4}


def _describe_whole(engine: Engine, index: int, entry: Entry) -> Entry:
    """An entry that DCP gathers or scatters. Collective for a DTensor's 8-bit moments."""
    param = engine.params[index]
    if not dcp_calls.is_setting_state():
        # DCP's broadcast takes every tensor for row-major.
        entry = {k: v.contiguous() if isinstance(v, Tensor) else v for k, v in entry.items()}
    for moment, codes, scales in dcp_codes.coded(entry) if local_tensors.is_dtensor(param) else ():
        # In place of a plain tensor, DCP puts all of the one that it is given.
        whole = scales[:0]
        if not dcp_calls.is_setting_state():
            whole = dcp_codes.gathered(param, codes, scales, _is_cut_between_scales(param))
        entry = entry | {f"{moment}_scales": whole}
    return dcp.with_carrier(entry)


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
    """Loaded entries with plain tensors in place of those that `own_dict` made."""
    plain, is_whole = dict(state), dcp_calls.is_setting_whole_state()
    for index, param in enumerate(engine.params):
        if isinstance(entry := state.get(param), dict):
            entry = {k: _as_plain(engine, index, k, value) for k, value in entry.items()}
            if RULES[engine.rule].is_fused:
                entry = dcp_codes.with_own_scales(engine.native.name(index), entry, is_whole)
            plain[param] = entry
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
    is_grouped = key in SCALES and _is_cut_between_scales(param)
    if shard is None and not (is_grouped and local_tensors.is_dtensor(param)):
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
    if is_grouped:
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
    count, first, last = map(dcp_codes.scale_count, (codes, begin, end))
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

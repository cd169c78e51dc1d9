"""Reads which part a parameter is from PyTorch's own kinds of sharding."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from halfstep import _params
from halfstep._torch import fsdp, local_tensors, module_tables
from halfstep._torch.owners import instances, parameters_in
from halfstep.distributed import communicator
from halfstep.distributed.placement import Part, Spans
from halfstep.errors import ArgumentError

# An original parameter in a flat one: its names, its part, and its range in the shard.
Original = tuple[list[str], Part, tuple[int, int]]


def dtensor_part(name: str, param: Any) -> Part:
    part = Part.whole(param.shape)
    mesh = param.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return replace(part, flat=(0, 0))
    cuts: dict[int, list[tuple[int, int, int]]] = {}
    for axis, placement in enumerate(param.placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ArgumentError(f"Parameter '{name}' is {placement}, not sharded or replicated.")
        cut = (coordinate[axis], mesh.size(axis), getattr(placement, "split_factor", 1))
        cuts.setdefault(placement.dim % param.dim(), []).append(cut)
    for dim, along in cuts.items():
        part = part.split(dim, param.shape[dim], _apply([(0, param.shape[dim])], along))
    return part


def _apply(spans: Spans, cuts: Sequence[tuple[int, int, int]]) -> Spans:
    """The indices left of `spans` after `cuts`, each (chunk index, chunk count, split factor)."""
    if not cuts:
        return spans
    (index, count, factor), rest = cuts[0], cuts[1:]
    if factor > 1 and factor == math.prod(later for _, later, _ in rest):
        # FSDP over tensor parallel: the later cuts came first, which shows in uneven sizes.
        return _chunk(_apply(spans, rest), index, count)
    pieces = (_chunk(spans, j, factor) for j in range(factor))
    return _apply([span for piece in pieces for span in _chunk(piece, index, count)], rest)


def _chunk(spans: Spans, index: int, count: int) -> Spans:
    """Chunk `index` of `count`, as torch.chunk would cut the indices in `spans`."""
    size = -(-sum(end - begin for begin, end in spans) // count)
    low, high, taken = index * size, (index + 1) * size, []
    for begin, end in spans:
        if max(low, 0) < min(high, end - begin):
            taken.append((begin + max(low, 0), min(begin + high, end)))
        low, high = low - (end - begin), high - (end - begin)
    return taken


def fsdp1_parts(params: Sequence[Tensor], modules: Iterable[nn.Module]) -> dict[int, Part]:
    """The part of each FSDP1 flat or original parameter, by its id."""
    wanted = {id(param) for param in params if fsdp.is_fsdp1(param)}
    parts = {}
    for handle in fsdp.handles_of(wanted, modules):
        flat = handle.flat_param
        size = math.prod(fsdp.sharded_size(flat))
        index, count = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
        # The padding is part of the tensor here. Its gradient is zero.
        parts[id(flat)] = Part([size * count], [[(index * size, (index + 1) * size)]])
        for param, shape, info in fsdp.original_params(flat):
            parts[id(param)] = _original_part(shape, info)
    return {key: part for key, part in parts.items() if key in wanted}


def fsdp1_originals(
    params: Sequence[Tensor], modules: Iterable[nn.Module]
) -> dict[int, list[Original]]:
    """The original parameters inside each FSDP1 flat parameter, by the flat one's id."""
    wanted = {id(param) for param in params if fsdp.is_flat(param)}
    found: dict[int, list[Original]] = {}
    for flat in (handle.flat_param for handle in fsdp.handles_of(wanted, modules)):
        found[id(flat)] = []
        for names, shape, info in fsdp.named_originals(flat):
            part = _original_part(shape, info)
            start, count = (info.offset_in_shard, info.numel_in_shard) if info.in_shard else (0, 0)
            found[id(flat)].append((names, part, (start, start + count)))
    return found


def follow_fsdp(groups: Sequence[Any], modules: Sequence[nn.Module]) -> None:
    """Replaces FSDP2's gathered copies in unvalidated groups by the sharded parameters."""
    unit_type = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if unit_type is None or not communicator.is_running():
        return
    if not modules and unit_type.__subclasses__():  # fully_shard makes a subclass.
        plain = {
            id(param) for param in _params.listed(groups) if not local_tensors.is_dtensor(param)
        }
        units = instances(unit_type) if plain else []
        modules = [unit for unit in units if not plain.isdisjoint(map(id, parameters_in([unit])))]
    tables = [module_tables.parameters_of(m) for module in modules for m in module.modules()]
    shown = [(table, key, param) for table in tables for key, param in table.items()]
    fsdp.reshard([], modules)
    real = {id(old): new for table, key, old in shown if (new := table.get(key, old)) is not old}

    def followed(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(followed, item))
        return real.get(id(item), item)

    for group in groups if real else ():
        if isinstance(group, dict) and "params" in group:
            group["params"] = followed(group["params"])


def _original_part(shape: Sequence[int], info: Any) -> Part:
    start, count = (info.intra_param_start_idx, info.numel_in_shard) if info.in_shard else (0, 0)
    return replace(Part.whole(shape), flat=(start, start + count))

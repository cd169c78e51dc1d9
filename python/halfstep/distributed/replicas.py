"""Comparing the fingerprints of replicas' weights and state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import _native
from halfstep._params import Group
from halfstep._torch import local_tensors
from halfstep._torch.inner_tensors import inner_tensors, is_opaque
from halfstep.distributed import communicator
from halfstep.distributed.layout import Member, placements
from halfstep.distributed.names import Names
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.placement import Part
from halfstep.errors import ArgumentError
from halfstep.report import Mismatch


def compare_replicas(
    parallel: Parallel,
    groups: Sequence[Group],
    names: Names,
    engine: _native.Engine | None = None,
    other_state: Callable[[Tensor], list[tuple[str, Tensor]]] | None = None,
    data_groups: Mapping[int, Any] | None = None,
) -> list[Mismatch]:
    """Collective. Lists mismatches. `data_groups` has fallback data groups by parameter id."""
    world = communicator.connect(parallel.group)
    with raise_on_all_ranks(world):
        members = [
            Member(name, param, group.get("data_group") or (data_groups or {}).get(id(param)))
            for group, named in zip(groups, names.of(groups), strict=True)
            for name, param in named
        ]
        weights = list(map(_comparable, members))
    found = placements(world, parallel, members, names.modules())

    held = []
    stream = 0
    for index, (placement, member, weight) in enumerate(zip(found, members, weights, strict=True)):
        kept = [
            (key, _digest(tensor) if key.endswith(("_codes", "_scales")) else tensor)
            for key, tensor in (engine.state(index) if engine else {}).items()
        ]
        kept += other_state(member.param) if other_state else []
        shard = _shard_of(engine, index, member.name, world.rank) if engine else None
        held.append((placement, [("weight", weight), *(kept if shard is None else ())]))
        if shard is not None and kept:
            held.append((shard, sorted(kept, key=lambda pair: pair[1].dim() == 0)))
        if weight.is_cuda:
            stream = local_tensors.current_stream(weight.device.index)
    return [Mismatch(*mismatch) for mismatch in _native.check_replicas(world, held, stream)]


def _comparable(member: Member) -> Tensor:
    """The weight to compare. For a quantised one, a digest expanded to the weight's shape."""
    weight = local_tensors.weight_of(member.param)
    if not is_opaque(member.param):
        return weight
    if (inner := inner_tensors(weight)) is None:
        raise ArgumentError(
            f"Parameter '{member.name}' is a {type(weight).__name__}, a tensor subclass that does "
            "not say where its values are. Pass the optimizer, or the other parameters."
        )
    digests = [_digest(tensor.detach()) for tensor in inner.values() if tensor.numel()]
    return _digest(torch.stack(digests)).expand(weight.shape)


def _digest(tensor: Tensor) -> Tensor:
    """A float64 fingerprint of a tensor that no placement describes, such as 8-bit codes."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    # The kernels read no single bytes.
    words = (torch.cat([raw, raw.new_zeros(1)]) if len(raw) % 2 else raw).view(torch.int16)
    stream = local_tensors.current_stream(words.get_device())
    found = torch.tensor(_native.fingerprint(words, stream), dtype=torch.int64, device="cpu")
    return found.view(torch.float64)


def _shard_of(engine: _native.Engine, index: int, name: str, rank: int) -> _native.Placement | None:
    """The placement of a ZeRO shard's state, which only the holders of that shard share."""
    if (shard := engine.shard(index)) is None:
        return None
    first = min((r for r, *held in engine.owners(index) if held == [*shard[:2]]), default=rank)
    return Part(instance=-1 - first).native(name)

"""Finding replicas that have drifted apart."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep import _cuda, _groups, _local, _marks, _native, _torch_comm
from halfstep._layout import Member, placements
from halfstep._linked import Linked
from halfstep._names import Names
from halfstep._torch import owners
from halfstep._torch.inner_tensors import inner_tensors
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optim.subclasses import is_opaque
from halfstep.parallel import Parallel, together
from halfstep.placement import Part
from halfstep.report import Mismatch


def check_replicas(
    source: Linked | _groups.Params, parallel: Parallel | None = None
) -> list[Mismatch]:
    """Compares fingerprints of the weights, and of an optimizer's state, among all replicas.

    `source` may also be what an optimizer takes: groups say which ranks hold the same experts.
    It is collective over `parallel`: by default the optimizer's, or else the world. Every rank
    gets the same list, which is empty when all agree.
    """
    if parallel is not None and not isinstance(parallel, Parallel):
        raise ArgumentTypeError(f"parallel must be a Parallel or None, not {parallel!r}.")
    own = source._parallel if isinstance(source, Linked) else None
    parallel = parallel or own or Parallel()
    world = _torch_comm.connect(parallel.group)
    state: Mapping[Tensor, dict[str, Tensor]]
    data_groups: dict[int, Any] = {}
    with together(world):
        if isinstance(source, Linked):
            source.wait()
            source._sync()
            names, groups, state = source._link.names, source.param_groups, source._held
        else:
            groups, modules = _groups.bare(source)
            names, state = Names(modules), {}
            data_groups = _data_groups_of_experts(groups)
        members = [
            Member(name, param, group.get("data_group") or data_groups.get(id(param)))
            for group, named in zip(groups, names.of(groups), strict=True)
            for name, param in named
        ]
        weights = list(map(_comparable, members))

    held = []
    stream = 0
    for placement, member, weight in zip(
        placements(world, parallel, members, names.modules()), members, weights, strict=True
    ):
        entry = state.get(member.param) or {}
        kept = [
            (key, entry[key]) for key in _keys(source, member) if torch.is_tensor(entry.get(key))
        ]
        kept = [(key, _digest(t) if key.endswith(("_codes", "_scales")) else t) for key, t in kept]
        if isinstance(source, Linked) and source._zero is None:
            kept += source._other_state(member.param)
        shard = _shard_of(source, member, world.rank) if isinstance(source, Linked) else None
        held.append((placement, [("weight", weight), *(kept if shard is None else ())]))
        if shard is not None and kept:
            held.append((shard, sorted(kept, key=lambda pair: pair[1].dim() == 0)))
        if weight.is_cuda:
            stream = _cuda.current_stream(weight.device.index)
    return [Mismatch(*found) for found in _native.check_replicas(world, held, stream)]


def _data_groups_of_experts(groups: list[_groups.Group]) -> dict[int, Any]:
    """By their ids. A module does not say which ranks hold the same ones, but an optimizer may."""
    lacking = (group for group in groups if group.get("data_group") is None)
    experts = {id(param) for param in _groups.listed(lacking) if _marks.is_expert(param)}

    def known_to(optimizer: Linked) -> dict[int, Any]:
        # Lightning's proxy has no engine of its own, and a failed constructor leaves none.
        held = optimizer.param_groups if "_link" in vars(optimizer) else []
        pairs = ((id(p), group.get("data_group")) for group in held for p in group["params"])
        return {key: data for key, data in pairs if key in experts and data is not None}

    found = owners.living(Linked, lambda optimizer: bool(known_to(optimizer))) if experts else []
    return {key: data for optimizer in found for key, data in known_to(optimizer).items()}


def _comparable(member: Member) -> Tensor:
    """The weight. For a quantised one, a digest of its inner tensors in the weight's shape."""
    weight = _local.weight_of(member.param)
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
    """Of codes and scales, which no placement describes: the fingerprint, as a float64."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    # The kernels read no single bytes.
    words = (torch.cat([raw, raw.new_zeros(1)]) if len(raw) % 2 else raw).view(torch.int16)
    stream = _cuda.current_stream(words.device.index) if words.is_cuda else 0
    found = torch.tensor(_native.fingerprint(words, stream), dtype=torch.int64, device="cpu")
    return found.view(torch.float64)


def _keys(source: object, member: Member) -> list[str]:
    """Those of the engine's state that last from step to step."""
    if not isinstance(source, Linked):
        return []
    engine = source._link.engine
    index = engine.index_of(member.param)
    return [] if index is None else [key for key in engine.state(index) if key != "gradient"]


def _shard_of(optimizer: Linked, member: Member, rank: int) -> _native.Placement | None:
    """Under ZeRO the state is a tensor of its own, which only the holders of one shard share."""
    engine = optimizer._link.engine
    index = engine.index_of(member.param)
    if index is None or (shard := engine.shard(index)) is None:
        return None
    first = min((r for r, *held in engine.owners(index) if held == [*shard[:2]]), default=rank)
    return Part(instance=-1 - first).native(member.name)

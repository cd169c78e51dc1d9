"""Finds which part of the unsplit model each parameter is, and tells the engine."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _native
from halfstep._torch import local_tensors
from halfstep.distributed import communicator, param_attributes, torch_sharding
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.param_attributes import Slice
from halfstep.distributed.placement import Part, placed
from halfstep.errors import ArgumentError


class Member(NamedTuple):
    name: str
    param: Tensor
    data_group: "dist.ProcessGroup | None" = None


def distribute(
    engine: _native.Engine,
    parallel: Parallel,
    groups: Sequence[dict[str, Any]],
    modules: Sequence[nn.Module],
    zero: _native.Zero | None,
    trains: bool = True,
) -> None:
    """Collective. Tells the engine the layout of its parameters, which are those of `groups`.

    Unless it `trains` them, it gets no process groups of its own and changes no weight.
    """
    world = communicator.connect(parallel.group)
    with raise_on_all_ranks(world):
        given = [parallel.data, *(group.get("data_group") for group in groups)]
        data_groups = [None if ranks is None else communicator.as_group(ranks) for ranks in given]
    chosen = (group.get("data_group") or parallel.data for group in groups)
    _check_subgroups(
        world, parallel, [(f"data group for group {g}", c) for g, c in enumerate(chosen)]
    )
    held = ((p, group.get("data_group")) for group in groups for p in group["params"])
    members = [Member(engine.name(i), *pair) for i, pair in enumerate(held)]
    found = placements(world, parallel, members, modules)
    connected = {
        ranks: communicator.connect(ranks, own=trains)
        for ranks in dict.fromkeys(data_groups)
        if ranks is not None
    }
    if (
        communicator.is_running()
        and (everyone := communicator.as_group(parallel.group)) in connected
    ):
        world = connected[everyone]
    elif zero is not None and parallel.data is None:
        world = communicator.connect(parallel.group, own=True)
    data, *group_data = (None if ranks is None else connected[ranks] for ranks in data_groups)
    engine.distribute(world, data, group_data, found, zero, trains)


def _check_subgroups(
    world: _native.Communicator, parallel: Parallel, roles: Sequence[tuple[str, object]]
) -> bool:
    """Collective. Validates that all members of each subgroup name it, or its calls would hang.

    Returns whether any rank names one.
    """
    any_given = any(given is not None for _, given in roles)
    if not any(_native.gather(world, b"1" if any_given else b"")):
        return False

    def members(given: object) -> list[int]:
        return dist.get_process_group_ranks(communicator.as_group(given))

    with raise_on_all_ranks(world):
        lists = [(role, [] if given is None else members(given)) for role, given in roles]
    hashes = [hash(tuple(ranks)) for _, ranks in lists]
    gathered = _native.gather(world, json.dumps(hashes).encode())
    told = dict(zip(members(parallel.group), gathered, strict=True))
    with raise_on_all_ranks(world):
        for position, (role, ranks) in enumerate(lists):
            for rank in ranks:
                theirs = json.loads(told.get(rank, "[]"))
                # A different number of groups has an error of its own.
                if rank not in told or (
                    len(theirs) == len(hashes) and theirs[position] != hashes[position]
                ):
                    raise ArgumentError(
                        f"Global rank {rank} belongs to this rank's {role}, but does not name the "
                        "same one, or is not in the parallel group."
                    )
    return True


def placements(
    world: _native.Communicator,
    parallel: Parallel,
    members: Sequence[Member],
    modules: Sequence[nn.Module],
) -> list[_native.Placement]:
    """Collective. The placement of each member in the unsplit model."""
    tensor: _native.Communicator = _native.Alone()

    def own_slices() -> dict[str, Slice]:
        return {
            name: param_attributes.own_slice(param, data)
            for name, param, data in members
            if param_attributes.has_attributes(param)
        }

    if _check_subgroups(world, parallel, [("tensor group", parallel.tensor)]):
        with raise_on_all_ranks(world):
            own_slices()  # Raises here, on all ranks, and not while others wait in the gather.
            if parallel.tensor is not None:
                tensor = communicator.connect(parallel.tensor)

    found = []
    with raise_on_all_ranks(world):
        own = own_slices()
        slices = [json.loads(text) for text in _native.gather(tensor, json.dumps(own).encode())]
        flattened = torch_sharding.fsdp1_parts([member.param for member in members], modules)
        for name, param, data in members:
            part = flattened.get(id(param))
            if local_tensors.is_dtensor(param):
                part = torch_sharding.dtensor_part(name, param)
            if (given := placed(param)[1]) is not None:
                part = given if part is None else _stacked_like(name, given, part)
            elif name in own:
                theirs = [Slice(*rank[name]) if name in rank else None for rank in slices]
                part = _with_attributes(
                    name, param, part, parallel, world, theirs, tensor.rank, data
                )
            part = replace(part or Part(), duplicate=param_attributes.is_copy(param))
            found.append(part.native(name))
    return found


def _stacked_like(name: str, given: Part, part: Part) -> Part:
    """The part of a parameter that PyTorch shards, with the `stack` that `place` gave it."""
    shape = given.shape or []
    if given.flat is None and shape[1:] == part.shape:
        return part.stacked(given.indices[0][0][0], shape[0])
    raise ArgumentError(
        f"Parameter '{name}' is sharded by PyTorch, so place() can give it only a name and a stack."
    )


def _with_attributes(
    name: str,
    param: Tensor,
    sharded: Part | None,
    parallel: Parallel,
    world: _native.Communicator,
    slices: list[Slice | None],
    rank: int,
    data_group: object,
) -> Part | None:
    if local_tensors.is_dtensor(param) and not param_attributes.is_expert(param):
        return sharded
    if param_attributes.is_split(param) and parallel.tensor is None and world.size > 1:
        raise ArgumentError(
            f"Parameter '{name}' is marked as tensor-parallel. Say over which ranks: "
            "parallel=halfstep.Parallel(tensor=group)."
        )
    if sharded is None:
        return param_attributes.described_part(name, param, slices, rank, data_group is not None)
    if param_attributes.is_expert(param):
        raise ArgumentError(
            f"Parameter '{name}' is an expert that PyTorch shards, and its mark does not say which "
            "ranks hold the same one. Give each expert its own name with halfstep.place(), and "
            "remove the mark."
        )
    return sharded.stacked(rank, len(slices)) if param_attributes.is_split(param) else sharded

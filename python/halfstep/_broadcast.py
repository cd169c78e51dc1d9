"""Gives all ranks of a data group the buffers of its first, and weights that nothing trains."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _local, _marks, _native, _torch_comm
from halfstep._groups import Group
from halfstep.errors import ArgumentError
from halfstep.parallel import Parallel, together

# None for tensors that are this rank's own.
Home: TypeAlias = "dist.ProcessGroup | None"


@torch.no_grad()
def broadcast_rest(
    parallel: Parallel, groups: Sequence[Group], modules: Sequence[nn.Module]
) -> None:
    """Collective. The engine does the optimizer's own parameters."""
    if not _torch_comm.is_running():
        return
    default = _torch_comm.as_group(parallel.group if parallel.data is None else parallel.data)
    by_home: dict[Home, dict[int, tuple[str, Tensor]]] = {default: {}}
    homes: dict[int, Home] = {}
    for group in groups:
        own = None if group.get("data_group") is None else _torch_comm.as_group(group["data_group"])
        by_home.setdefault(own, {})
        for param in group["params"]:
            homes[id(param)] = own or (None if _marks.is_expert(param) else default)
    for module in modules:
        for home, name, tensor in _rest_of(module, "", default, homes):
            by_home[home].setdefault(id(tensor), (name, _local.weight_of(tensor)))

    shared = [(home, list(named.values())) for home, named in by_home.items() if home is not None]
    with together(_torch_comm.connect(parallel.group)):
        differences = [_difference(home, named) for home, named in shared]
        if any(differences):
            raise ArgumentError(
                "Ranks that average gradients must have the same buffers and frozen weights, but "
                + next(filter(None, differences))
            )
    for home, named in shared:
        for _, tensor in named:
            _torch_comm.broadcast(tensor, home)


def _rest_of(
    module: nn.Module, prefix: str, home: Home, homes: Mapping[int, Home]
) -> Iterator[tuple[Home, str, Tensor]]:
    """A module whose trained parameters all have one data group, as experts do, belongs there."""
    inside = {homes[id(param)] for param in module.parameters() if id(param) in homes}
    if len(inside) == 1:
        home = inside.pop()
    own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    for name, tensor in own:
        if home is not None and id(tensor) not in homes and not _marks.is_expert(tensor):
            yield home, prefix + name, tensor
    for name, child in module.named_children():
        yield from _rest_of(child, f"{prefix}{name}.", home, homes)


def _difference(home: "dist.ProcessGroup", named: list[tuple[str, Tensor]]) -> str | None:
    items = [f"'{name}' ({tensor.dtype} {list(tensor.shape)})" for name, tensor in named]
    found = _native.first_difference(_torch_comm.connect(home), items)
    return found and "rank 0 of a data group has {} where its rank {} has {}.".format(*found)

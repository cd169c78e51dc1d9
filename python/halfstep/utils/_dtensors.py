"""One way to read a tensor, whether or not it is a DTensor."""

import re
from typing import Any

import torch.distributed as dist
from torch import Tensor

from halfstep._torch.local_tensors import is_dtensor
from halfstep.errors import ArgumentError

_DATA_AXIS = re.compile(r"(dp|ddp|fsdp|data|shard|replicate)(_|$)", re.IGNORECASE)


def local(tensor: Any) -> Tensor:
    """A DTensor's shard on this rank, sharing its memory and graph, or a plain tensor itself."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def full(tensor: Any) -> Tensor:
    """The unsplit value of a DTensor (all its ranks must ask), or a plain tensor itself."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def data_group(tensor: Any, axis: str | int | None = None) -> "dist.ProcessGroup | None":
    """The process group of a DTensor's data-parallel mesh axis, or None if it has none.

    Args:
        axis: the axis, by name or index. By default it is the one with a name like "dp" or
            "fsdp", or the only axis of an unnamed mesh. If several could be meant, name one.
    """
    if not is_dtensor(tensor):
        return None
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or tuple(range(mesh.ndim))
    if axis is None:
        found = [name for name in names if isinstance(name, int) or _DATA_AXIS.match(name)]
        if not found:
            return None
        if len(found) > 1:
            raise ArgumentError(f"Any of the axes {found} could be meant. Choose one with axis=.")
        axis = found[0]
    if axis not in (*names, *range(mesh.ndim)):
        raise ArgumentError(f"The mesh has the axes {list(names)}, and no {axis!r}.")
    group: dist.ProcessGroup = mesh.get_group(axis)
    return group

"""One way to read a tensor, whether or not it is a DTensor."""

import re
from typing import Any

import torch.distributed as dist
from torch import Tensor

from halfstep._torch.local_tensors import is_dtensor
from halfstep.errors import ArgumentError

_DATA_AXIS = re.compile(r"(dp|ddp|fsdp|data|shard|replicate)(_|$)", re.IGNORECASE)


def local(tensor: Any) -> Tensor:
    """This rank's part, on the same memory and in the graph."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def full(tensor: Any) -> Tensor:
    """The unsplit tensor. For a DTensor it is collective."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def data_group(tensor: Any, axis: str | int | None = None) -> "dist.ProcessGroup | None":
    """The group of the mesh's data-parallel axis. None if there is none, as for a plain tensor.

    Without `axis`, that is the one with a name like "dp" or "fsdp", or an unnamed mesh's only one.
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

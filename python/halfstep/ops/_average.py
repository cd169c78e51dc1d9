"""An average over ranks that goes on in the background."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import _local, _torch_comm
from halfstep._values import integer, optional
from halfstep.errors import ArgumentError
from halfstep.ops._flat import unflatten
from halfstep.ops._kernels import Tensors, copy_, listed


class Averaging:
    """An average that is under way. Its tensors may be read, and change in `wait`."""

    def __init__(self, group: Any, parts: list[tuple[Any, list[Tensor], list[Tensor]]]) -> None:
        self._group = group
        self._parts = parts

    def wait(self) -> None:
        while self._parts:
            work, targets, means = self._parts.pop(0)
            with _torch_comm.reaching(self._group):
                work.wait()
            copy_(targets, means)


def average(
    tensors: Tensors, group: "dist.ProcessGroup | None" = None, *, to: int | None = None
) -> Averaging:
    """Collective. Starts to replace each tensor by its mean over `group`, by default the world.

    With `to`, a rank of the group, only that one's tensors change. The sum is in float32 or wider,
    and cannot overflow. All ranks must give the same shapes and types.
    """
    items = list({id(tensor): tensor for tensor in listed(tensors)}.values())
    world = _torch_comm.connect(group)
    if optional(integer, "to", to) not in (None, *range(world.size)):
        raise ArgumentError(f"There is no rank {to} among {world.size}.")
    batches: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for index, tensor in enumerate(items):
        if tensor.dtype.to_real() not in _local.FLOATS:
            raise ArgumentError(f"Tensor {index} is {tensor.dtype}, not of a floating type.")
        wide = torch.promote_types(tensor.dtype, torch.float32)
        batches.setdefault((tensor.device, wide), []).append(tensor)
    if world.size == 1:
        return Averaging(None, [])
    ranks = _torch_comm.as_group(group)
    parts = []
    for (device, wide), batch in batches.items():
        flat = torch.empty(sum(tensor.numel() for tensor in batch), dtype=wide, device=device)
        means = unflatten(flat, batch)
        copy_(means, batch, 1 / world.size)
        with _torch_comm.reaching(ranks):
            if to is None:
                work = dist.all_reduce(flat, group=ranks, async_op=True)
            else:
                work = dist.reduce(
                    flat, dist.get_global_rank(ranks, to), group=ranks, async_op=True
                )
        parts.append((work, batch, means) if to in (None, world.rank) else (work, [], []))
    return Averaging(ranks, parts)

"""An average over ranks that goes on in the background."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep._torch import local_tensors
from halfstep._values import integer, optional
from halfstep.distributed import communicator
from halfstep.distributed.parallel import raise_on_all_ranks
from halfstep.errors import ArgumentError
from halfstep.ops._flat import unflatten
from halfstep.ops._kernels import copy_
from halfstep.ops.launching import Tensors, listed


class Averaging:
    """An average over ranks that is under way. `average` returns one.

    You may read the tensors meanwhile. They change only in `wait`.
    """

    def __init__(
        self,
        group: Any,
        works: list[Any],
        targets: list[Tensor],
        means: list[Tensor],
        compare: Callable[[], None] = lambda: None,
    ) -> None:
        self._group = group
        self._compare = compare
        self._pending = (works, targets, means)

    def wait(self) -> None:
        """Waits, then writes the means into all tensors, or none. A second call does nothing."""
        works, targets, means = self._pending
        self._compare()
        for work in works:
            with communicator.reaching(self._group):
                work.wait()
        copy_(targets, means)
        self._pending, self._compare = ([], [], []), lambda: None


def average(
    tensors: Tensors,
    group: "dist.ProcessGroup | None" = None,
    *,
    to: int | None = None,
    check: bool = False,
) -> Averaging:
    """Starts to replace each tensor by its mean over the ranks. All ranks must call it.

    The tensors are sent and summed in float32 or wider. Results agree between runs only to
    rounding. If ranks differ in shapes, dtypes or `to`, `wait` raises on all of them. If the sizes
    differ, though, gloo may end the process first.

    Args:
        group: the process group to average over, by default the world.
        to: a rank of `group`. Only that rank's tensors change.
        check: compare the ranks' arguments before anything is sent, and raise on all ranks if
            they differ or one has bad input. The call then waits for the other ranks.

    Returns:
        An `Averaging`, whose `wait()` puts the means in place.
    """
    world = communicator.connect(group)
    with raise_on_all_ranks(world) if check else nullcontext():
        items = _floating(tensors)
        communicator.note_device(items)
        if (to := optional(integer, "to", to)) is not None and not 0 <= to < world.size:
            raise ArgumentError(f"There is no rank {to} among {world.size}.")
        if world.size == 1:
            return Averaging(None, [], [], [])
        flats, targets, means = _buffers(items)
        copy_(means, targets, 1 / world.size)  # Divides before the sum, which could overflow.
    ranks = communicator.as_group(group)
    compare = _start_comparing(ranks, items, to)
    if check:
        compare()
    with communicator.reaching(ranks):
        works = [_start(flat, ranks, to) for flat in flats]
    if to not in (None, world.rank):
        targets, means = [], []
    return Averaging(ranks, works, targets, means, compare)


def _floating(tensors: Tensors) -> list[Tensor]:
    """The tensors without repeats, validated to be of a floating type."""
    items = listed(tensors)
    for index, tensor in enumerate(items):
        if tensor.dtype.to_real() not in local_tensors.FLOATS:
            raise ArgumentError(f"Tensor {index} is {tensor.dtype}, not of a floating type.")
    return list({id(tensor): tensor for tensor in items}.values())


def _buffers(items: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """A flat buffer per device and sum dtype, the tensors in that order, and their views."""
    batches: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in items:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        batches.setdefault((tensor.device, wide), []).append(tensor)
    flats, targets, views = [], [], []
    for (device, wide), batch in batches.items():
        flats.append(torch.empty(sum(t.numel() for t in batch), dtype=wide, device=device))
        targets += batch
        views += unflatten(flats[-1], batch)
    return flats, targets, views


def _start_comparing(
    ranks: "dist.ProcessGroup", items: list[Tensor], to: int | None
) -> Callable[[], None]:
    """Starts to compare the ranks' arguments. The result waits, and raises if they differ."""
    outline = repr([to, *((t.shape, t.dtype, t.device.type) for t in items)])
    device = communicator.staging_device(ranks)
    digest = int.from_bytes(hashlib.sha256(outline.encode()).digest()[:7], "little")
    own = torch.full((1,), digest, dtype=torch.int64, device=device)
    told = own.new_empty(ranks.size())
    with communicator.reaching(ranks):
        work = communicator.all_gather_single(told, own, group=ranks, async_op=True)

    def compare() -> None:
        with communicator.reaching(ranks):
            work.wait()
        heard = told.tolist()
        if others := [rank for rank, theirs in enumerate(heard) if theirs != heard[0]]:
            raise ArgumentError(
                f"Ranks 0 and {others[0]} differ in the tensors' shapes, types or order, or `to`."
            )

    return compare


def _start(flat: Tensor, ranks: "dist.ProcessGroup", to: int | None) -> Any:
    real = torch.view_as_real(flat) if flat.is_complex() else flat
    if to is None:
        return dist.all_reduce(real, group=ranks, async_op=True)
    return dist.reduce(real, dist.get_global_rank(ranks, to), group=ranks, async_op=True)

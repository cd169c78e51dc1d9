"""torch.distributed as a communicator for the C++ core."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import _native
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def connect(group: "dist.ProcessGroup | None") -> _native.Communicator:
    """None is the world, or this process alone if torch.distributed is not running."""
    if group is None and not is_running():
        return _native.Alone()
    group = as_group(group)
    return _native.TorchCommunicator(
        _Engine(group), group.rank(), group.size(), "nccl" in dist.get_backend_config(group)
    )


def as_group(group: object) -> "dist.ProcessGroup":
    if group is None:
        group = dist.group.WORLD
    if hasattr(group, "get_group"):  # A one-dimensional DeviceMesh.
        group = group.get_group()
    if isinstance(group, dist.ProcessGroup):
        return group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError("This rank was given a process group that it is not a member of.")
    raise ArgumentTypeError(f"Expected a process group, not {type(group).__name__}.")


class _Engine:
    """The tensors are bytes in the core's memory. With NCCL, a call on a GPU's is only queued."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group = group
        self._reaches_host = "cpu:" in dist.get_backend_config(group)

    def all_gather(self, slots: Tensor) -> None:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        with self._filling(slots) as out:
            own = slots.view(self._group.size(), -1)[self._group.rank()]
            gather(out, own.to(out.device, copy=True), group=self._group)

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], receive: Tensor, receive_bytes: list[int]
    ) -> None:
        with self._filling(receive) as out:
            sent = send.to(out.device)
            dist.all_to_all_single(out, sent, receive_bytes, send_bytes, group=self._group)

    @contextmanager
    def _filling(self, result: Tensor) -> Iterator[Tensor]:
        staged = result.is_cpu and not self._reaches_host
        try:
            out = torch.empty_like(result, device="cuda") if staged else result
            yield out
            if staged:
                result.copy_(out)
        except RuntimeError as error:
            raise CommunicationError(
                f"Rank {self._group.rank()} could not reach the others. One may have died, or not "
                f"made the same call: {error}"
            ) from error

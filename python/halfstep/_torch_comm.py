"""torch.distributed as a communicator for the C++ core."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import _native
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError

# Keeps ZeRO's messages apart from the user's own sends.
_FIRST_TAG = 0x68616C66
_last_tag = 0
# Each is in its `waiting()` while halfstep communicates.
listeners: weakref.WeakSet[Any] = weakref.WeakSet()


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def several_ranks() -> bool:
    return is_running() and dist.get_world_size() > 1


def connect(group: "dist.ProcessGroup | None", tag: int = 0) -> _native.Communicator:
    """None is the world, or this process alone if torch.distributed is not running."""
    if group is None and not is_running():
        return _native.Alone()
    group = as_group(group)
    backends = dist.get_backend_config(group)
    return _native.TorchCommunicator(
        _Engine(group, tag), group.rank(), group.size(), "cpu:" in backends, "nccl" in backends
    )


def agree_on_tag(group: "dist.ProcessGroup | None") -> int:
    """Collective. One that no rank uses yet, so that optimizers never get each other's messages."""
    global _last_tag
    _last_tag = 1 + max(map(int, _native.gather(connect(group), str(_last_tag).encode())))
    return _last_tag


def broadcast(tensor: Tensor, group: "dist.ProcessGroup") -> None:
    """From the group's rank 0, in place. It goes as bytes, since engines lack some dtypes."""
    backends = dist.get_backend_config(group)
    device = "cuda" if tensor.is_cpu and "cpu:" not in backends else tensor.device
    values = tensor.to(device).contiguous()
    if values.numel() > 0:
        with reaching(group):
            source = dist.get_global_rank(group, 0)
            dist.broadcast(values.view(-1).view(torch.uint8), source, group=group)
        if values is not tensor:
            tensor.copy_(values)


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

    def __init__(self, group: "dist.ProcessGroup", tag: int) -> None:
        self._group = group
        self._tag = _FIRST_TAG + tag
        self._reaches_host = "cpu:" in dist.get_backend_config(group)

    def all_gather(self, slots: Tensor) -> None:
        with self._filling(slots) as out:
            all_gather_single(out, self._own(slots).to(out.device, copy=True), group=self._group)

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], receive: Tensor, receive_bytes: list[int]
    ) -> None:
        with self._filling(receive) as out:
            sent = send.to(out.device)
            dist.all_to_all_single(out, sent, receive_bytes, send_bytes, group=self._group)

    # These return what waits for them. With NCCL, that only makes the current stream wait.

    def start_exchange(self, sent: list[Tensor], received: list[Tensor]) -> Callable[[], None]:
        group, tag = self._group, self._tag
        with reaching(group):
            if sent[0].is_cuda:
                return self._waiter([dist.all_to_all(received, sent, group, async_op=True)])
            # On gloo these write in place, and its all-to-all of lists copies.
            works = [group.recv([t], peer, tag) for peer, t in enumerate(received) if t.numel()]
            works += [group.send([t], peer, tag) for peer, t in enumerate(sent) if t.numel()]
            return self._waiter(works, *_present_timeout(group))

    def start_all_gather(self, slots: Tensor) -> Callable[[], None]:
        own = self._own(slots)
        if slots.is_cpu:
            # gloo pairs collectives by their order, which backward and the user need not share.
            received = list(slots.view(self._group.size(), -1))
            sent = [own] * len(received)
            sent[self._group.rank()] = received[self._group.rank()] = own[:0]
            return self.start_exchange(sent, received)
        with reaching(self._group):
            return self._waiter([all_gather_single(slots, own, group=self._group, async_op=True)])

    def start_reduce_scatter(self, sent: Tensor, received: Tensor) -> Callable[[], None]:
        with reaching(self._group):
            return self._waiter(
                [reduce_scatter_single(received, sent, group=self._group, async_op=True)]
            )

    def _own(self, slots: Tensor) -> Tensor:
        return slots.view(self._group.size(), -1)[self._group.rank()]

    def _waiter(self, works: Sequence[Any], *timeout: timedelta) -> Callable[[], None]:
        def wait() -> None:
            with reaching(self._group):
                for work in works:
                    work.wait(*timeout)

        return wait

    @contextmanager
    def _filling(self, result: Tensor) -> Iterator[Tensor]:
        staged = result.is_cpu and not self._reaches_host
        with reaching(self._group):
            out = torch.empty_like(result, device="cuda") if staged else result
            yield out
            if staged:
                result.copy_(out)


def _present_timeout(group: Any) -> tuple[timedelta, ...]:
    """gloo's sends keep the timeout that the group was made with, even if it was changed since."""
    try:
        return (group._get_backend(torch.device("cpu")).options._timeout,)
    except (AttributeError, RuntimeError):
        return ()


def all_gather_single(*args: Any, **keywords: Any) -> Any:
    """These two have other names in older releases of torch."""
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(*args, **keywords)


def reduce_scatter_single(*args: Any, **keywords: Any) -> Any:
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(*args, **keywords)


@contextmanager
def reaching(group: "dist.ProcessGroup") -> Iterator[None]:
    try:
        with ExitStack() as stack:
            for listener in listeners:
                stack.enter_context(listener.waiting())
            yield
    except RuntimeError as error:
        raise CommunicationError(
            f"Rank {group.rank()} could not reach the others. One may have died, or not made the "
            f"same call: {error}"
        ) from error

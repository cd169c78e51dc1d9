"""torch.distributed as a communicator for the C++ core."""

import inspect
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import _native
from halfstep._torch import process_groups
from halfstep.distributed.waiters import Waiting
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError

# Objects whose `waiting()` context is entered while halfstep communicates.
listeners: weakref.WeakSet[Any] = weakref.WeakSet()
# The GPU of the tensors that this process trains. NCCL gives each rank one.
_own_gpu: torch.device | None = None


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def several_ranks() -> bool:
    return is_running() and dist.get_world_size() > 1


def note_device(tensors: Iterable[object]) -> None:
    """Call before a collective about `tensors`, since the current device may be another rank's."""
    global _own_gpu
    if isinstance(first := next(iter(tensors), None), Tensor) and first.is_cuda:
        _own_gpu = first.device


def staging_device(group: "dist.ProcessGroup") -> torch.device:
    """Where values from the host must be for `group` to send them."""
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return group.bound_device_id or _own_gpu or torch.device("cuda")


def connect(group: "dist.ProcessGroup | None", own: bool = False) -> _native.Communicator:
    """A communicator over `group`. None is the world, or this process without torch.distributed.

    With `own` it is collective, and the result's calls pair with no others.
    """
    if group is None and not is_running():
        return _native.Alone()
    group = as_group(group)
    backends = dist.get_backend_config(group)
    channel = None
    if own and group.size() > 1:
        with reaching(group):
            channel = _take_channel(group, connect(group))
    return _native.TorchCommunicator(
        _Engine(group, channel), group.rank(), group.size(), "cpu:" in backends, "nccl" in backends
    )


def broadcast(tensor: Tensor, group: "dist.ProcessGroup") -> None:
    """Broadcasts in place from the group's rank 0, as bytes since back ends lack some dtypes."""
    values = tensor.to(staging_device(group) if tensor.is_cpu else tensor.device).contiguous()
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
    """Runs the core's collectives on byte tensors. With NCCL, a call on a GPU is only queued."""

    def __init__(self, parent: "dist.ProcessGroup", channel: "_Channel | None") -> None:
        self._parent, self._channel = parent, channel
        self._group = parent if channel is None else channel.group
        self._reaches_host = "cpu:" in dist.get_backend_config(parent)
        self._timeout = process_groups.timeout_of(parent)
        self._is_aside = False  # On a side stream, whose waits hold up none of the user's work.
        if channel is not None:
            channel.user = weakref.ref(self)

    def calling(self) -> "reaching":
        """The context of one call. It rereads the parent's timeout, which the user may change."""
        self._timeout = process_groups.timeout_of(self._parent)
        if (channel := self._channel) is not None:
            if channel.broken:
                raise CommunicationError(
                    "An earlier exchange of this optimizer's was cut short, so its ranks are out "
                    "of step. Build a new one, and load a checkpoint."
                )
            channel.follow_timeout(self._timeout)
        return self.waiting()

    def waiting(self) -> "reaching":
        return reaching(self._group, self.give_up, is_wait=not self._is_aside)

    def give_up(self) -> None:
        if self._channel is not None:
            self._channel.broken = True

    def all_gather(self, slots: Tensor) -> None:
        with self._filling(slots) as out:
            all_gather_single(out, self._own(slots).to(out.device, copy=True), group=self._group)

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], receive: Tensor, receive_bytes: list[int]
    ) -> None:
        with self._filling(receive) as out:
            sent = send.to(out.device)
            _bare(dist.all_to_all_single)(out, sent, receive_bytes, send_bytes, self._group)

    def call_on_stream(
        self, address: int, device: int, call: Callable[..., Any], *args: Any
    ) -> Any:
        """Makes a call with a GPU stream of the core's as torch's current one."""
        if address == torch.cuda.current_stream(device).cuda_stream:
            return call(*args)
        self._is_aside = True
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(address, device)):
                return call(*args)
        finally:
            self._is_aside = False

    def start_exchange(self, sent: list[Tensor], received: list[Tensor]) -> "_Started":
        if sent[0].is_cpu:
            return self._send_and_receive(sent, received, 0)
        with self.calling():
            work = _bare(dist.all_to_all)(received, sent, self._group, async_op=True)
            return _Started(self, [work])

    def start_tagged_exchange(self, sent: list[Tensor], received: list[Tensor]) -> "_Started":
        """On the host. It pairs only with calls of this method."""
        return self._send_and_receive(sent, received, 2)

    def _send_and_receive(self, sent: list[Tensor], received: list[Tensor], tag: int) -> "_Started":
        group, me = self._group, self._group.rank()
        with self.calling():
            # On gloo, send and recv work in place, whereas all-to-all of lists copies.
            # The tag's lowest bit gives each direction its own link: gloo's thread spins on a
            # link's lock when data arrives there during a send.
            works = [
                group.recv([t], r, tag + (r < me)) for r, t in enumerate(received) if t.numel()
            ]
            works += [group.send([t], r, tag + (me < r)) for r, t in enumerate(sent) if t.numel()]
            # gloo's sends keep the timeout that the group was made with, unless given one.
            return _Started(self, works, self._timeout)

    def start_all_gather(self, slots: Tensor) -> "_Started":
        own = self._own(slots)
        if slots.is_cpu:
            # gloo's collectives share two threads, which two that wait for a rank would block.
            received = list(slots.view(self._group.size(), -1))
            sent = [own] * len(received)
            sent[self._group.rank()] = received[self._group.rank()] = own[:0]
            return self.start_exchange(sent, received)
        with self.calling():
            work = all_gather_single(slots, own, group=self._group, async_op=True)
            return _Started(self, [work], host_reads=True)

    def start_reduce_scatter(self, sent: Tensor, received: Tensor) -> "_Started":
        with self.calling():
            work = reduce_scatter_single(received, sent, group=self._group, async_op=True)
            return _Started(self, [work], self._timeout if sent.is_cpu else None)

    def _own(self, slots: Tensor) -> Tensor:
        return slots.view(self._group.size(), -1)[self._group.rank()]

    @contextmanager
    def _filling(self, result: Tensor) -> Iterator[Tensor]:
        staged = result.is_cpu and not self._reaches_host
        with self.calling():
            out = (
                torch.empty_like(result, device=staging_device(self._parent)) if staged else result
            )
            yield out
            if staged:
                result.copy_(out)


class _Started:
    """Async collectives in flight. With no timeout they are on a GPU, where a stream waits."""

    def __init__(
        self,
        engine: _Engine,
        works: Sequence[Any],
        timeout: timedelta | None = None,
        host_reads: bool = False,
    ) -> None:
        self._host_reads = host_reads
        self._engine, self._works, self._timeout = engine, works, timeout
        self._waiter: Waiting | None = None
        self._error: RuntimeError | None = None

    def _wait_for_each(self) -> None:
        # Waits for all, even after an error, since their memory is freed next.
        timeout = self._timeout
        for work in self._works:
            try:
                work.wait() if timeout is None else work.wait(timeout)
            except RuntimeError as error:
                self._error = self._error or error
                # A timeout closes only its own link, so the other's would start anew.
                timeout = timeout and timedelta(milliseconds=1)

    def wait_for(self, seconds: float) -> bool:
        """Whether the calls end in time. A thread waits, as a timeout would close gloo's links."""
        if self._timeout is None:
            end = time.monotonic() + seconds
            while self._host_reads and not all(work.is_completed() for work in self._works):
                if time.monotonic() >= end:
                    return False
                time.sleep(1e-4)
            return True
        if self._waiter is None:
            self._waiter = Waiting(self._wait_for_each)
        with reaching(self._engine._group):
            return self._waiter.join(seconds)

    def wait(self) -> None:
        with self._engine.waiting():
            self._wait_for_each() if self._waiter is None else self._waiter.join()
            if self._error is not None:
                raise self._error


def _bare(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Without torch's error logger, which hides an error behind its own in a `duplicate` group."""
    bare: Callable[..., Any] = inspect.unwrap(collective)
    return bare


def all_gather_single(*args: Any, **keywords: Any) -> Any:
    """Calls torch's single-tensor all-gather, which has another name in older releases."""
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return _bare(call)(*args, **keywords)


def reduce_scatter_single(*args: Any, **keywords: Any) -> Any:
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return _bare(call)(*args, **keywords)


class reaching:
    """The context of any communication. A class, since a generator costs more at each message."""

    def __init__(
        self,
        group: "dist.ProcessGroup",
        on_error: Callable[[], None] | None = None,
        is_wait: bool = True,
    ) -> None:
        self._group, self._on_error, self._is_wait = group, on_error, is_wait
        self._listening: ExitStack | None = None

    def __enter__(self) -> None:
        if listeners and self._is_wait:
            with ExitStack() as stack:
                for listener in listeners:
                    stack.enter_context(listener.waiting())
                self._listening = stack.pop_all()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and self._on_error is not None:
            self._on_error()
        if self._listening is not None:
            self._listening.__exit__(kind, error, traceback)
        # gloo raises the base class. Other subclasses, such as OutOfMemoryError, are this rank's.
        if type(error) is RuntimeError or isinstance(error, dist.DistError):
            raise CommunicationError(
                f"Rank {self._group.rank()} could not reach the others. One may have died, or not "
                f"made the same call: {error}"
            ) from error


@dataclass
class _Channel:
    """A process group that carries one optimizer's gradients, and never the user's collectives."""

    name: str
    group: "dist.ProcessGroup"
    timeout: timedelta
    user: "weakref.ref[object] | None" = None
    broken: bool = False
    """Whether a call was interrupted, so that the ranks' next messages may not pair up."""

    def is_free(self) -> bool:
        return not self.broken and (self.user is None or self.user() is None)

    def follow_timeout(self, timeout: timedelta) -> None:
        if timeout != self.timeout:
            process_groups.set_timeout(self.group, timeout)
            self.timeout = timeout


# Channels last as long as their parent: closing one could cut off a slower rank's message.
_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[_Channel]]" = (
    weakref.WeakKeyDictionary()
)


def _take_channel(parent: "dist.ProcessGroup", ranks: _native.Communicator) -> _Channel:
    """Collective over `parent`, which `ranks` connects. Returns an unused or a new channel."""
    known = _channels.setdefault(parent, [])
    told = _native.gather(ranks, bytes(channel.is_free() for channel in known))
    for place, channel in enumerate(known):
        if all(free[place] for free in told):
            return channel
    name = _native.gather(ranks, secrets.token_hex(8).encode())[0].decode()
    group = process_groups.duplicate(parent, f"halfstep/{name}")
    known.append(_Channel(name, group, process_groups.timeout_of(parent)))
    return known[-1]

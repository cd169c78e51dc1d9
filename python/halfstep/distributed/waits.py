"""Times the waits that a user of Stragglers cannot wrap in a section: DDP's and halfstep's."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from halfstep import _native
from halfstep._torch import autograd, hook_handles, streams
from halfstep.distributed import communicator

# One hook that fires in a pass is enough. There are more since parameters may go unused.
_HOOKS = 8


class Waits:
    """Times waits for other ranks. Its hooks hold it weakly, so they end with the Stragglers."""

    def __init__(self, native: _native.Stragglers, params: list[Tensor], cuda: int | None) -> None:
        self._native = native
        self._cuda = cuda
        trained = [param for param in params if param.requires_grad]
        self._params = trained[:: len(trained) // _HOOKS + 1]
        self._handles: list[RemovableHandle] = []
        self._watched_task = -1
        weakref.finalize(self, hook_handles.remove_all, self._handles)

    def stream(self) -> int:
        return 0 if self._cuda is None else streams.current_stream(self._cuda)

    def listen(self, on: bool) -> None:
        if not on:
            communicator.listeners.discard(self)
            hook_handles.remove_all(self._handles)
        elif self not in communicator.listeners:
            communicator.listeners.add(self)
            myself = weakref.ref(self)

            def hook(_: Tensor) -> None:
                if (waits := myself()) is not None:
                    waits._watch_backward()

            for param in self._params:
                method = param.register_post_accumulate_grad_hook
                self._handles.append(hook_handles.register(param, method, hook))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        token = self._native.begin_wait(self.stream())
        try:
            yield
        finally:
            self._native.end(token, self.stream())

    def _watch_backward(self) -> None:
        if (task := autograd.task_id()) != self._watched_task:
            self._watched_task = task
            autograd.queue_callback(self._computed)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _computed(self) -> None:
        # DDP waits in a callback that it queues at the last gradient. That comes after this one,
        # and before any that this one queues.
        token = self._native.begin_wait(self.stream())
        autograd.queue_callback(lambda: self._native.end(token, self.stream()))

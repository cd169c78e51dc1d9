"""Facts about the running backward pass that torch's public API does not give."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from halfstep._torch.compiler import never_compiled

_ARGUMENTS = {
    id(torch.autograd.backward.__code__): ("tensors", "grad_tensors"),
    id(torch.autograd.grad.__code__): ("outputs", "grad_outputs"),
}


def task_id() -> int:
    return torch._C._current_graph_task_id()


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the running backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return task_id() != -1


def is_in_node() -> bool:
    """False in the callbacks at the end of backward."""
    return torch._C._current_autograd_node() is not None


def is_accumulating() -> bool:
    """Whether backward is at a parameter or at its end, where DDP and FSDP use `grad`."""
    node = torch._C._current_autograd_node()
    return node is None or hasattr(node, "variable")


def is_for_autograd_grad() -> bool:
    """In a parameter's hook: whether the gradient goes to the caller, and not into `grad`."""
    return will_accumulate(torch._C._current_autograd_node()) is None


def will_accumulate(node: Any) -> bool | None:
    """Whether backward accumulates into `node`. None if `autograd.grad` returns the gradient."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return None


class AfterNode:
    """Calls `callback` once, when the running node and all of its hooks have run."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        if (node := torch._C._current_autograd_node()) is None:
            callback()
        else:
            self._handle = node.register_hook(self._run)

    @never_compiled
    def _run(self, *_: object) -> None:
        self._handle.remove()  # A parameter's node may serve later passes too.
        self._callback()


class PassEnd:
    """Tells once how the running backward pass has ended, after DDP and FSDP are done.

    Only autograd refers to it. A pass that fails runs no callbacks, but does release them. On a
    GPU, autograd's thread may do so after `backward` has raised. It then calls `failed_late`.
    """

    def __init__(self, end: Callable[[bool], object], failed_late: Callable[[], object]) -> None:
        def released() -> None:
            end(True) if _outermost_call(sys._getframe()) is not None else failed_late()

        self._end = end
        # Unlike `__del__`, this runs no Python after a sound pass, which would swallow a Ctrl-C.
        self._if_released = weakref.finalize(self, released)
        self._if_released.atexit = False
        self._queue()

    def _queue(self, *_: object) -> None:
        # DDP queues its callback after this one, but before any that this one queues.
        queue_callback(lambda: queue_callback(self._finish))

    @never_compiled
    def _finish(self) -> None:
        if not self._if_released.alive:
            return
        # Reentrant checkpointing runs a whole backward inside one node of the real one.
        if (node := torch._C._current_autograd_node()) is not None:
            node.register_hook(self._queue)
        else:
            self._if_released.detach()
            self._end(False)


def losses() -> list[Tensor]:
    """The tensors that the running pass started from as losses, and not from given gradients."""
    call = _outermost_call(sys._getframe(1))
    # On a GPU, hooks run on a thread of autograd's own.
    for thread in () if call else threading.enumerate():
        if thread is not threading.current_thread():
            call = call or _outermost_call(sys._current_frames().get(thread.ident or 0))
    if call is None:
        return []
    roots, given = map(_listed, call)
    given += [None] * len(roots)
    pairs = zip(roots, given, strict=False)
    return [root for root, gradient in pairs if isinstance(root, Tensor) and _starts(gradient)]


def _starts(gradient: Any) -> bool:
    return gradient is None or (type(gradient) is Tensor and bool(gradient.eq(1).all()))


def _outermost_call(frame: FrameType | None) -> tuple[Any, ...] | None:
    """The roots and gradients passed to the outermost `backward` or `grad` on the stack."""
    found = None
    while frame is not None:
        if names := _ARGUMENTS.get(id(frame.f_code)):
            found = tuple(frame.f_locals[name] for name in names)
        frame = frame.f_back
    return found


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def nodes(roots: Iterable[Tensor], stop: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """The graph nodes behind `roots`, nearest first, not going past those where `stop` holds."""
    queue = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(queue)
    for node in queue:
        yield node
        for child, _ in () if stop(node) else node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                queue.append(child)


def computes_in_float16(node: Any) -> bool:
    if any(output.dtype == torch.float16 for output in node._input_metadata):
        return True
    # A compiled graph is one node, and only what it has saved shows its arithmetic.
    saved = node._raw_saved_tensors if type(node).__name__ == "CompiledFunctionBackward" else ()
    if not saved or any(getattr(item, "unpack_hook", None) for item in saved):
        return False
    return any(tensor.dtype == torch.float16 for tensor in node.saved_tensors)


def revive_hooks(param: Any) -> None:
    """Re-registers the hooks of `param`, which autograd stops calling after `swap_tensors`."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)

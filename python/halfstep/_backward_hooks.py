"""Tells the engine of each gradient as autograd finishes it, and of the end of the pass."""

import weakref
from collections.abc import Container, Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep import _hooks, _local
from halfstep._link import Link

# The hook on each parameter, and whose it is. A newer optimizer takes it over, since an older one
# lasts until each rank's garbage collector happens to find it.
_hooked = WeakIdKeyDictionary()


def is_under_zero(param: Tensor) -> bool:
    return param in _hooked and _hooked[param][0]() is not None


def unhook(params: Iterable[Tensor]) -> None:
    """Keeps an older optimizer from sending, and freeing, their gradients during backward."""
    for param in params if _hooked else ():
        if param in _hooked:
            _hooked.pop(param)[1].remove()


class BackwardHooks:
    """The parameters refer to it weakly, so that they do not keep the optimizer alive."""

    def __init__(self, link: Link) -> None:
        self.syncing = True
        self._link = link
        self._watched_task = -1

    def attach(self, params: Iterable[Tensor], held_back: Container[int]) -> None:
        """The gradients of those with an id in `held_back` wait for the step."""
        myself = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (hooks := myself()) is not None and hooks.syncing and id(param) not in held_back:
                hooks._announce(param)

        for param in params:
            unhook([param])
            _hooked[param] = (
                myself,
                _hooks.register(param, param.register_post_accumulate_grad_hook, hook),
            )

    def _announce(self, param: Tensor) -> None:
        if _local.is_final(param):
            self._watch()
            self._link.on_stream().gradient_ready(param, torch.get_num_threads())

    def _watch(self, *_: object) -> None:
        if (task := torch._C._current_graph_task_id()) != self._watched_task:
            self._watched_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._end)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self) -> None:
        # Reentrant checkpointing runs a whole backward inside one node of the real one.
        if (node := torch._C._current_autograd_node()) is not None:
            node.register_hook(self._watch)
        else:
            self._link.on_stream().end_backward(torch.get_num_threads())

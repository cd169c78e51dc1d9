"""Makes whatever reads a weight through its module wait until the weight has arrived.

A block waits for its weights before its forward. For every other use (a parent that reads a
child's weight, `parameters()`, `state_dict()`, a copy) the modules' tables of parameters wait.
"""

import atexit
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._link import Link
from halfstep.errors import CommunicationError

_LISTS = (nn.ModuleList, nn.ModuleDict)


class ForwardHooks:
    def __init__(self, link: Link, modules: Sequence[nn.Module]) -> None:
        self._link = link
        self._awaited: dict[int, int] = {}
        # Weights arrive in place, so their memory must last even if `p.data` is replaced.
        self._memory: list[Tensor] = []
        self._handles = []
        covered = set()
        for module, params in (pair for root in modules for pair in _blocks(root, True)):
            covered |= set(map(id, params))
            if params:
                hook = _Waiter(self, params)
                self._handles.append(module.register_forward_pre_hook(hook, prepend=True))
        for module in (inner for root in modules for inner in root.modules()):
            if type(module._parameters) in (dict, _WaitingTable) and module._parameters:
                module._parameters = _WaitingTable(module._parameters, _Waiter(self, []))
        self._uncovered = [p for p in link.engine.params() if id(p) not in covered]
        weakref.finalize(self, _remove, self._handles).atexit = False
        _alive.add(self)

    def expect(self, weights: Iterable[Tensor]) -> None:
        """Call before a step that may start to gather them."""
        self.wait()
        self._memory = [weight.detach() for weight in weights]
        self._awaited = {id(p): index for index, p in enumerate(self._link.engine.params())}

    def wait_for_uncovered(self) -> None:
        """For the weights that no module will wait for."""
        self.wait(self._uncovered)

    def wait(self, params: Iterable[object] | None = None) -> None:
        if not self._awaited:
            return
        if params is None:
            self._link.on_stream().wait(None)
            self._awaited = {}
        for param in params or ():
            if (index := self._awaited.pop(id(param), None)) is not None:
                self._link.on_stream().wait(index)
        if not self._awaited:
            self._memory = []

    def __del__(self) -> None:
        with suppress(CommunicationError):
            self.wait()


_alive: "weakref.WeakSet[ForwardHooks]" = weakref.WeakSet()


@atexit.register
def _wait_before_exit() -> None:
    """Other ranks may need this one's shards yet, say to save the model."""
    for hooks in list(_alive):
        with suppress(CommunicationError):
            hooks.wait()


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _blocks(module: nn.Module, splits: bool) -> Iterator[tuple[nn.Module, list[Tensor]]]:
    """Each module that waits, with what for. The items of a list of layers wait as wholes."""
    is_list = isinstance(module, _LISTS)
    if not (splits or is_list):
        yield module, list(module.parameters())
        return
    yield module, list(module.parameters(recurse=False))
    for child in module.children():
        has_layers = any(isinstance(inner, (*_LISTS, nn.Sequential)) for inner in child.modules())
        yield from _blocks(child, has_layers and not is_list)


class _Waiter:
    """It does not keep the optimizer alive, and a copy of the model gets one that does nothing."""

    def __init__(self, hooks: ForwardHooks | None, params: list[Tensor]) -> None:
        self._hooks = None if hooks is None else weakref.ref(hooks)
        self._params = params

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *_: object) -> None:
        self.wait(self._params)

    def wait(self, params: Iterable[object]) -> None:
        if self._hooks is not None and (hooks := self._hooks()) is not None:
            hooks.wait(params)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Waiter, (None, [])


class _WaitingTable(dict[str, Any]):
    """A module's `_parameters`."""

    def __init__(self, params: dict[str, Any], waiter: _Waiter) -> None:
        super().__init__(params)
        self._waiter = waiter

    def __getitem__(self, name: str) -> Any:
        param = dict.__getitem__(self, name)
        # Compiled code has the blocks' hooks, and would break at each of these.
        if not torch.compiler.is_compiling():
            self._waiter.wait((param,))
        return param

    def items(self) -> Any:
        if not torch.compiler.is_compiling():
            self._waiter.wait(dict.values(self))
        return dict.items(self)

    def values(self) -> Any:
        self.items()
        return dict.values(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

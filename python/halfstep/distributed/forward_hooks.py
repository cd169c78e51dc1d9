"""Makes whatever reads a weight wait until it has arrived, from other ranks or from the host.

A block waits for its weights before its forward. For every other use (a parent that reads a
child's weight, `parameters()`, `state_dict()`, a copy) the modules' tables of parameters wait.
Compiled code reads past those tables, so there a layer waits for all that it holds, and a module
outside the layers for the whole model. Through a reference from before the step, the parameter
itself waits. One that cannot, such as one with a view, has arrived when the step returns. The
same goes for the state that the host is updating.
"""

import atexit
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import _native
from halfstep._torch import arriving, fsdp, hook_handles, local_tensors, module_tables, owners
from halfstep._torch.compiler import never_compiled
from halfstep.distributed.interrupts import Uninterrupted
from halfstep.errors import CommunicationError, Error

_LISTS = (nn.ModuleList, nn.ModuleDict)
_STACKS = (*_LISTS, nn.Sequential)


class ForwardHooks:
    def __init__(self, engine: _native.Engine, modules: Sequence[nn.Module], gathers: bool) -> None:
        """`gathers` says that weights come from other ranks, not only from the host to a GPU."""
        self._engine, self._gathers = engine, gathers
        self._has_graphs: bool | None = None
        self._params = engine.params()
        self._awaited: dict[int, int] = {}
        # Weights arrive in place, so their memory must last even if `p.data` is replaced.
        self._memory: list[Tensor] = []
        self._guarded: dict[int, list[Tensor]] = {}
        self._guarded_state: list[Tensor] = []
        self._exposed: list[Tensor] = []
        self._is_due = False
        self._fsdp_params = fsdp.params_by_id(modules)
        self._handles = []
        covered = set()
        for module, params, layer in (block for root in modules for block in _blocks(root, True)):
            covered |= set(map(id, params))
            if next(module.parameters(), None) is not None:
                hook = _Waiter(self, params, None if layer is None else list(layer.parameters()))
                self._handles.append(module.register_forward_pre_hook(hook, prepend=True))
        for module in (inner for root in modules for inner in root.modules()):
            if type(table := module_tables.parameters_of(module)) in (dict, OrderedDict) and table:
                module_tables.set_parameters(module, _WaitingTable(table))
            if isinstance(table := module_tables.parameters_of(module), _WaitingTable):
                table.hooks.add(self)
        self._uncovered = [p for p in self._params if id(p) not in covered]
        weakref.finalize(self, hook_handles.remove_all, self._handles).atexit = False
        _alive.add(self)

    def _aliases(self, param: Tensor) -> list[Tensor]:
        """The parameter, and the view of its memory from which FSDP2 gathers."""
        found = self._fsdp_params.get(id(param))
        return [param] if found is None else [param, fsdp.gathered_from(found)]

    def expect(self, weights: Iterable[Tensor]) -> None:
        """Notes that `weights` are about to be written. Call it before the step."""
        self.wait()
        on_gpu = self._engine.cuda_index() is not None
        if not (on_gpu or self._gathers):
            return
        if on_gpu and self._has_graphs is None:
            self._has_graphs = bool(owners.instances(torch.cuda.CUDAGraph))
        params = self._params
        self._exposed = [
            p for p in params if self._has_graphs or not arriving.can_guard(*self._aliases(p))
        ]
        self._memory = [local_tensors.weight_of(weight).detach() for weight in weights]
        self._awaited = {id(p): index for index, p in enumerate(params)}
        self._is_due = True

    def wait_for_uncovered(self, entries: Iterable[Mapping[str, Any]]) -> None:
        """After the step, waits for what no hook covers, and guards the rest.

        `entries` are the state that the step may still be writing.
        """
        state = [v for entry in entries for v in dict(entry).values() if isinstance(v, Tensor)]
        if not all(map(arriving.can_guard, state)):
            self.wait()
        self.wait([*self._uncovered, *self._exposed])
        if not self._is_due:
            return
        method = weakref.WeakMethod(self._wait_for_index)

        def wait(index: int | None) -> None:
            if (bound := method()) is not None:
                bound(index)

        self._guarded = {key: self._aliases(self._params[i]) for key, i in self._awaited.items()}
        for key, aliases in self._guarded.items():
            arriving.guard(aliases, partial(wait, self._awaited[key]))
        self._guarded_state = state
        arriving.guard(state, partial(wait, None))

    def _wait_for_index(self, index: int | None) -> None:
        self.wait(None if index is None else [self._params[index]])

    def wait(self, params: Iterable[object] | None = None) -> None:
        """Waits for these parameters, or else for all and for the state."""
        if not self._is_due:
            return
        if params is None:
            self._receive(None)
            self._awaited, self._is_due = {}, False
            while self._guarded:
                arriving.release(self._guarded.popitem()[1])
            arriving.release(self._guarded_state)
            self._guarded_state = []
        for param in params or ():
            if (index := self._awaited.pop(id(param), None)) is not None:
                self._receive(index)
                arriving.release(self._guarded.pop(id(param), ()))
        if not self._awaited:
            self._memory = []

    def note_capture(self) -> None:
        """Replays of a CUDA graph run no hook, so once there is one, steps wait for all weights."""
        if self._has_graphs is False and torch.cuda.is_current_stream_capturing():
            self._has_graphs = True

    def _receive(self, index: int | None) -> None:
        with Uninterrupted():
            self._engine.wait(index)

    def __del__(self) -> None:
        with suppress(Error):
            self.wait()


_alive: "weakref.WeakSet[ForwardHooks]" = weakref.WeakSet()


@atexit.register
def _wait_before_exit() -> None:
    """Finishes all gathers: other ranks may still need this rank's shards, say to save."""
    for hooks in list(_alive):
        with suppress(CommunicationError):
            hooks.wait()


def _blocks(
    module: nn.Module, splits: bool, layer: nn.Module | None = None
) -> Iterator[tuple[nn.Module, list[Tensor], nn.Module | None]]:
    """Yields each module that waits, the parameters that it waits for, and its outermost layer.

    The items of a list of layers wait as wholes.
    """
    is_list = isinstance(module, _LISTS)
    if not (splits or is_list):
        yield module, list(module.parameters()), layer
        return
    yield module, list(module.parameters(recurse=False)), layer
    for child in module.children():
        has_layers = any(isinstance(inner, _STACKS) for inner in child.modules())
        opens = layer is None and isinstance(module, _STACKS)
        yield from _blocks(child, has_layers and not is_list, child if opens else layer)


class _Waiter:
    """A forward pre-hook that waits for weights. It holds `hooks` weakly; a copy does nothing."""

    def __init__(
        self, hooks: ForwardHooks | None, own: list[Tensor], in_reach: list[Tensor] | None
    ) -> None:
        self._hooks = None if hooks is None else weakref.ref(hooks)
        self._own = own
        self._in_reach = in_reach

    def __call__(self, *_: object) -> None:
        self._wait(torch.compiler.is_compiling())

    @never_compiled
    def _wait(self, compiled: bool) -> None:
        if self._hooks is not None and (hooks := self._hooks()) is not None:
            hooks.note_capture()
            hooks.wait(self._in_reach if compiled else self._own)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Waiter, (None, [], [])


class _WaitingTable(dict[str, Any]):
    """A module's parameter dict, whose reads wait for the weights to arrive."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(params)
        # Several optimizers may share a model.
        self.hooks: weakref.WeakSet[ForwardHooks] = weakref.WeakSet()

    def _wait(self, params: Iterable[object]) -> None:
        for hooks in self.hooks:
            hooks.wait(params)

    def __getitem__(self, name: str) -> Any:
        param = dict.__getitem__(self, name)
        # Compiled code has the blocks' hooks, and would break at each of these.
        if not torch.compiler.is_compiling():
            self._wait((param,))
        return param

    def items(self) -> Any:
        # Trainers call the model's `zero_grad` right after the step, and it reads no weight.
        if not (torch.compiler.is_compiling() or module_tables.is_listing_for_zero_grad()):
            self._wait(dict.values(self))
        return dict.items(self)

    def values(self) -> Any:
        self.items()
        return dict.values(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

"""Which optimizers can be wrapped, and what keeps a wrapped one from being used on its own."""

import inspect
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from halfstep._torch import hook_handles
from halfstep.errors import ArgumentError, ArgumentTypeError, StepError
from halfstep.optim.groups import check_params
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.wrap import standins
from halfstep.optim.wrap.standins import Inner


def checked(given: Inner | Sequence[Inner]) -> list[Inner]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    optimizers = [inner for inner in items if isinstance(inner, Inner)]
    if not optimizers or len(optimizers) != len(items):
        kinds = [*map(torch.typename, items)]
        raise ArgumentTypeError(f"wrap needs a torch optimizer or a list of them, not {kinds}.")
    for inner in optimizers:
        _check(inner)
    groups = [group for inner in optimizers for group in inner.param_groups]
    check_params(
        (f"param_groups[{g}][{i}]", param)
        for g, group in enumerate(groups)
        for i, param in enumerate(group["params"])
    )
    return optimizers


def _check(inner: Inner) -> None:
    kind = type(inner).__name__
    if isinstance(inner, Optimizer):
        raise ArgumentError(
            f"halfstep's {kind} has all that wrap adds. To join it with others, wrap torch's "
            "optimizer of that rule."
        )
    closure = inspect.signature(type(inner).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ArgumentError(f"{kind} evaluates the model during its step, and cannot be wrapped.")
    for name, value in vars(inner).items():
        held = () if name in ("state", "param_groups") else list(_within(value))
        if any(isinstance(item, Inner) and item is not inner for item in held):
            raise ArgumentError(
                f"{kind} steps through another optimizer, its `{name}`, which would miss the "
                "float32 masters. Wrap that one."
            )


def _within(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, Mapping):
        yield from value.values()
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        yield from value


def guard(wrapper: object, optimizers: Sequence[Inner], under_zero: bool) -> None:
    """Refuses direct use of the wrapped `optimizers` for as long as `wrapper` lives."""
    handles: list[Any] = [inner.register_step_pre_hook(_refuse_own_step) for inner in optimizers]
    for inner in optimizers:
        if under_zero:
            handles.append(inner.register_state_dict_pre_hook(_refuse_own_state_dict))
        handles.append(_UnroundedLoad(inner))
    weakref.finalize(wrapper, hook_handles.remove_all, handles).atexit = False


def _refuse_own_step(inner: Inner, *_: object) -> None:
    if not standins.has_stand_ins(inner):
        raise StepError(
            f"This {type(inner).__name__} is wrapped, and alone it would step with no masters, "
            "unscaling or clipping. Step what halfstep.wrap returned."
        )


def _refuse_own_state_dict(inner: Inner) -> None:
    if not standins.has_stand_ins(inner):
        raise ArgumentError(
            f"Under ZeRO this {type(inner).__name__} has the state of only some parameters. Take "
            "the state dict of what halfstep.wrap returned."
        )


class _UnroundedLoad:
    """An inner optimizer's `load_state_dict`. torch's would round state to the weights' type."""

    def __init__(self, inner: Inner) -> None:
        self._inner = weakref.ref(inner)
        self._before = vars(inner).get("load_state_dict")
        vars(inner)["load_state_dict"] = self

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        inner: Any = self._inner()
        load = self._before or partial(type(inner).load_state_dict, inner)
        if standins.has_stand_ins(inner):
            return load(*args, **keywords)
        with standins.standing_in(inner, standins.placeholders(inner)):
            return load(*args, **keywords)

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickles as the plain method, for an optimizer that pickles all its attributes."""
        inner: Any = self._inner()
        return partial, (type(inner).load_state_dict, inner)

    def remove(self) -> None:
        if (inner := self._inner()) is None or vars(inner).get("load_state_dict") is not self:
            return
        del vars(inner)["load_state_dict"]
        if self._before is not None:
            vars(inner)["load_state_dict"] = self._before

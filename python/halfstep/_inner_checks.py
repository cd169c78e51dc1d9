"""Which optimizers can be wrapped, and what keeps a wrapped one from being used on its own."""

import inspect
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from halfstep import _groups, _hooks, _inner
from halfstep._inner import Inner
from halfstep.errors import ArgumentError, ArgumentTypeError, StepError
from halfstep.optimizer import Optimizer


def checked(given: Inner | Sequence[Inner]) -> list[Inner]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    optimizers = [inner for inner in items if isinstance(inner, Inner)]
    if not optimizers or len(optimizers) != len(items):
        kinds = [*map(torch.typename, items)]
        raise ArgumentTypeError(f"wrap needs a torch optimizer or a list of them, not {kinds}.")
    for inner in optimizers:
        _check(inner)
    groups = [group for inner in optimizers for group in inner.param_groups]
    _groups.check(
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
    params = set(map(id, _groups.listed(inner.param_groups)))
    for name, value in vars(inner).items():
        held = () if name in ("state", "param_groups") else list(_within(value))
        if any(isinstance(item, Inner) and item is not inner for item in held):
            raise ArgumentError(
                f"{kind} steps through another optimizer, its `{name}`, which would miss the "
                "float32 masters. Wrap that one."
            )
        if any(id(item) in params for item in held):
            warnings.warn(
                f"{kind} keeps parameters in `{name}`. Under wrap its groups hold float32 "
                "stand-ins during a step, so it must neither look those up there nor update these.",
                stacklevel=5,
            )


def _within(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, Mapping):
        yield from value.values()
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        yield from value


def guard(wrapper: object, optimizers: Sequence[Inner]) -> None:
    """For as long as `wrapper` lasts."""
    handles = [inner.register_step_pre_hook(_refuse_own_step) for inner in optimizers]
    handles += [inner.register_load_state_dict_post_hook(_widen_own_load) for inner in optimizers]
    weakref.finalize(wrapper, _hooks.remove_all, handles).atexit = False


def _refuse_own_step(inner: Inner, *_: object) -> None:
    if not _inner.has_stand_ins(inner):
        raise StepError(
            f"This {type(inner).__name__} is wrapped, and alone it would step with no masters, "
            "unscaling or clipping. Step what halfstep.wrap returned."
        )


def _widen_own_load(inner: Inner) -> None:
    if not _inner.has_stand_ins(inner):
        for param in _groups.listed(inner.param_groups):
            _inner.widen(inner.state.get(param), param)

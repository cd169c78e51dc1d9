"""Decorators for experimental functions and classes, and for renamed arguments."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from halfstep.errors import ArgumentError, ArgumentTypeError, UnavailableError
from halfstep.utils._versions import installed, parse

Marked = TypeVar("Marked", bound=Callable[..., Any])

_MINOR_VERSIONS = 3
_switch = SimpleNamespace(on=False)


def enable_experimental(on: bool = True) -> AbstractContextManager[object]:
    """Turns everything that is marked `experimental` on or off, for the whole process.

    In a `with` statement, the change lasts only for the block.
    """
    undo = ExitStack()
    undo.callback(setattr, _switch, "on", _switch.on)
    _switch.on = bool(on)
    return undo


def experimental(since: str, *, package: str | None = None) -> Callable[[Marked], Marked]:
    """Decorates a function or class, which raises `UnavailableError` until `enable_experimental`.

    Args:
        since: the version that introduced it. Three minor versions later, its first use gives a
            `FutureWarning`, as a reminder to make it stable or remove it.
        package: the package whose version counts, by default the one that defines it.
    """
    first = parse(since)

    def decorate(target: Marked) -> Marked:
        name, owner = target.__qualname__, package or target.__module__.partition(".")[0]

        @functools.cache
        def warn_if_old() -> None:
            now = installed(owner)
            if now and (now.major, now.minor) >= (first.major, first.minor + _MINOR_VERSIONS):
                text = f"{name} has been experimental since {owner} {first}, and this is {now}."
                warnings.warn(f"{text} It may be removed.", FutureWarning, stacklevel=3)

        def guard(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def guarded(*args: Any, **keywords: Any) -> Any:
                if not _switch.on:
                    raise UnavailableError(
                        f"{name} is experimental. Call halfstep.utils.enable_experimental() first."
                    )
                warn_if_old()
                return function(*args, **keywords)

            return guarded

        if not isinstance(target, type):
            return cast(Marked, guard(target))
        # The class stays itself, for isinstance, subclasses and pickle.
        for key, member in list(vars(target).items()):
            if isinstance(member, staticmethod | classmethod) and not key.startswith("_"):
                setattr(target, key, type(member)(guard(member.__func__)))
        return cast(Marked, _wrap_constructor(target, guard))

    return decorate


def renamed(**old_to_new: str) -> Callable[[Marked], Marked]:
    """Decorates a function or class, so that its old keywords work with a `FutureWarning`.

    With `@renamed(size="width")`, a call with `size=2` passes `width=2`.
    """

    def decorate(target: Marked) -> Marked:
        name, parameters = target.__qualname__, inspect.signature(target).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for old, new in old_to_new.items():
            if old in parameters or not (new in parameters or takes_any):
                raise ArgumentError(f"{name} must have an argument {new!r}, and none {old!r}.")

        def translate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def translated(*args: Any, **keywords: Any) -> Any:
                for old, new in old_to_new.items():
                    if old not in keywords:
                        continue
                    if new in keywords:
                        raise ArgumentTypeError(
                            f"{name} got both {new!r} and its old name {old!r}."
                        )
                    text = f"The argument {old!r} of {name} is now called {new!r}."
                    warnings.warn(text, FutureWarning, stacklevel=2)
                    keywords[new] = keywords.pop(old)
                return function(*args, **keywords)

            return translated

        is_class = isinstance(target, type)
        return cast(Marked, _wrap_constructor(target, translate) if is_class else translate(target))

    return decorate


def _wrap_constructor(target: Any, wrap: Callable[[Any], Any]) -> Any:
    if target.__init__ is object.__init__ and target.__new__ is not object.__new__:
        target.__new__ = staticmethod(wrap(target.__new__))  # As for a named tuple.
    else:
        target.__init__ = wrap(target.__init__)
    return target

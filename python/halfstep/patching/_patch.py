"""The base of all patches: the checks, and putting methods on an instance and taking them off.

A patch reads each gradient once for its norm, which also tells whether it is finite. The library's
own code then runs on those norms in place of the gradients, so its collectives stay as they are.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, ClassVar

import torch
from torch import Tensor

from halfstep import ops
from halfstep.errors import Error

_ATTRIBUTE = "_halfstep_patch"


class Unfit(Exception):
    """Why an optimizer is left as it is."""


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


class Patch:
    """Methods to put on one optimizer. The constructor changes nothing, and may raise `Unfit`."""

    # The patch's methods that shadow the optimizer's methods of the same names.
    HOOKS: ClassVar[tuple[str, ...]] = ("step",)

    def __init__(self, optimizer: Any) -> None:
        self.opt = optimizer
        self._kept: dict[object, Tensor] = {}
        need_originals(optimizer, self.HOOKS)

    @staticmethod
    def of(optimizer: object) -> "Patch | None":
        return getattr(optimizer, "__dict__", {}).get(_ATTRIBUTE)

    def install(self) -> None:
        vars(self.opt).update({name: getattr(self, name) for name in self.HOOKS})
        vars(self.opt)[_ATTRIBUTE] = self

    def remove(self) -> None:
        own = vars(self.opt)
        for name in self.HOOKS:
            if own.get(name) != getattr(self, name):
                raise Unfit(f"something else has since replaced its {name}. Undo that first")
        for name in (*self.HOOKS, _ATTRIBUTE):
            del own[name]

    @property
    def module(self) -> Any:
        """The module that defines the patched optimizer's class."""
        return sys.modules.get(type(self.opt).__module__)

    def memory_like(self, master: Tensor, key: object) -> Tensor:
        """Uninitialised memory for a master's gradient.

        Host memory is kept, since touching new pages costs more than all the arithmetic. A GPU's
        allocator has a cache of its own, which activations can use between steps.
        """
        if not master.is_cpu:
            return torch.empty_like(master)
        if key not in self._kept:
            self._kept[key] = torch.empty_like(master)
        return self._kept[key]


def need(owner: object, names: Iterable[str], called: str = "it") -> None:
    present = dir(owner)  # hasattr would run properties.
    if missing := [name for name in names if name not in present]:
        raise Unfit(f"{called} lacks {', '.join(missing)}")


def need_originals(optimizer: object, methods: Iterable[str]) -> None:
    """Refuses `methods` that something else has replaced, which the patch would bypass."""
    need(optimizer, methods)
    for name in methods:
        if name in vars(optimizer):
            raise Unfit(f"something else has replaced its {name}")


def need_kernels(tensors: Iterable[Tensor]) -> None:
    for kind, dtype, device in {(type(t), t.dtype, t.device) for t in tensors}:
        if kind not in (Tensor, torch.nn.Parameter):
            raise Unfit(f"it has parameters of the type {kind.__name__}")
        try:
            ops.total_norm(torch.zeros(1, dtype=dtype, device=device))
        except Error as error:
            cause = str(error).rstrip(".")
            raise Unfit(f"halfstep has no kernels for {dtype} on {device} ({cause})") from error


def names_in(optimizer: object, method: str) -> set[str]:
    """The attributes and globals that the optimizer's method mentions."""

    def walk(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)

    function = inspect.unwrap(getattr(type(optimizer), method, len))
    if not inspect.isfunction(function):
        raise Unfit(f"its {method} is not a Python function")
    return set(walk(function.__code__))


def need_nothing_new(
    optimizer: object, methods: Iterable[str], known: Iterable[str], settings: object = None
) -> None:
    """Refuses if the bypassed `methods` use an unknown member: a feature the patch would drop."""
    members = {*dir(optimizer), *dir(settings)}.difference(known)
    for method in methods:
        if new := sorted(names_in(optimizer, method) & members):
            raise Unfit(f"this version's {method} uses {', '.join(new)}, which is new to halfstep")

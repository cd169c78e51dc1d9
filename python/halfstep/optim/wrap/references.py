"""Replaces the parameters that a wrapped optimizer keeps outside its groups and its state."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._torch.module_tables import parameters_of


class Replacer:
    """Replaces tensors, and their ids, in containers, modules and plain objects.

    Containers are edited in place, since other code may hold them too.
    """

    def __init__(self, replacement: Callable[[int], Tensor | None], skip: Iterable[object]) -> None:
        """`replacement` takes an id, and gives None for what stays."""
        self._replacement = replacement
        self._seen = {id(item): item for item in skip}

    def replace_in(self, owner: object) -> None:
        attributes = vars(owner)
        for name, value in attributes.items():
            attributes[name] = self._replaced(value, objects=True)

    def _replaced(self, value: Any, objects: bool) -> Any:
        """`value` with replacements. `objects` looks one level into objects, sparing the rest."""
        if isinstance(value, Tensor):
            found = self._replacement(id(value))
            return value if found is None else found
        if type(value) is int:
            found = self._replacement(value)
            return value if found is None else id(found)
        if isinstance(value, tuple | frozenset):
            items = [self._replaced(item, objects) for item in value]
            if _same(items, value):
                return value
            return getattr(value, "_make", type(value))(items)
        if not isinstance(value, float | str | None) and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._edit(value, objects)
        return value

    def _edit(self, value: Any, objects: bool) -> None:
        if isinstance(value, dict):
            old = list(value.items())
            new = [(self._replaced(k, objects), self._replaced(v, objects)) for k, v in old]
            if not all(map(_same, new, old)):
                value.clear()
                for key, item in new:
                    value[key] = item
        elif isinstance(value, list | set):
            items = [self._replaced(item, objects) for item in value]
            if not _same(items, value):
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(items)
        elif isinstance(value, nn.Module):
            for module in value.modules():
                self._replaced(parameters_of(module), False)
        elif objects and not isinstance(value, type | ModuleType | torch.optim.Optimizer):
            self._replaced(getattr(value, "__dict__", None), False)


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))

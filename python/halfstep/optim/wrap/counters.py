"""Finds the numbers by which an optimizer counts its steps, and moves them ahead."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from halfstep.optim.wrap.standins import Inner


class Counters:
    """A twin optimizer's step counters. Build this before a step, and call `advance` after."""

    def __init__(self, twin: Inner) -> None:
        self._before = list(_numbers(twin))

    def advance(self, steps: int) -> bool:
        """Adds `steps` to each number that the step raised by 1. Returns whether there is any."""
        found = [(d, key) for d, key, old in self._before if _number(d.get(key)) == old + 1]
        for holder, key in found:
            holder[key] = holder[key] + steps
        return bool(found)


def _numbers(twin: Inner) -> Iterator[tuple[dict[Any, Any], Any, float]]:
    holders: list[Any] = [vars(twin), *twin.param_groups, twin.state, *twin.state.values()]
    for holder in holders:
        for key, value in holder.items() if isinstance(holder, dict) else ():
            if (number := _number(value)) is not None:
                yield holder, key, number


def _number(value: Any) -> float | None:
    if type(value) is Tensor and value.numel() == 1:
        value = value.item()
    return value if type(value) in (int, float) else None

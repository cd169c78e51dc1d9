"""Parameters of a tensor subclass that keeps its values in its own way, as quantised ones do."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from halfstep._params import Group
from halfstep._torch import local_tensors
from halfstep._torch.inner_tensors import is_opaque
from halfstep.errors import ArgumentError, StepError


def _cannot_train(name: str, param: Tensor) -> str:
    return (
        f"Parameter '{name}' is a {type(local_tensors.weight_of(param)).__name__}, a tensor "
        "subclass whose values halfstep cannot update. Freeze it, or give it to a torch optimizer."
    )


class _Removed(NamedTuple):
    name: str
    param: Tensor
    group: int
    position: int


class FrozenSubclasses:
    """Takes frozen opaque parameters out of an optimizer's groups, and checks that they stay so."""

    def __init__(self) -> None:
        self._removed: list[_Removed] = []

    def remove_from(
        self, groups: Sequence[Group], named: Sequence[Sequence[tuple[str, Tensor]]]
    ) -> bool:
        """`named` has each group's parameters with their names. Returns whether any was removed."""
        found = [
            _Removed(name, param, number, position)
            for number, pairs in enumerate(named)
            for position, (name, param) in enumerate(pairs)
            if is_opaque(param)
        ]
        for name, param, _, _ in found:
            if param.requires_grad:
                raise ArgumentError(_cannot_train(name, param))
        for _, _, number, position in reversed(found):
            group = groups[number]
            for key in ("param_names", "params"):
                if len(items := group.get(key, ())) == len(group["params"]):
                    group[key] = [*items[:position], *items[position + 1 :]]
        if found:
            again = {id(removed.param) for removed in found}
            self._removed = [old for old in self._removed if id(old.param) not in again] + found
        return bool(found)

    def positions_in(self, group: int) -> set[int]:
        """Where a torch optimizer's state dict lists the parameters that this group lost."""
        return {removed.position for removed in self._removed if removed.group == group}

    def check_no_gradients(self) -> None:
        for name, param, _, _ in self._removed:
            if param.grad is not None:
                raise StepError(_cannot_train(name, param))

"""Parameters of a tensor subclass that keeps its values in its own way, as quantised ones do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from halfstep import _local
from halfstep._groups import Group
from halfstep.errors import ArgumentError, StepError

_PLAIN = (Tensor, nn.Parameter)


def is_opaque(param: Any) -> bool:
    """Whether it is a subclass whose memory is no array of floating-point weights."""
    if type(param) in _PLAIN or not isinstance(param, Tensor):
        return False
    weight = _local.weight_of(param)
    if type(weight) in _PLAIN or weight.is_meta or weight.numel() == 0:
        return False
    if weight.dtype.to_real() not in _local.FLOATS:
        return True
    try:
        return weight.untyped_storage().data_ptr() == 0
    except RuntimeError:
        return True


def _cannot_train(name: str, param: Tensor) -> str:
    return (
        f"Parameter '{name}' is a {type(_local.weight_of(param)).__name__}, a tensor subclass "
        "whose values halfstep cannot update. Freeze it, or give it to a torch optimizer."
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

"""The parameter groups of several wrapped optimizers, as one list."""

from collections.abc import Sequence
from typing import Any

from halfstep import _params
from halfstep._params import Group
from halfstep.errors import ArgumentError
from halfstep.optim.wrap.standins import Inner


def assign_groups(optimizers: Sequence[Inner], groups: Sequence[Group]) -> None:
    """Gives each group to the optimizer that has its parameters, and a new one to the last."""
    owner_of: dict[int, int] = {}
    for number, inner in enumerate(optimizers):
        held = (*inner.param_groups, *_params.listed(inner.param_groups))
        owner_of.update(dict.fromkeys(map(id, held), number))
    before = [number for number, inner in enumerate(optimizers) for _ in inner.param_groups]
    if len(before) != len(groups):
        before = [len(optimizers) - 1] * len(groups)
    owners = []
    for group, otherwise in zip(groups, before, strict=True):
        known = (owner_of[id(x)] for x in (group, *_params.listed([group])) if id(x) in owner_of)
        owners.append(next(known, otherwise))
    if owners != sorted(owners):
        raise ArgumentError(
            "The groups of several wrapped optimizers must be in the optimizers' order, with new "
            "groups last. Or set the param_groups of one of `optimizers`."
        )
    for number, inner in enumerate(optimizers):
        inner.param_groups = [g for g, owner in zip(groups, owners, strict=True) if owner == number]


def _passed_on(edit: Any) -> Any:
    def method(self: "JointGroups", *args: Any, **keywords: Any) -> Any:
        result = edit(self, *args, **keywords)
        assign_groups(self.optimizers, self)
        return result

    return method


class JointGroups(list[Group]):
    """The groups of several optimizers, as a list whose edits reach those optimizers."""

    optimizers: Sequence[Inner] = ()

    @staticmethod
    def of(optimizers: Sequence[Inner]) -> "JointGroups":
        made = JointGroups(group for inner in optimizers for group in inner.param_groups)
        made.optimizers = optimizers
        return made

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (list(self),)

    append, extend, insert = map(_passed_on, (list.append, list.extend, list.insert))
    pop, remove, clear = map(_passed_on, (list.pop, list.remove, list.clear))
    sort, reverse, __iadd__ = map(_passed_on, (list.sort, list.reverse, list.__iadd__))
    __setitem__, __delitem__ = map(_passed_on, (list.__setitem__, list.__delitem__))

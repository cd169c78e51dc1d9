"""Lets many calls of `add_param_group` cost one regrouping of the engine, and not one each."""

from collections.abc import Sequence

from torch import Tensor, nn

from halfstep._params import Group
from halfstep.optim.gradients import deferred_work


class AddedGroups:
    """Tells which new groups the engine need not hear of before its next use.

    That holds for a group that cannot clash with the others, and needs no hook or other rank.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        """`params` are the parameters that the engine already has."""
        self._ids = set(map(id, params))
        self._device = params[0].device if params and all(map(_is_bare, params)) else None

    def admit(self, group: Group) -> bool:
        params = group["params"]
        if self._device is None or group.get("data_group") is not None:
            return False
        if not all(_is_bare(p) and p.device == self._device for p in params):
            return False
        if not self._ids.isdisjoint(map(id, params)):
            return False
        self._ids.update(map(id, params))
        return True


def _is_bare(param: object) -> bool:
    """Whether `param` is plain: no placement, hook or other library has set an attribute."""
    if not isinstance(param, Tensor) or type(param) not in (Tensor, nn.Parameter):
        return False
    return not vars(param) and deferred_work.dtype_of(param) is None

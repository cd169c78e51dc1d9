"""Shows a wrapped optimizer float32 stand-ins in place of the model's parameters."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep import _groups, _local
from halfstep._groups import Group

Inner = torch.optim.Optimizer

_STANDING_IN = "_halfstep_standing_in"
# These would lead from a stand-in back to its parameter's own memory.
_NOT_MARKS = ("main_grad", _local.SHARD, _local.SHARD_RANGE)


def has_stand_ins(inner: Inner) -> bool:
    return _STANDING_IN in vars(inner)


@contextmanager
def standing_in(inner: Inner, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """`stand_ins` go by their parameters' ids. The other parameters are out of sight meanwhile."""
    groups, state = list(inner.param_groups), inner.state
    lists = [_lists_of(group) for group in groups]
    params = {id(stand_ins[id(p)]): p for p in _groups.listed(groups) if id(p) in stand_ins}
    shown: defaultdict[Any, Any] = defaultdict(dict, shared_state(inner))
    shown.update((stand_ins[id(p)], state[p]) for p in params.values() if p in state)
    try:
        vars(inner)[_STANDING_IN] = True
        inner.state = shown
        for group, held in zip(groups, lists, strict=True):
            here = [i for i, param in enumerate(held["params"]) if id(param) in stand_ins]
            group.update({key: [items[i] for i in here] for key, items in held.items()})
            group["params"] = [stand_ins[id(param)] for param in group["params"]]
        yield
    finally:
        vars(inner).pop(_STANDING_IN, None)
        # A load replaces the groups.
        for present in (groups, inner.param_groups):
            for group, held in zip(present, lists, strict=False):
                group.update(held)
        shown, inner.state = inner.state, state
        for key in [key for key in state if not torch.is_tensor(key)] + [*params.values()]:
            state.pop(key, None)
        state.update((params.get(id(key), key), value) for key, value in shown.items())


def _lists_of(group: Group) -> dict[str, list[Any]]:
    """Those with an item for each parameter."""
    keys = ("params", "param_names")
    return {k: group[k] for k in keys if k in group and len(group[k]) == len(group["params"])}


def shared_state(inner: Inner) -> dict[Any, Any]:
    """What it keeps in `state` that is no parameter's, such as one step count for all."""
    return {key: value for key, value in inner.state.items() if not torch.is_tensor(key)}


def stand_in(param: Tensor, master: Tensor, earlier: Tensor | None = None) -> Tensor:
    """The `earlier` one while it still shows `master`, since optimizers keep tables by tensor."""
    made = earlier
    if made is None or not _local.weight_of(made).is_set_to(master):
        made = _local.like(param, master).detach().requires_grad_()
    # Some optimizers read marks on the parameter.
    vars(made).update((k, v) for k, v in vars(param).items() if k[0] != "_" and k not in _NOT_MARKS)
    return made


def placeholders(inner: Inner) -> dict[int, Tensor]:
    """Stand-ins with no memory, for calls that only look at shapes and types."""
    made = {}
    for param in _groups.listed(inner.param_groups):
        weight = _local.weight_of(param)
        one = weight.new_zeros((), dtype=torch.promote_types(weight.dtype, torch.float32))
        made[id(param)] = stand_in(param, one.expand(weight.shape))
    return made


def copy_kept_gradient(entry: Any, gradient: Tensor) -> None:
    """State may hold on to a gradient, since autograd makes new ones. This one is used again."""
    if not isinstance(entry, dict) or gradient.numel() == 0:
        return
    span = range(gradient.data_ptr(), gradient.data_ptr() + gradient.nbytes)
    for key, value in entry.items():
        local = _local.weight_of(value) if torch.is_tensor(value) else None
        if type(local) is Tensor and local.layout == torch.strided and local.data_ptr() in span:
            entry[key] = value.clone()


def widen(entry: Any, param: Tensor) -> None:
    """State that an optimizer made or loaded with no stand-ins has the weight's type."""
    for key, value in entry.items() if isinstance(entry, dict) else ():
        if torch.is_tensor(value) and value.dtype == param.dtype and param.itemsize == 2:
            entry[key] = value.float()


class JointState(MutableMapping[Tensor, Any]):
    """The `state` of several optimizers as one."""

    def __init__(self, optimizers: Sequence[Inner]) -> None:
        self._optimizers = optimizers

    def owner(self, param: Tensor) -> Inner:
        for inner in self._optimizers:
            if param in inner.state:
                return inner
        for inner in self._optimizers:
            if any(param is own for own in _groups.listed(inner.param_groups)):
                return inner
        return self._optimizers[0]

    def __getitem__(self, param: Tensor) -> Any:
        return self.owner(param).state[param]

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        self.owner(param).state[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        del self.owner(param).state[param]

    def __contains__(self, param: object) -> bool:
        return any(param in inner.state for inner in self._optimizers)

    def get(self, param: Tensor, default: Any = None) -> Any:
        held = (inner.state[param] for inner in self._optimizers if param in inner.state)
        return next(held, default)

    def __iter__(self) -> Iterator[Tensor]:
        return (param for inner in self._optimizers for param in inner.state)

    def __len__(self) -> int:
        return sum(len(inner.state) for inner in self._optimizers)

    def __repr__(self) -> str:
        return repr(dict(self))

"""Shows a wrapped optimizer float32 stand-ins in place of the model's parameters."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep import _params
from halfstep._params import Group
from halfstep._torch import local_tensors
from halfstep._torch.optimizer_internals import PRIVATE_PREFIX
from halfstep.optim.wrap.references import Replacer

Inner = torch.optim.Optimizer

_STANDING_IN = "_halfstep_standing_in"
# Attributes that would lead from a stand-in back to its parameter's own memory.
_SKIPPED = ("main_grad", local_tensors.SHARD, local_tensors.SHARD_RANGE)


def has_stand_ins(inner: Inner) -> bool:
    return _STANDING_IN in vars(inner)


@contextmanager
def standing_in(inner: Inner, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """Swaps in `stand_ins`, keyed by parameter id, and hides the other parameters meanwhile."""
    groups, state = list(inner.param_groups), inner.state
    lists = [_lists_of(group) for group in groups]
    everyone = {id(param): param for param in _params.listed(groups)}
    params = {id(stand_ins[key]): p for key, p in everyone.items() if key in stand_ins}
    shown: defaultdict[Any, Any] = defaultdict(dict, shared_state(inner))
    shown.update((stand_ins[id(p)], state[p]) for p in params.values() if p in state)
    try:
        vars(inner)[_STANDING_IN] = True
        inner.state = shown
        for group, held in zip(groups, lists, strict=True):
            here = [i for i, param in enumerate(held["params"]) if id(param) in stand_ins]
            group.update({key: [items[i] for i in here] for key, items in held.items()})
            group["params"] = [stand_ins[id(param)] for param in group["params"]]
        with _references_replaced(inner, everyone, stand_ins):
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


@contextmanager
def _references_replaced(
    inner: Inner, params: Mapping[int, Tensor], stand_ins: Mapping[int, Tensor]
) -> Iterator[None]:
    """Replaces the parameters that `inner` keeps in attributes. Both mappings are keyed by id."""
    shown: dict[int, Tensor] = {}

    def stand_in_for(key: int) -> Tensor | None:
        if key in params and key not in shown:
            shown[key] = stand_ins[key] if key in stand_ins else _placeholder(params[key])
        return shown.get(key)

    def replace(replacement: Callable[[int], Tensor | None]) -> None:
        groups = inner.param_groups
        skip = (inner.state, groups, *groups, *(group["params"] for group in groups))
        hooks = (value for name, value in vars(inner).items() if name.startswith(PRIVATE_PREFIX))
        Replacer(replacement, (*skip, *hooks)).replace_in(inner)

    try:
        replace(stand_in_for)
        yield
    finally:
        # Puts the parameters back, also in tables that the optimizer has made meanwhile.
        shown.update((key, stand_ins[key]) for key in params if key in stand_ins)
        replace({id(made): params[key] for key, made in shown.items()}.get)


def _lists_of(group: Group) -> dict[str, list[Any]]:
    """The group's lists that have an item for each parameter."""
    keys = ("params", "param_names")
    return {k: group[k] for k in keys if k in group and len(group[k]) == len(group["params"])}


def shared_state(inner: Inner) -> dict[Any, Any]:
    """The entries of `inner.state` that belong to no parameter, such as a shared step count."""
    return {key: value for key, value in inner.state.items() if not torch.is_tensor(key)}


def stand_in(param: Tensor, master: Tensor, earlier: Tensor | None = None) -> Tensor:
    """A leaf on `master`: `earlier` if it still views that, as optimizers key tables by tensor."""
    made = earlier
    if made is None or not local_tensors.weight_of(made).is_set_to(master):
        made = local_tensors.like(param, master).detach().requires_grad_()
    copy_attributes(param, made)
    return made


def copy_attributes(param: Tensor, made: Tensor) -> None:
    """Copies the public attributes of `param`, which some optimizers read, to `made`."""
    vars(made).update({k: v for k, v in vars(param).items() if k[0] != "_" and k not in _SKIPPED})


def placeholders(inner: Inner) -> dict[int, Tensor]:
    """Stand-ins with no memory, for calls that only look at shapes and types."""
    return {id(param): _placeholder(param) for param in _params.listed(inner.param_groups)}


def _placeholder(param: Tensor) -> Tensor:
    weight = local_tensors.weight_of(param)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return stand_in(param, torch.zeros((), dtype=dtype, device=weight.device).expand(weight.shape))


def copy_kept_gradient(entry: Any, gradient: Tensor) -> None:
    """Clones state that aliases `gradient`, which would keep all gradients' memory alive."""
    if not isinstance(entry, dict) or gradient.numel() == 0:
        return
    span = range(gradient.data_ptr(), gradient.data_ptr() + gradient.nbytes)
    for key, value in entry.items():
        local = local_tensors.weight_of(value) if torch.is_tensor(value) else None
        if type(local) is Tensor and local.layout == torch.strided and local.data_ptr() in span:
            entry[key] = value.clone()


def narrow_keys(entry: Any, param: Tensor) -> list[Any]:
    """The keys of the tensors in a parameter's state that have its 16-bit type."""
    if param.itemsize != 2 or not isinstance(entry, dict):
        return []
    return [
        k for k, value in entry.items() if torch.is_tensor(value) and value.dtype == param.dtype
    ]


def widen(entry: Any, param: Tensor, but: Container[Any] = ()) -> None:
    """Casts to float32 the state that has the weight's 16-bit dtype, as from `zeros_like`."""
    for key in narrow_keys(entry, param):
        if key not in but:
            entry[key] = entry[key].float()


class JointState(MutableMapping[Tensor, Any]):
    """The `state` of several optimizers as one."""

    def __init__(self, optimizers: Sequence[Inner]) -> None:
        self._optimizers = optimizers
        # As with one dict, an assignment to the wrapper's `state` leaves this one as it is.
        self._states = [inner.state for inner in optimizers]

    @staticmethod
    def assign(optimizers: Sequence[Inner], state: Mapping[Tensor, Any]) -> None:
        """Gives each optimizer a new dict with its own part of `state`."""
        parts: list[Any] = [defaultdict(dict) for _ in optimizers]
        if isinstance(state, JointState) and state._optimizers is optimizers:
            parts = state._states
        else:
            owners = {
                id(key): number
                for number, inner in enumerate(optimizers)
                for key in (*inner.state, *_params.listed(inner.param_groups))
            }
            for key, entry in state.items():
                parts[owners.get(id(key), 0)][key] = entry
        for inner, part in zip(optimizers, parts, strict=True):
            inner.state = part

    def _holder(self, param: Tensor) -> MutableMapping[Tensor, Any]:
        for state in self._states:
            if param in state:
                return state
        for inner, state in zip(self._optimizers, self._states, strict=True):
            if any(param is own for own in _params.listed(inner.param_groups)):
                return state
        return self._states[0]

    def __getitem__(self, param: Tensor) -> Any:
        return self._holder(param)[param]

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        self._holder(param)[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        del self._holder(param)[param]

    def __contains__(self, param: object) -> bool:
        return any(param in state for state in self._states)

    def get(self, param: Tensor, default: Any = None) -> Any:
        return next((state[param] for state in self._states if param in state), default)

    def copy(self) -> dict[Tensor, Any]:
        return dict(self)

    def __iter__(self) -> Iterator[Tensor]:
        return (param for state in self._states for param in state)

    def __len__(self) -> int:
        return sum(map(len, self._states))

    def __repr__(self) -> str:
        return repr(dict(self))

"""Shows a wrapped optimizer float32 stand-ins in place of the model's parameters."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep import _groups, _local

Inner = torch.optim.Optimizer


@contextmanager
def standing_in(inner: Inner, stand_ins: dict[int, Tensor]) -> Iterator[None]:
    """`stand_ins` go by their parameters' ids. The other parameters are out of sight meanwhile."""
    lists = [group["params"] for group in inner.param_groups]
    params = {id(stand_ins[id(p)]): p for held in lists for p in held if id(p) in stand_ins}
    state = inner.state
    inner.state = defaultdict(dict)
    for param in params.values():
        if param in state:
            inner.state[stand_ins[id(param)]] = state[param]
    # Some optimizers keep values of their own there.
    inner.state.update((key, value) for key, value in state.items() if not torch.is_tensor(key))
    for group in inner.param_groups:
        group["params"] = [stand_ins[id(p)] for p in group["params"] if id(p) in stand_ins]
    try:
        yield
    finally:
        for group, held in zip(inner.param_groups, lists, strict=True):
            group["params"] = held
        for param in params.values():
            state.pop(param, None)
        state.update((params.get(id(key), key), value) for key, value in inner.state.items())
        inner.state = state


def stand_in(param: Tensor, master: Tensor, gradient: Tensor | None = None) -> Tensor:
    made = _local.like(param, master).detach().requires_grad_()
    made.grad = None if gradient is None else _local.like(param, gradient)
    # Some optimizers read marks on the parameter.
    vars(made).update((k, v) for k, v in vars(param).items() if k != "main_grad" and k[0] != "_")
    return made


def placeholders(inner: Inner) -> dict[int, Tensor]:
    """Stand-ins with no memory, for calls that only look at shapes and types."""
    made = {}
    for param in _groups.listed(inner.param_groups):
        weight = _local.weight_of(param)
        one = weight.new_zeros((), dtype=torch.promote_types(weight.dtype, torch.float32))
        made[id(param)] = stand_in(param, one.expand(weight.shape))
    return made


def widen_state(inner: Inner) -> None:
    """State from before the wrapping has the weights' type."""
    for param in _groups.listed(inner.param_groups):
        entry = inner.state.get(param)
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if torch.is_tensor(value) and value.dtype == param.dtype and param.itemsize == 2:
                inner.state[param][key] = value.float()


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
        return self[param] if param in self else default

    def __iter__(self) -> Iterator[Tensor]:
        return (param for inner in self._optimizers for param in inner.state)

    def __len__(self) -> int:
        return sum(len(inner.state) for inner in self._optimizers)

    def __repr__(self) -> str:
        return repr(dict(self))

"""State that a wrapped optimizer has only so that torch.distributed.checkpoint can load into it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import _params
from halfstep._torch import local_tensors, tensor_internals
from halfstep.optim.wrap import standins
from halfstep.optim.wrap.standins import Inner
from halfstep.optim.wrap.twin import make_twin, step_twin


class PretendedState:
    """State made by a step of a twin, since only a step makes any. `drop` removes it."""

    def __init__(self, inner: Inner, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a parameter and a copy of its master, with a gradient."""
        twin = make_twin(inner, pairs)
        step_twin(twin)
        self.inner = inner
        self._shared = standins.shared_state(inner)
        inner.state.update(standins.shared_state(twin))
        inner.state.update((p, twin.state[copy]) for p, copy in pairs if twin.state.get(copy))
        self._new_settings = []
        for group, stepped in zip(inner.param_groups, twin.param_groups, strict=True):
            for key in stepped.keys() - group.keys():
                group[key] = stepped[key]
                self._new_settings.append((group, key))
        self._values = self._present_values()

    def is_untouched(self) -> bool:
        """False once a load or the user has replaced a value, or written into one."""
        now = self._present_values()
        return len(now) == len(self._values) and all(
            a is b and version == earlier
            for (a, version), (b, earlier) in zip(now, self._values, strict=True)
        )

    def drop(self) -> None:
        if self.is_untouched():
            self.inner.state.clear()
            self.inner.state.update(self._shared)
            for group, key in self._new_settings:
                group.pop(key, None)

    def _present_values(self) -> list[tuple[Any, tuple[int, ...]]]:
        entries = (e.values() if isinstance(e, dict) else [e] for e in self.inner.state.values())
        return [(value, _versions(value)) for values in entries for value in values]


def would_get_state(inner: Inner) -> list[Tensor]:
    """The trainable parameters of `inner` that have no state, and would after a step."""
    pairs = []
    for param in _params.listed(inner.param_groups):
        if param.requires_grad and param.numel() and not inner.state.get(param):
            weight = local_tensors.weight_of(param).detach()
            master = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            made = standins.stand_in(param, master)
            made.grad = local_tensors.like(param, torch.zeros_like(master))
            pairs.append((param, made))
    if not pairs:
        return []
    twin = make_twin(inner, pairs)
    step_twin(twin)
    return [param for param, made in pairs if twin.state.get(made)]


def _versions(value: Any) -> tuple[int, ...]:
    tensors = (value, local_tensors.weight_of(value)) if isinstance(value, Tensor) else ()
    return tuple(map(tensor_internals.version_of, tensors))

"""A copy of a wrapped optimizer, which steps other tensors and leaves no trace in the original.

Its step also makes the state that torch.distributed.checkpoint needs to load into.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import _params
from halfstep._torch import local_tensors, tensor_internals
from halfstep._torch.optimizer_internals import PRIVATE_PREFIX
from halfstep.optim.groups import OWN_KEYS
from halfstep.optim.wrap import standins
from halfstep.optim.wrap.references import Replacer
from halfstep.optim.wrap.standins import Inner


def make_twin(inner: Inner, pairs: Sequence[tuple[Tensor, Tensor]]) -> Inner:
    """A stateless copy of `inner`. Each pair is a parameter and a tensor to step in its place."""
    twin = object.__new__(type(inner))
    shown: dict[int, list[Tensor]] = defaultdict(list)
    for param, tensor in pairs:
        shown[id(param)].append(tensor)
    # A parameter that an attribute holds becomes its first tensor, or one with no memory.
    memo: dict[int, Any] = standins.placeholders(inner) | {k: v[0] for k, v in shown.items()}
    tensors_by_id = dict(memo)
    twin.state = defaultdict(dict, _copied(standins.shared_state(inner), memo))
    twin.param_groups = []
    memo |= {
        id(inner): twin,
        id(inner.state): twin.state,
        id(inner.param_groups): twin.param_groups,
    }
    for group in inner.param_groups:
        made = {k: _copied(v, memo) for k, v in group.items() if k not in OWN_KEYS}
        held = [shown.get(id(param), []) for param in group["params"]]
        made["params"] = [tensor for tensors in held for tensor in tensors]
        if len(names := group.get("param_names", ())) == len(held):
            made["param_names"] = [
                n for n, tensors in zip(names, held, strict=True) for _ in tensors
            ]
        twin.param_groups.append(made)
        memo[id(group)] = made
    for name, value in vars(inner).items():
        if name.startswith(PRIVATE_PREFIX) and name.endswith("_hooks"):
            vars(twin)[name] = OrderedDict()
        # A scheduler's `step` and halfstep's `load_state_dict` are bound to the original.
        elif name not in ("state", "param_groups", "step", "load_state_dict"):
            vars(twin)[name] = _copied(value, memo)
    # Tables by id. What could not be copied is still the original's, and must not be edited.
    Replacer(tensors_by_id.get, skip=vars(inner).values()).replace_in(twin)
    return twin


def step_twin(twin: Inner, seed: int = 0) -> None:
    """Steps the twin without drawing the run's random numbers or compiling anything."""
    gpus = sorted({p.device.index for p in _params.listed(twin.param_groups) if p.is_cuda})
    with torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        twin.step()


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        return value  # Such as a process group, a lock or a sharded module.


class PretendedState:
    """State made by a step of a twin, since only a step makes any. `drop` removes it."""

    def __init__(self, inner: Inner, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a parameter and a copy of its master, with a gradient."""
        twin = make_twin(inner, pairs)
        step_twin(twin)
        self.inner = inner
        self.shared = standins.shared_state(inner)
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
            self.inner.state.update(self.shared)
            for group, key in self._new_settings:
                group.pop(key, None)

    def _present_values(self) -> list[tuple[Any, tuple[int, ...]]]:
        entries = (e.values() if isinstance(e, dict) else [e] for e in self.inner.state.values())
        return [(value, _versions(value)) for values in entries for value in values]


def would_get_state(inner: Inner, but: Container[int] = ()) -> list[Tensor]:
    """The trainable parameters of `inner` that have no state, and would after a step.

    `but` has the ids of parameters to leave out.
    """
    pairs = []
    for param in (p for p in _params.listed(inner.param_groups) if id(p) not in but):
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

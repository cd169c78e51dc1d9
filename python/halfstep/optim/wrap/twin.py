"""A copy of a wrapped optimizer, which steps other tensors and leaves no trace in the original."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import _params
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

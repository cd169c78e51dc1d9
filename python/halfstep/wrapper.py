"""halfstep's step around any torch optimizer."""

import inspect
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from halfstep import _dcp, _groups, _inner, _local, _native, _state, _state_dict
from halfstep._groups import Group
from halfstep._inner import Inner
from halfstep._link import State
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optimizer import Keywords, Optimizer
from halfstep.parallel import together

# In a state dict, for what the inner optimizers' own have beside state and groups.
_OTHERS = "wrapped"


def wrap(optimizer: Inner | Sequence[Inner], **keywords: Unpack[Keywords]) -> "Wrapped":
    """Gives a torch optimizer float32 masters, the loss scale, the overflow check and clipping.

    Build it as usual, on the model's own parameters, and from then on step only the result.
    Several optimizers share one norm and one decision. The keywords are `halfstep.Optimizer`'s.
    """
    return Wrapped(optimizer, **keywords)


class Wrapped(Optimizer):
    """What `wrap` returns. Its `param_groups` and `state` are those of its `optimizers`."""

    _RULE = "external"
    _SETTINGS = ()

    def __init__(self, optimizer: Inner | Sequence[Inner], **keywords: Unpack[Keywords]) -> None:
        self.optimizers = _checked(optimizer)
        self._masters: State = defaultdict(dict)
        super().__init__(self._inner_groups(), {}, **keywords)
        self.defaults = self.optimizers[0].defaults
        self.state = _inner.JointState(self.optimizers)  # type: ignore[assignment]
        self._adopt_state()

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        return _native.Hyperparameters()

    @property
    def _held(self) -> State:
        return self._masters

    def _inner_groups(self) -> list[Group]:
        return [group for inner in self.optimizers for group in inner.param_groups]

    def _follow(self) -> None:
        """The inner optimizers' own calls may have added or replaced groups."""
        if isinstance(self.state, _inner.JointState):
            self.param_groups = self._inner_groups()

    def _sync(self) -> _native.Engine:
        self._follow()
        return super()._sync()

    def _settle(self) -> None:
        self._follow()
        super()._settle()

    def _is_here(self, index: int) -> bool:
        """Under ZeRO, one rank of each set has a parameter's state."""
        shard = self._link.engine.shard(index)
        return shard is None or shard[1] > shard[0]

    def _adopt_state(self) -> None:
        for inner in self.optimizers:
            _inner.widen_state(inner)
        for index, param in enumerate(self._link.engine.params()):
            if not self._is_here(index) and param in self.state:
                del self.state[param]

    # The step.

    def _finish_step(self, refused: bool) -> None:
        engine = self._link.engine
        try:
            if not refused:
                with together(self._world()):
                    self._update(engine.pending())
        finally:
            # Also after an error, so that no rank's weights fall behind its masters.
            engine.finish_step(torch.get_num_threads())
            super()._finish_step(refused)

    def _update(self, pending: list[int]) -> None:
        params = self._link.engine.params()
        arrays = {id(params[i]): self._arrays(i, params[i]) for i in pending if self._is_here(i)}
        stand_ins = {id(p): _inner.stand_in(p, *arrays[id(p)]) for p in params if id(p) in arrays}
        stepped = {id(params[index]) for index in pending}
        for inner in self.optimizers:
            # On every rank, so that what an optimizer counts in its groups stays the same.
            if any(id(param) in stepped for param in _groups.listed(inner.param_groups)):
                with _inner.standing_in(inner, stand_ins):
                    inner.step()
        for key, (master, _) in arrays.items():
            updated = _local.weight_of(stand_ins[key]).detach()
            if updated.data_ptr() != master.data_ptr():  # It assigned to `data`.
                master.copy_(updated)

    def _arrays(self, index: int, param: Tensor) -> tuple[Tensor, Tensor]:
        """Its master and its gradient, shaped like the weight."""
        held, weight = self._masters[param], _local.weight_of(param).detach()
        master = self._shaped(index, weight, held["master"]) if "master" in held else weight
        return master, self._shaped(index, weight, held["gradient"])

    def _shaped(self, index: int, weight: Tensor, array: Tensor) -> Tensor:
        if (shard := self._link.engine.shard(index)) is None:
            return array
        if weight.is_complex():
            return torch.view_as_complex(array.as_strided((*weight.shape, 2), shard[2]))
        return array.as_strided(weight.shape, shard[2])

    def _prime(self) -> None:
        """Only a step makes another optimizer's state. This one has a rate of 0."""
        self._link.on_stream().begin_backward()
        self._step(1.0)
        _dcp.reserve_run_key(self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        """Adds it to the last of the optimizers."""
        if not hasattr(self, "_link"):
            return
        inner = self.optimizers[-1]
        with together(self._world()):
            inner.add_param_group(param_group)
        try:
            self._settle()
        except Exception:
            inner.param_groups.pop()
            self._settle()
            raise
        self._adopt_state()

    def memory(self) -> dict[str, int]:
        """`moments` are the inner optimizers' tensors. `buffers` has the float32 gradients."""
        entries = (entry for entry in self.state.values() if isinstance(entry, dict))
        tensors = (value for entry in entries for value in entry.values() if torch.is_tensor(value))
        return super().memory() | {"moments": sum(_local.weight_of(t).nbytes for t in tensors)}

    # Saving and loading.

    def _inner_dicts(self) -> list[dict[str, Any]]:
        saved = []
        for inner in self.optimizers:
            with _inner.standing_in(inner, _inner.placeholders(inner)):
                saved.append(inner.state_dict())
        return saved

    def _entries(self) -> Iterator[dict[str, Any]]:
        own = self._inner_dicts()
        self._others = [
            {key: saved[key] for key in saved.keys() - {"state", "param_groups"}} for saved in own
        ]
        entries = (
            dict(saved["state"].get(key, {}))
            for saved in own
            for key in _groups.listed(saved["param_groups"])
        )
        params = self._link.engine.params()
        for index, (param, entry) in enumerate(zip(params, entries, strict=True)):
            if "master" in entry:
                raise ArgumentError("The wrapped optimizer has masters of its own. Turn them off.")
            if "master" in self._masters.get(param, ()) and self._is_here(index):
                entry["master"] = self._arrays(index, param)[0]
            yield entry

    def _whole_entries(self) -> Iterator[dict[str, Any]]:
        engine, entries = self._link.engine, list(self._entries())
        if self._zero is None:
            return iter(entries)
        file = io.BytesIO()
        # A view would take the storage of all masters along.
        torch.save({engine.name(i): _on_host(entry) for i, entry in enumerate(entries)}, file)
        sent = _native.gather(self._world(), file.getvalue())
        heard: dict[int, dict[str, Any]] = {}
        for index in range(len(entries)):
            for owner, _, _ in engine.owners(index)[:1]:
                if owner not in heard:
                    heard[owner] = torch.load(io.BytesIO(sent[owner]), weights_only=True)
                entries[index] = heard[owner][engine.name(index)]
        return iter(entries)

    def _packed(self, entries: Any, mark: _state_dict.Mark) -> dict[str, Any]:
        saved = super()._packed(entries, mark)
        if any(others := vars(self).pop("_others", ())):
            saved[_OTHERS] = others
        return saved

    def _take(self, saved: dict[str, Any]) -> _native.RunState | None:
        engine = self._sync()
        groups, state, run = _state_dict.unpack(saved, self.param_groups, {}, self._mark())
        masters: State = defaultdict(dict)
        for index, param in enumerate(engine.params()):
            if not isinstance(entry := state.get(param), dict) or not self._is_here(index):
                state.pop(param, None)
            elif kept := {key: entry.pop(key) for key in _state.MASTERS if key in entry}:
                masters[param] = _dcp.as_local(param, kept)
        before = [(inner.param_groups, dict(inner.state)) for inner in self.optimizers]
        others = saved.get(_OTHERS) or [{}] * len(self.optimizers)
        try:
            rest = iter(groups)
            for inner, extra in zip(self.optimizers, others, strict=True):
                _load_into(inner, [next(rest) for _ in inner.param_groups], state, extra)
            self._link.regroup(self._inner_groups(), masters)
        except BaseException:
            for inner, (old_groups, old_state) in zip(self.optimizers, before, strict=True):
                inner.param_groups, inner.state = old_groups, defaultdict(dict, old_state)
            raise
        self._masters = masters
        return run

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizers": self.optimizers, "_masters": self._masters}


def _checked(given: Inner | Sequence[Inner]) -> list[Inner]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    checked = [inner for inner in optimizers if isinstance(inner, Inner)]
    if not checked or len(checked) != len(optimizers):
        raise ArgumentTypeError(
            f"wrap needs a torch optimizer or a list of them, not {[*map(torch.typename, optimizers)]}."
        )
    for inner in checked:
        if isinstance(inner, Optimizer):
            raise ArgumentError(
                f"halfstep.{type(inner).__name__} has all that wrap adds. To join it with others, "
                "wrap torch's optimizer of that rule."
            )
        closure = inspect.signature(type(inner).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ArgumentError(
                f"{type(inner).__name__} evaluates the model during its step, and cannot be wrapped."
            )
    groups = [group for inner in checked for group in inner.param_groups]
    _groups.check(
        (f"param_groups[{g}][{i}]", param)
        for g, group in enumerate(groups)
        for i, param in enumerate(group["params"])
    )
    return checked


def _on_host(entry: dict[str, Any]) -> dict[str, Any]:
    return {k: v.to("cpu", copy=True) if torch.is_tensor(v) else v for k, v in entry.items()}


def _load_into(
    inner: Inner, groups: list[Group], state: Mapping[Tensor, Any], extra: Group
) -> None:
    """Through its own method, which casts to the stand-ins' float32 and not to the weights' type."""
    params = list(_groups.listed(groups))
    numbers = iter(range(len(params)))
    saved = {
        "state": {i: state[param] for i, param in enumerate(params) if param in state},
        "param_groups": [
            {key: value for key, value in group.items() if key != "data_group"}
            | {"params": [next(numbers) for _ in group["params"]]}
            for group in groups
        ],
    }
    old = [(group, group["params"]) for group in inner.param_groups]
    try:
        with _inner.standing_in(inner, _inner.placeholders(inner)):
            inner.load_state_dict(extra | saved)
    finally:
        for group, held in old:
            group["params"] = held
    for group, given in zip(inner.param_groups, groups, strict=True):
        group.update({key: given[key] for key in _groups.OWN_KEYS if key in given})

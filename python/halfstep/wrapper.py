"""halfstep's step around any torch optimizer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from halfstep import _dcp, _groups, _inner, _inner_checks, _inner_dicts, _local, _native, _state
from halfstep._groups import Group
from halfstep._inner import Inner
from halfstep._inner_dicts import Entry
from halfstep._link import State
from halfstep._run_state import RUN_KEY
from halfstep._state_dict import Mark, pack, unpack
from halfstep._values import fields
from halfstep.errors import ArgumentError, CommunicationError
from halfstep.optim.wrap import probe
from halfstep.optim.wrap.joint_groups import JointGroups, assign_groups
from halfstep.optim.wrap.pretended import PretendedState, would_get_state
from halfstep.optimizer import Keywords, Optimizer
from halfstep.parallel import together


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
        self.optimizers = _inner_checks.checked(optimizer)
        self._masters: State = defaultdict(dict)
        self._stand_ins: dict[int, Tensor] = {}
        # The keys of the state that the optimizers themselves keep in 16 bits.
        self._narrow: set[Any] = set()
        self._pretended: list[PretendedState] = []
        super().__init__(list(self.param_groups), {}, **keywords)
        self.defaults = self.optimizers[0].defaults
        _inner_checks.guard(self, self.optimizers, self._is_sharded())

    # The inner optimizers' own calls replace their groups and state, so no copy is kept. Neither
    # takes the empty values that torch's constructor assigns.

    @property
    def param_groups(self) -> list[Group]:
        if len(self.optimizers) == 1:
            return self.optimizers[0].param_groups
        return JointGroups.of(self.optimizers)

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if hasattr(self, "_link"):
            assign_groups(self.optimizers, groups)

    @property  # type: ignore[override]
    def state(self) -> State:
        if len(self.optimizers) == 1:
            return self.optimizers[0].state
        return _inner.JointState(self.optimizers)

    @state.setter
    def state(self, state: State) -> None:
        if not hasattr(self, "_link"):
            return
        if len(self.optimizers) == 1:
            self.optimizers[0].state = state  # type: ignore[assignment]
        else:
            _inner.JointState.assign(self.optimizers, state)

    def _deal(self, groups: list[Group]) -> list[tuple[Inner, list[Group]]]:
        rest = iter(groups)
        return [(inner, [next(rest) for _ in inner.param_groups]) for inner in self.optimizers]

    def _complete(self, groups: list[Group]) -> None:
        """The inner optimizers have done so. Only a lean format would have brought defaults."""
        if self.defaults:
            raise ArgumentError("A wrapped optimizer keeps its own state, in no lean format.")

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        """The core only checks them and compares them among ranks. A rule may have none."""
        keys = ("lr", "weight_decay")
        settings: dict[str, Any] = {k: group[k] for k in keys if type(group.get(k)) in (int, float)}
        return _native.Hyperparameters(**settings)

    @property
    def _held(self) -> State:
        return self._masters

    def _other_state(self, param: Tensor) -> list[tuple[str, Tensor]]:
        shape = _local.weight_of(param).shape
        return [
            (key, _local.weight_of(value))
            for key, value in (self.state.get(param) or {}).items()
            if key != "step" and torch.is_tensor(value) and value.dtype in _local.FLOATS
            if _local.weight_of(value).shape == shape
        ]

    def _is_sharded(self) -> bool:
        return self._zero is not None and self._world().size > 1

    def _is_here(self, index: int) -> bool:
        """Under ZeRO, one rank of each set has a parameter's state."""
        shard = self._link.engine.shard(index)
        return shard is None or shard[1] > shard[0]

    def _place(self, groups: list[Group] | None = None) -> None:
        """Also adopts the state that some optimizers make as soon as they get a group."""
        with together(self._world()):
            for inner in self.optimizers:
                probe.check_layout(inner, self._parallel, self._is_sharded())
        super()._place(groups)
        self._stand_ins.clear()
        state = self.state
        for index, param in enumerate(self._link.engine.params()):
            if param not in state:
                continue
            if not self._is_here(index):
                del state[param]
            elif not self._masters.get(param):
                _inner.widen(state[param], param)

    def add_param_group(self, param_group: Group) -> None:
        """Adds it to the last of the optimizers."""
        if not hasattr(self, "_link"):
            return
        self._check_nothing_sent()
        inner = self.optimizers[-1]
        count = len(inner.param_groups)
        try:
            with together(self._world()):
                inner.add_param_group(param_group)
                self._sync()
            self._place()
        except Exception as error:
            # All ranks are here, and some may have gone further than others.
            del inner.param_groups[count:]
            if not isinstance(error, CommunicationError):
                self._sync()
                self._place()
            raise

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Raises, since the inner optimizers keep them in `state`."""
        raise ArgumentError("A wrapped optimizer keeps its own moments. Read its state[p].")

    def memory(self) -> dict[str, int]:
        """`moments` are the inner optimizers' tensors. `buffers` has the float32 gradients."""
        entries = (entry for entry in self.state.values() if isinstance(entry, dict))
        tensors = (value for entry in entries for value in entry.values() if torch.is_tensor(value))
        return super().memory() | {"moments": sum(_local.weight_of(t).nbytes for t in tensors)}

    # The step.

    def _finish_step(self, weights: list[Tensor], refused: bool) -> None:
        engine = self._link.engine
        for inner in self.optimizers:
            # Or a scheduler on it would warn when the first step is skipped.
            inner._opt_called = True  # type: ignore[attr-defined]
        try:
            if not refused:
                self._update_together(engine.pending())
        finally:
            if self._zero is not None:
                self._zero.expect(weights)  # An inner hook may have asked the model for them.
            # Also after an error, so that no rank's weights fall behind its masters.
            engine.finish_step(torch.get_num_threads())
            super()._finish_step(weights, refused)

    def _update_together(self, pending: list[int]) -> None:
        own_error = None
        try:
            with together(self._world()):
                try:
                    self._update(pending)
                except Exception as error:
                    own_error = error
                    raise
        except ArgumentError as error:
            if own_error is not None:
                raise
            raise RuntimeError(f"A wrapped optimizer failed in its step. {error}") from None

    def _update(self, pending: list[int]) -> None:
        params = self._link.engine.params()
        arrays = [(params[i], *self._arrays(i, params[i])) for i in pending if self._is_here(i)]
        shown, state = {}, self.state
        self._drop_pretended_state()
        for param, master, gradient in arrays:
            _inner.widen(state.get(param), param, but=self._narrow)
            made = _inner.stand_in(param, master, self._stand_ins.get(id(param)))
            made.grad = _local.like(param, gradient)
            shown[id(param)] = self._stand_ins[id(param)] = made
        stepped = {id(params[index]) for index in pending}
        for inner in self.optimizers:
            # On every rank, so that what an optimizer counts in its groups stays the same.
            if any(id(param) in stepped for param in _groups.listed(inner.param_groups)):
                with _inner.standing_in(inner, shown):
                    inner.step()
        state = self.state
        for param, master, gradient in arrays:
            _inner.copy_kept_gradient(state.get(param), gradient)
            self._narrow.update(_inner.narrow_keys(state.get(param), param))
            updated = _local.weight_of(shown[id(param)]).detach()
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

    def _note_narrow_state(self) -> None:
        """After a load, 16-bit state is the optimizers' own and not the user's."""
        for param, entry in self.state.items():
            if isinstance(param, Tensor):
                self._narrow.update(_inner.narrow_keys(entry, param))

    # Saving and loading.

    def _prime(self) -> None:
        """Gives each optimizer with no state some for DCP to load into. The run does not change."""
        if _dcp.is_reading_files() and self._without_state():
            raise ArgumentError(_dcp.PARTIAL_STATE)
        fresh = self._make_state()
        params = self._link.engine.params()
        for index in filter(self._is_here, fresh):
            master, _ = self._arrays(index, params[index])
            master.copy_(_local.weight_of(params[index]).detach())
        for inner in self.optimizers:
            if any(_entries_of(inner)):
                continue
            own, pairs = set(map(id, _groups.listed(inner.param_groups))), []
            for index, param in enumerate(params):
                if param.requires_grad and self._is_here(index) and id(param) in own:
                    master, gradient = self._arrays(index, param)
                    made = _inner.stand_in(param, master.clone())
                    made.grad = _local.like(param, torch.zeros_like(gradient))
                    pairs.append((param, made))
            self._pretended = [old for old in self._pretended if old.inner is not inner]
            self._pretended.append(PretendedState(inner, pairs))

    def _without_state(self) -> list[Tensor]:
        """Only those of optimizers that have some state, since `_prime` serves the others."""
        if self._is_sharded():
            return []
        started = (inner for inner in self.optimizers if any(_entries_of(inner)))
        return [param for inner in started for param in would_get_state(inner)]

    def _drop_pretended_state(self) -> None:
        while self._pretended:
            self._pretended.pop().drop()

    def _own_dict(self) -> dict[str, Any]:
        if not _dcp.is_calling():
            self._drop_pretended_state()
        saved = self._pack(*self._read(), self._mark())
        pretending = {id(state.inner) for state in self._pretended if state.is_untouched()}
        with_state = {id(inner) for inner in self.optimizers if any(_entries_of(inner))}
        if with_state and with_state <= pretending:
            _inner_dicts.mark_as_pretended(saved["param_groups"][0][RUN_KEY])
        return saved

    def _whole_dict(self, rank: int | None) -> dict[str, Any]:
        world = self._world()
        self._drop_pretended_state()
        with together(world):
            entries, rests = self._read()
        if self._zero is not None:
            entries = _inner_dicts.consolidate(world, self._link.engine, entries, rank)
        keeps = rank in (None, world.rank)
        return self._pack([entry if keeps else {} for entry in entries], rests, None)

    def _read(self) -> tuple[list[Entry], list[dict[str, Any]]]:
        """Each parameter's state with its master, and the rest of each optimizer's."""
        params = self._sync().params()
        read = [_inner_dicts.read(inner) for inner in self.optimizers]
        entries = [entry for own, _ in read for entry in own]
        for index, (param, entry) in enumerate(zip(params, entries, strict=True)):
            if "master" in entry:
                raise ArgumentError("The wrapped optimizer has masters of its own. Turn them off.")
            if not self._is_here(index):
                entry.clear()
            elif "master" in self._masters.get(param, ()):
                entry["master"] = self._arrays(index, param)[0]
            elif entry and param.itemsize == 2:
                # torch.distributed.checkpoint loads only the keys that it finds here.
                entry["master"] = _local.weight_of(param).detach().float()
        return entries, [rest for _, rest in read]

    def _pack(self, entries: list[Entry], rests: list[Any], mark: Mark) -> dict[str, Any]:
        saved = pack(self._link, self.param_groups, entries, mark)
        return saved | {_inner_dicts.RESTS: rests} if any(rests) else saved

    def _take(self, saved: dict[str, Any]) -> _native.RunState | None:
        engine = self._sync()
        given, saved = saved, _inner_dicts.without_pretended_state(saved)
        groups, state, run = unpack(saved, self._link, self.param_groups, {}, self._mark())
        if saved is given and _dcp.is_setting_state():
            # A dict that DCP filled has what this optimizer offered, whatever the files have.
            lacking = (state.get(param, {}).keys() - {"master"} for param in self._without_state())
            if not all(lacking):
                raise ArgumentError(_dcp.PARTIAL_STATE)
        rests = _inner_dicts.rests_in(saved, len(self.optimizers))
        masters: State = defaultdict(dict)
        for index, param in enumerate(engine.params()):
            entry = state.pop(param, None)
            if entry is None or not self._is_here(index):
                continue
            fields(f"The state of '{engine.name(index)}'", entry)
            kept = {key: entry.pop(key) for key in _state.MASTERS if key in entry}
            # Even with no master the engine must know of it, so that ZeRO keeps it on this rank.
            masters[param] = _dcp.as_local(param, {"step": 0, **kept})
            if entry:
                state[param] = entry
        masters.update(self._with_fitted_masters(dict(masters)))
        with _inner_dicts.all_or_nothing(self.optimizers):
            for (inner, own), rest in zip(self._deal(groups), rests, strict=True):
                _inner_dicts.write(inner, own, state, rest)
            self._link.regroup(self.param_groups, masters)
        self._masters = masters
        self._pretended.clear()
        self._stand_ins.clear()
        return run

    def __getstate__(self) -> dict[str, Any]:
        self._drop_pretended_state()
        state = super().__getstate__()
        del state["state"], state["param_groups"]
        kept = {key: vars(self)[key] for key in ("optimizers", "_masters", "_narrow")}
        return state | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "optimizers" not in state:  # A common way to reset a torch optimizer.
            for key, value in state.items():
                setattr(self, key, value)
            return
        super().__setstate__({"_narrow": set(), **state, "_stand_ins": {}, "_pretended": []})
        _inner_checks.guard(self, self.optimizers, under_zero=False)


def _entries_of(inner: Inner) -> Iterator[Any]:
    return (inner.state.get(param) for param in _groups.listed(inner.param_groups))

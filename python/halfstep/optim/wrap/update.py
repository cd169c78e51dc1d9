"""The update that wrapped torch optimizers make, on the engine's float32 masters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from halfstep import _native, _params
from halfstep._params import Group
from halfstep._torch import dcp_calls, local_tensors, optimizer_internals
from halfstep._torch.dcp_calls import DCP
from halfstep._values import fields
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.errors import ArgumentError
from halfstep.optim import dcp
from halfstep.optim.engine import Engine, State
from halfstep.optim.run_state import RUN_KEY
from halfstep.optim.state_entries import AVERAGE, MASTERS
from halfstep.optim.update import Entry, Update, make_state, with_fitted_masters
from halfstep.optim.wrap import dcp_dicts, inner_dicts, probe, standins
from halfstep.optim.wrap.joint_groups import JointGroups
from halfstep.optim.wrap.standins import Inner
from halfstep.optim.wrap.twin import PretendedState, would_get_state


class WrappedUpdate(Update):
    def __init__(self, optimizers: list[Inner]) -> None:
        self.optimizers = optimizers
        self._masters: State = defaultdict(dict)
        self._stand_ins: dict[int, Tensor] = {}
        # The keys of the state that the optimizers themselves keep in 16 bits.
        self._narrow: set[Any] = set()
        self._pretended: list[PretendedState] = []
        # ZeRO's shard of each parameter, by index. A shard has all of the elements, or none.
        self._shards: dict[int, tuple[int, int, list[int]]] = {}
        self.is_sharded = self._may_be_partial = False
        # Under ZeRO, whether any rank had real state when DCP last asked.
        self._has_started = False

    # The optimizers' own calls replace their groups and state, so no copy is kept.

    def groups(self) -> list[Group]:
        alone = len(self.optimizers) == 1
        return self.optimizers[0].param_groups if alone else JointGroups.of(self.optimizers)

    def state(self) -> State:
        alone = len(self.optimizers) == 1
        return self.optimizers[0].state if alone else standins.JointState(self.optimizers)

    def is_here(self, index: int) -> bool:
        """Whether this rank has the parameter's state. Under ZeRO one rank per shard group does."""
        shard = self._shards.get(index)
        return shard is None or shard[1] > shard[0]

    def describe(self, groups: list[Group]) -> dict[str, object]:
        return {"wraps": ", ".join(type(inner).__name__ for inner in self.optimizers)}

    def engine_state(self, state: State) -> State:
        return self._masters

    def other_state(self, param: Tensor) -> list[tuple[str, Tensor]]:
        shape = local_tensors.weight_of(param).shape
        return [
            (key, local_tensors.weight_of(value))
            for key, value in (self.state().get(param) or {}).items()
            if key != "step" and torch.is_tensor(value) and value.dtype in local_tensors.FLOATS
            if local_tensors.weight_of(value).shape == shape
        ]

    def check_layout(self, parallel: Parallel | None, is_sharded: bool) -> None:
        self.is_sharded = is_sharded
        world = communicator.connect(parallel.group) if parallel else _native.Alone()
        with raise_on_all_ranks(world):
            for inner in self.optimizers:
                _check_modes(inner, is_sharded)
                probe.check_layout(inner, parallel, is_sharded)

    def follow_layout(self, engine: Engine) -> None:
        """Records the shards, and adopts state that optimizers make as soon as they get a group."""
        shards = (engine.native.shard(index) for index in range(len(engine.params)))
        self._shards = {index: shard for index, shard in enumerate(shards) if shard is not None}
        self._stand_ins.clear()
        state = self.state()
        for index, param in enumerate(engine.params):
            if param in state and not self.is_here(index):
                del state[param]
            elif param in state and not self._masters.get(param):
                standins.widen(state[param], param)

    # The step.

    def run(
        self, engine: Engine, world: _native.Communicator | None, pending: Sequence[int] | None
    ) -> None:
        for inner in self.optimizers:
            # Otherwise a scheduler on `inner` would warn when the first step is skipped.
            optimizer_internals.note_step_called(inner)
        if pending is None:
            return
        own_error = None
        try:
            with raise_on_all_ranks(world) if world else nullcontext():
                try:
                    self._step_inner(engine, pending)
                except Exception as error:
                    own_error = error
                    raise
        except ArgumentError as error:
            if own_error is not None:
                raise
            raise RuntimeError(f"A wrapped optimizer failed in its step. {error}") from None

    def _step_inner(self, engine: Engine, pending: Sequence[int]) -> None:
        try:
            self._step_on_stand_ins(engine, pending)
        finally:
            for made in self._stand_ins.values():
                made.grad = None  # The last views of the float32 gradients.

    def _step_on_stand_ins(self, engine: Engine, pending: Sequence[int]) -> None:
        params, gradient_of = engine.params, engine.native.pending_gradient
        arrays = [
            (params[i], self._master(i, params[i]), self._shaped(i, params[i], gradient_of(i)))
            for i in filter(self.is_here, pending)
        ]
        shown, state = {}, self.state()
        self.drop_pretended_state()
        for param, master, gradient in arrays:
            standins.widen(state.get(param), param, but=self._narrow)
            made = standins.stand_in(param, master, self._stand_ins.get(id(param)))
            made.grad = local_tensors.like(param, gradient)
            shown[id(param)] = self._stand_ins[id(param)] = made
        stepped = {id(params[index]) for index in pending}
        for inner in self.optimizers:
            # On every rank, so that what an optimizer counts in its groups stays the same.
            if any(id(param) in stepped for param in _params.listed(inner.param_groups)):
                with standins.standing_in(inner, shown):
                    inner.step()
        state = self.state()
        for param, master, gradient in arrays:
            standins.copy_kept_gradient(state.get(param), gradient)
            self._narrow.update(standins.narrow_keys(state.get(param), param))
            updated = local_tensors.weight_of(shown[id(param)]).detach()
            if updated.data_ptr() != master.data_ptr():  # The optimizer assigned to `data`.
                master.copy_(updated)

    def _master(self, index: int, param: Tensor) -> Tensor:
        if (master := self._masters[param].get("master")) is None:
            return local_tensors.weight_of(param).detach()
        shaped: Tensor = self._shaped(index, param, master)
        return shaped

    def _shaped(self, index: int, param: Tensor, array: Any) -> Any:
        """An array of the engine's, shaped like the weight."""
        weight = local_tensors.weight_of(param)
        if (shard := self._shards.get(index)) is None:
            return array
        if weight.is_complex():
            return torch.view_as_complex(array.as_strided((*weight.shape, 2), shard[2]))
        return array.as_strided(weight.shape, shard[2])

    # State dicts and checkpoints.

    def note_narrow_state(self) -> None:
        """Records after a load that 16-bit state is the optimizers' own, and not to be widened."""
        for param, entry in self.state().items():
            if isinstance(param, Tensor):
                self._narrow.update(standins.narrow_keys(entry, param))

    def drop_pretended_state(self) -> None:
        while self._pretended:
            self._pretended.pop().drop()

    def without_state(self, groups: list[Group], state: State) -> list[Tensor]:
        """The stateless parameters of optimizers that have some state. `prime` serves the rest."""
        started = (inner for inner in self.optimizers if any(_entries_of(inner)))
        return [] if self.is_sharded else [p for inner in started for p in would_get_state(inner)]

    def prime(self, engine: Engine, groups: list[Group], state: State) -> None:
        """Gives each optimizer with no state some for DCP to load into. The run does not change."""
        if dcp_calls.is_reading_files() and self.without_state(groups, state):
            raise ArgumentError(dcp.PARTIAL_STATE)
        fresh = make_state(engine, groups, state)
        params = engine.params
        for index in filter(self.is_here, fresh):
            master = self._master(index, params[index])
            master.copy_(local_tensors.weight_of(params[index]).detach())
        for inner in self.optimizers:
            if any(_entries_of(inner)):
                continue
            # An optimizer whose only state is shared would otherwise count two pretended steps.
            for old in (old for old in self._pretended if old.inner is inner):
                old.drop()
            own, pairs = set(map(id, _params.listed(inner.param_groups))), []
            for index, param in enumerate(params):
                if param.requires_grad and self.is_here(index) and id(param) in own:
                    master = self._master(index, param)
                    made = standins.stand_in(param, master.clone())
                    made.grad = local_tensors.like(param, torch.zeros_like(master))
                    pairs.append((param, made))
            self._pretended = [old for old in self._pretended if old.inner is not inner]
            self._pretended.append(PretendedState(inner, pairs))

    def prime_shards(
        self, engine: Engine, groups: list[Group], state: State, world: _native.Communicator
    ) -> None:
        """Collective. DCP keeps one rank's tag of pretended state, so all or none must be real."""
        self.drop_pretended_state()
        has_state = any(any(_entries_of(inner)) for inner in self.optimizers)
        self._has_started = any(_native.gather(world, b"1" if has_state else b""))
        absent = {id(p) for index, p in enumerate(engine.params) if not self.is_here(index)}
        with raise_on_all_ranks(world):
            if self._has_started and any(would_get_state(o, absent) for o in self.optimizers):
                raise ArgumentError(
                    f"Under ZeRO, {DCP} needs a wrapped optimizer with state for all of its "
                    "trainable parameters, or for none. Use halfstep.save and halfstep.load."
                )
            self.prime(engine, groups, state)
            if any(inner_dicts.read(inner)[1] for inner in self.optimizers):
                raise ArgumentError(
                    f"The wrapped optimizer has state that is no parameter's, of which {DCP} "
                    "would keep only one ZeRO rank's. Use halfstep.save and halfstep.load."
                )

    def entries(self, engine: Engine, state: State) -> tuple[list[Entry], dict[str, Any]]:
        """Each parameter's entry with its master, and a further key for all other state."""
        if not dcp_calls.is_calling():
            self.drop_pretended_state()
        params = engine.params
        read = [inner_dicts.read(inner) for inner in self.optimizers]
        entries = [entry for own, _ in read for entry in own]
        for index, (param, entry) in enumerate(zip(params, entries, strict=True)):
            if "master" in entry:
                raise ArgumentError("The wrapped optimizer has masters of its own. Turn them off.")
            if not self.is_here(index):
                entry.clear()
            elif "master" in self._masters.get(param, ()):
                entry["master"] = self._master(index, param)
            elif entry and param.itemsize == 2:
                # torch.distributed.checkpoint loads only the keys that it finds here.
                entry["master"] = local_tensors.weight_of(param).detach().float()
            if self.is_here(index) and AVERAGE in self._masters.get(param, ()):
                entry[AVERAGE] = self._shaped(index, param, self._masters[param][AVERAGE])
        rests = [rest for _, rest in read]
        return entries, {inner_dicts.RESTS: rests} if any(rests) else {}

    def consolidate(
        self, engine: Engine, world: _native.Communicator, entries: list[Entry], rank: int | None
    ) -> Iterable[Entry]:
        return inner_dicts.consolidate(world, engine.native, entries, rank)

    def lacks_entries(self) -> bool:
        return not all(map(self.is_here, self._shards))

    def finish_dict(self, saved: dict[str, Any]) -> None:
        pretending = {id(made.inner): made for made in self._pretended if made.is_untouched()}
        with_state = {id(inner) for inner in self.optimizers if any(_entries_of(inner))}
        is_pretended = bool(with_state) and with_state <= pretending.keys()
        if self._shards and dcp_calls.is_calling():
            is_pretended = not self._has_started
            for index in self._shards:
                entry = {} if self.is_here(index) else dcp_dicts.entry_elsewhere()
                saved["state"].setdefault(index, entry)
        rests = None
        if inner_dicts.RESTS in saved and (pretending or dcp_calls.is_getting_state()):
            rests = [dict(rest) for rest in saved[inner_dicts.RESTS]]
            for inner, rest in zip(self.optimizers, rests, strict=True):
                if id(inner) in pretending:
                    rest["state"] = pretending[id(inner)].shared
        inner_dicts.tag(saved["param_groups"][0][RUN_KEY], is_pretended, rests)

    def start_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved, was_pretended = inner_dicts.untagged(dcp_dicts.with_flattened_masters(saved))
        self._may_be_partial = not was_pretended and dcp_calls.is_setting_state()
        return saved

    def load(
        self, engine: Engine, groups: list[Group], state: dict[Tensor, Any], saved: dict[str, Any]
    ) -> dict[str, Any]:
        engine.sync(self.groups(), self._masters)
        if self._may_be_partial:
            # A dict that DCP filled has what this optimizer offered, whatever the files have.
            lacking = self.without_state(groups, state)
            if not all(state.get(param, {}).keys() - {"master", AVERAGE} for param in lacking):
                raise ArgumentError(dcp.PARTIAL_STATE)
        rests = inner_dicts.rests_in(saved, len(self.optimizers))
        masters: State = {}
        for index, param in enumerate(engine.params):
            entry = state.pop(param, None)
            if entry is None or not self.is_here(index):
                continue
            fields(f"The state of '{engine.native.name(index)}'", entry)
            dcp_dicts.check_not_elsewhere(engine.native.name(index), entry)
            # Even with no master the engine must know of it, so that ZeRO keeps it on this rank.
            masters[param] = {"step": 0} | {
                key: entry.pop(key) for key in (*MASTERS, AVERAGE) if key in entry
            }
            if entry:
                state[param] = entry
        masters = defaultdict(dict, with_fitted_masters(engine, self.groups(), masters))
        unread = iter(groups)
        with inner_dicts.all_or_nothing(self.optimizers):
            for inner, rest in zip(self.optimizers, rests, strict=True):
                inner_dicts.write(inner, [next(unread) for _ in inner.param_groups], state, rest)
            engine.regroup(self.groups(), masters)
        self._masters = masters
        self._pretended.clear()
        self._stand_ins.clear()
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stand_ins": {}}


def has_modes(inner: Inner) -> bool:
    """Whether the optimizer has `train` and `eval`, which change weights outside its step."""
    return all(callable(getattr(inner, name, None)) for name in ("train", "eval"))


def _check_modes(inner: Inner, is_sharded: bool) -> None:
    has_masters = any(p.itemsize == 2 for p in _params.listed(inner.param_groups))
    if has_modes(inner) and (has_masters or is_sharded):
        raise ArgumentError(
            f"{type(inner).__name__}'s train() and eval() change the weights outside a step, and "
            f"would miss {'the float32 masters' if has_masters else 'the other ZeRO ranks'}. Use "
            "halfstep.ScheduleFreeAdamW."
        )


def _entries_of(inner: Inner) -> Iterator[Any]:
    return (inner.state.get(param) for param in _params.listed(inner.param_groups))

"""Keeps the C++ engine in line with an optimizer's `param_groups` and `state`.

Those two are the truth, as in torch. Schedulers and trainers edit both freely.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep import _cuda, _dcp, _deferred, _formats, _groups, _local, _native, _state, _torch_comm
from halfstep._groups import Group
from halfstep._layout import distribute
from halfstep._names import Names
from halfstep._values import checked_name
from halfstep.distributed.shard_saves import ShardSaves
from halfstep.errors import ArgumentError, ArgumentTypeError, Error
from halfstep.optim.added_groups import AddedGroups
from halfstep.optim.gradients.slot import sum_dtype
from halfstep.optim.state_views import StateViews
from halfstep.optim.subclasses import FrozenSubclasses
from halfstep.parallel import Parallel

State: TypeAlias = MutableMapping[Tensor, Any]
Settings: TypeAlias = Callable[[Mapping[str, Any]], _native.Hyperparameters]
_Spec: TypeAlias = tuple[str, _native.Hyperparameters, _native.Format, list[tuple[str, Tensor]]]

_log = logging.getLogger("halfstep")


def gradient_dtype_number(param: Tensor, sums_in_fp32: bool) -> int:
    """The dtype that its gradients are expected to have, as its place in `FLOATS`."""
    holders = (getattr(param, _local.SHARD, None), param)
    mains = [main for holder in holders if (main := _deferred.callers_sum(holder)) is not None]
    summed = None if mains else sum_dtype(param, sums_in_fp32, _deferred.dtype_of(param))
    dtype = (mains[0].dtype if mains else summed or _local.grad_dtype(param)).to_real()
    return _local.FLOATS.index(dtype) if dtype in _local.FLOATS else 0


def _group_numbers(groups: list[Group]) -> list[int]:
    """Of each parameter."""
    return [number for number, group in enumerate(groups) for _ in group["params"]]


class Link:
    def __init__(self, names: Names, rule: str, settings: Settings) -> None:
        self.names = names
        self.placed = False
        """Whether the ranks have looked at the present parameters."""
        self.generation = 0
        """Counts the times that the engine got its parameters."""
        self.frozen_subclasses = FrozenSubclasses()
        self.shard_saves: ShardSaves | None = None
        self._added: AddedGroups | None = None
        self._distributed = False
        self._views = StateViews(self._release_state)
        self._released = False
        self._rule = rule
        self._settings = settings

    def start(self, groups: list[Group], **options: Any) -> None:
        self._norm_type = options.get("norm_type", 2)
        self._options = options
        specs = self._specs(groups)
        self.engine = self._engine = _native.Engine(specs, rule=self._rule, **options)
        self._remember(groups, specs)

    @cached_property
    def engine(self) -> _native.Engine:
        """A plain attribute, but for its first use after `put_off`."""
        self.engine, self._added = self._engine, None
        if (catch_up := self._catch_up()) is not None:
            catch_up()
        return self._engine

    def put_off(self, group: Group, catch_up: Callable[[], None]) -> bool:
        """Whether a new group can wait. If so, the engine's next use calls `catch_up`."""
        if any(self._options[key] for key in ("offload", "sums_in_fp32", "skip_spikes")):
            return False
        added = self._added or AddedGroups(self.engine.params())
        if not added.admit(group):
            return False
        # An engine for this group alone makes all the checks.
        trial = Link(Names([]), self._rule, self._settings)
        try:
            trial.start([group], **self._options | {"log_path": b""})
        except Error:
            return False  # The caller's own attempt raises it, with the right names.
        if trial.engine.scale_epoch() is not None:
            return False
        self._added, self._catch_up = added, weakref.WeakMethod(catch_up)
        vars(self).pop("engine", None)
        return True

    def _remember(self, groups: list[Group], specs: list[_Spec]) -> None:
        self.generation += 1
        self._last_specs = specs
        self._group_of = _group_numbers(groups)
        self._formats = self._formats_of(groups)
        self._has_codes = any(wanted.moments == "8bit" for wanted in self._formats)

    def _release_state(self) -> None:
        """Frees the engine's state, which `state` no longer shows. The next `sync` copies it in."""
        # The weights may be unreadable for now. The memory then goes at the next `sync`.
        with suppress(Error):
            self.on_stream().regroup(self._last_specs, [])
            self._released = True

    def _formats_of(self, groups: list[Group]) -> list[_formats.Format]:
        # A wrapped optimizer may have keys of these names for its own ends.
        return [_formats.of({} if self._rule == "external" else group) for group in groups]

    def _format_at(self, index: int) -> _formats.Format:
        return self._formats[self._group_of[index]]

    def params_with_codes(self) -> list[Tensor]:
        """Those whose moments have 8 bits."""
        params = self.engine.params() if self._has_codes else ()
        return [p for index, p in enumerate(params) if self._format_at(index).moments == "8bit"]

    def on_stream(self) -> _native.Engine:
        if (index := self.engine.cuda_index()) is not None:
            self.engine.set_stream(_cuda.current_stream(index))
        return self.engine

    def sync(self, groups: list[Group], state: State) -> _native.Engine:
        self.frozen_subclasses.check_no_gradients()
        if not isinstance(state, dict):
            raise ArgumentTypeError(f"opt.state must be a dict, not {type(state).__name__}.")
        if self._has_codes:
            _state.drop_replaced_codes(state.values())
        if not self.on_stream().matches(groups, state) or self._formats != self._formats_of(groups):
            self.rebuild(groups, state)
        return self.engine

    def rebuild(self, groups: list[Group], state: State) -> None:
        """Makes the engine step `groups`, and `state` view the engine's memory."""
        if self._has_codes:
            _state.drop_replaced_codes(state.values())
        to_copy = self.regroup(groups, state)
        self.on_stream().make_state(to_copy)
        params = self.engine.params()
        uses = Counter(id(state[params[index]]) for index in to_copy)
        for index in to_copy:
            param = params[index]
            live, saved = self.engine.state(index), _dcp.as_local(param, state[param])
            # No lean format has amsgrad's maximum.
            can_grow = self._rule != "adamw" or self._format_at(index) == _formats.Format()
            if can_grow and _state.has_no_room(live, saved):
                live = self._make_all_moments(index, groups)
            if not self._format_at(index).master_weights:
                saved = {key: value for key, value in saved.items() if key != "master_remainder"}
            filled = _state.fill_entry(live, saved, self.engine.shard(index), self._rule)
            del saved
            if uses[id(state[param])] > 1:
                state[param] = dict(state[param])
            self._show(index, param, live, filled, state)

    def _show(
        self,
        index: int,
        param: Tensor,
        views: dict[str, Tensor],
        entry: dict[str, Any],
        state: State,
    ) -> None:
        """Makes `entry`, which has the engine's `views`, the parameter's state."""
        if self._rule != "external":
            self._views.watch(param, views)
        kind = _state.CodedEntry if self._format_at(index).moments == "8bit" else dict
        held = state.get(param)
        if not isinstance(held, kind):
            state[param] = kind(entry)
            return
        # In place, since the caller may hold this dict and assign to it again.
        held.update(entry)
        for key in held.keys() - entry.keys():
            del held[key]

    def _make_all_moments(self, index: int, groups: list[Group]) -> dict[str, Tensor]:
        """A setting that is off for now may be turned on again, and finds its moment as it was."""
        number = self._group_of[index]
        settings = self._hyperparameters(number, groups[number])
        try:
            self.engine.set_hyperparameters(number, _state.with_all_moments())
            self.engine.make_state([index])
        finally:
            self.engine.set_hyperparameters(number, settings)
        return self.engine.state(index)

    def regroup(self, groups: list[Group], state: Mapping[Tensor, Any]) -> list[int]:
        """Checks both and hands the engine `groups`. Returns the parameters with foreign state."""
        engine = self.on_stream()
        specs = self._specs(groups)
        if self._released and not engine.knows_layout():
            # The weights were elsewhere when the state was freed, and the shards are needed below.
            self._release_state()
        previous: list[int | None] = []
        to_copy = []
        same = len(groups) == len(self._formats) and _group_numbers(groups) == self._group_of
        formats = zip(self._formats_of(groups), specs, strict=True)
        listed = ((wanted, *pair) for wanted, spec in formats for pair in spec[-1])
        for index, (wanted, name, param) in enumerate(listed):
            entry, old = state.get(param), engine.index_of(param)
            before = wanted if old is None else self._format_at(old)
            if self._distributed and before != wanted:
                _formats.check_change(name, param, before, wanted)
            owned = old is not None and before == wanted and engine.owns(old, entry)
            previous.append(old if owned else None)
            same = same and old == index
            if entry and not owned:
                shard = None if old is None else engine.shard(old)
                local = _dcp.as_local(param, entry)
                _state.check_entry(name, _local.weight_of(param), local, shard, self._rule)
                to_copy.append(index)
        params = engine.params()
        self._views.keep_only({id(params[old]) for old in previous if old is not None})
        engine.regroup(specs, previous)
        self._remember(groups, specs)
        self._released = False
        self.placed = self.placed and same
        return to_copy

    def distribute(
        self,
        parallel: Parallel,
        groups: list[Group],
        zero: _native.Zero | None = None,
        trains: bool = True,
    ) -> None:
        """Collective."""
        distribute(self.on_stream(), parallel, groups, self.names.modules(), zero, trains)
        self.placed = self._distributed = True
        if zero is not None and self.shard_saves is None and _torch_comm.several_ranks():
            self.shard_saves = ShardSaves(_torch_comm.as_group(parallel.group))

    def bind(
        self, groups: list[Group], state: State, gradients: Callable[[], list[Any]] = list
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the weights that a step may write, and the gradients, to be kept alive.

        `gradients` gives those that are not where the engine would look for them.
        """
        self.sync(groups, state)
        while (bound := self.engine.bind(gradients())) is None:
            self.rebuild(groups, state)
        return bound

    def bind_weight(self, index: int, groups: list[Group], state: State) -> None:
        while not self.engine.bind_weight(index):
            self.rebuild(groups, state)

    def expose(self, indices: list[int], state: State) -> None:
        """Shows state that the engine has just made."""
        if indices:
            params = self.engine.params()
            for index in indices:
                param, views = params[index], self.engine.state(index)
                self._show(index, param, views, {**(state.get(param) or {}), **views}, state)

    def send_hyperparameters(self, groups: list[Group]) -> None:
        cuda = self.engine.cuda_index()
        for index, group in enumerate(groups):
            # A rate on the parameters' GPU is read there, so that the host need not wait.
            lr = group.get("lr")
            in_place = (
                cuda is not None
                and isinstance(lr, Tensor)
                and lr.device == torch.device("cuda", cuda)
                and lr.is_floating_point()
            )
            if in_place:
                group = {**group, "lr": self.engine.lr(index)}
            self.engine.set_hyperparameters(index, self._hyperparameters(index, group))
            self.engine.set_lr_source(index, lr if in_place else None)

    def write_log(self) -> None:
        for warning, text in self.engine.take_log():
            _log.log(logging.WARNING if warning else logging.INFO, "%s", text)

    def _hyperparameters(self, index: int, group: Group) -> _native.Hyperparameters:
        try:
            return self._settings(group)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"In parameter group {index}: {error}") from None

    def _specs(self, groups: list[Group]) -> list[_Spec]:
        named, formats = self.names.of(groups), self._formats_of(groups)
        if self.frozen_subclasses.remove_from(groups, named):
            named = self.names.of(groups)
        _groups.check(pair for pairs in named for pair in pairs)
        for group, pairs in zip(groups, named, strict=True):
            checked_name("The parameter group", str(group.get("name") or ""))
            for name, _ in pairs:
                checked_name("The parameter", name)
        _groups.check_norm_type(self._norm_type, _groups.listed(groups))
        return [
            (
                str(group.get("name") or ""),
                self._hyperparameters(index, group),
                formats[index].native(),
                named[index],
            )
            for index, group in enumerate(groups)
        ]

"""Keeps the C++ optimizer in line with a torch optimizer's `param_groups` and `state`.

Those two are the truth, as in torch. Schedulers and trainers edit both freely.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from halfstep import _native, _params
from halfstep._params import Group
from halfstep._torch import local_tensors, tensor_internals
from halfstep._values import checked_name, number
from halfstep.distributed import communicator
from halfstep.distributed.interrupts import Uninterrupted
from halfstep.distributed.layout import distribute
from halfstep.distributed.names import Names
from halfstep.distributed.parallel import Parallel
from halfstep.distributed.zero.shard_saves import ShardSaves
from halfstep.errors import ArgumentError, ArgumentTypeError, Error, StepError
from halfstep.optim import dcp, matrices, state_entries
from halfstep.optim.formats import RULES, STATE_KEYS, Format, check_change, format_of, rule_of
from halfstep.optim.gradients import deferred_work
from halfstep.optim.gradients.slot import sum_dtype
from halfstep.optim.groups import check_params
from halfstep.optim.keywords import Offload
from halfstep.optim.state_entries import AVERAGE
from halfstep.optim.state_views import StateViews
from halfstep.optim.subclasses import FrozenSubclasses

State: TypeAlias = MutableMapping[Tensor, Any]

_log = logging.getLogger("halfstep")


class GivenGradients(NamedTuple):
    """The gradients for the engine to bind, where they are not simply each `grad`."""

    values: list[Any]
    """Each parameter's gradient, None, or Ellipsis to read `grad`. Empty reads every `grad`."""
    factors: Sequence[float] = ()
    clipped_by: float = 1.0


class _Host:
    """The functions that the extension calls."""

    weight_of = local_tensors.weight_of
    gradient_of = local_tensors.gradient_of
    is_indirect = local_tensors.is_indirect
    version_of = tensor_internals.version_of
    is_zero_tensor = tensor_internals.is_zero_tensor
    memory = _native.TensorMemory(tensor_internals)

    @staticmethod
    def number(prefix: str, name: str, value: Any) -> float:
        try:
            return number(name, value)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{prefix}{error}") from None


def read_settings(group: Group, rule: str, index: int | None = None) -> _native.Hyperparameters:
    """The group's settings, validated. `rule` is the optimizer's, and `index` is for errors."""
    return rule_of(group, rule).read(group, _Host.number, index)


class _Spec(NamedTuple):
    """A group as the extension takes it."""

    name: str
    rule: str
    settings: _native.Hyperparameters
    format: _native.Format
    params: list[tuple[str, Tensor, int]]
    watched_keys: dict[str, Any]
    matrices: _native.Matrices | None


class Engine:
    def __init__(
        self,
        groups: list[Group],
        names: Names,
        rule: str,
        sums_in_fp32: bool,
        offload: Offload | None = None,
        **options: Any,
    ) -> None:
        """`options` are passed on to the native engine."""
        self.names, self.rule, self.offload = names, rule, offload
        self.placed = False
        """Whether the ranks have compared and placed the current parameters."""
        self.generation = 0
        """How many times the engine has been given its parameters."""
        self.keeps_averages = options.get("ema") is not None
        self.is_lent = False
        """Whether the model has the averages in place of its weights."""
        self.frozen_subclasses = FrozenSubclasses()
        self.shard_saves: ShardSaves | None = None
        self._sums_in_fp32, self._options = sums_in_fp32, options
        self.is_querying = False
        """Whether gradients are bound for a query, which a regrouping would unbind."""
        self._added: _AddedGroups | None = None
        self._distributed = self._released = self._is_asleep = False
        self._placed_on: torch.device | None = None
        self._epoch: tuple[int | None, ...] = ()  # Empty while unknown.
        self._views = StateViews(self._release_if_idle)
        specs = self._specs_of(groups)
        self.native = self._native = _native.Engine(
            _Host, specs, offload=None if offload is None else offload.native(), **options
        )
        self._remember(groups, specs)

    @cached_property
    def native(self) -> _native.Engine:
        """The native engine. A plain attribute, except at its first use after `put_off`."""
        self.native, self._added = self._native, None
        if (catch_up := self._catch_up()) is not None:
            catch_up()
        return self._native

    def put_off(self, group: Group, catch_up: Callable[[], None]) -> bool:
        """Whether a new group can wait. If so, the engine's next use calls `catch_up`."""
        if self._sums_in_fp32 or self.offload or self._options["skip_spikes"]:
            return False
        added = self._added or _AddedGroups(self.params)
        if not added.admit(group):
            return False
        # An engine for this group alone makes all the checks.
        try:
            options: dict[str, Any] = self._options | {"log_path": b""}
            trial = Engine([group], Names([]), self.rule, False, **options)
        except Error:
            return False  # The caller's own attempt raises it, with the right names.
        if trial.scale_epoch() is not None:
            return False
        self._added, self._catch_up = added, weakref.WeakMethod(catch_up)
        vars(self).pop("native", None)
        return True

    # Cached answers of the extension, so that a step need not ask.

    @property
    def params(self) -> list[Tensor]:
        return self._params if self.native else []

    def has_params(self, groups: Sequence[Group]) -> bool:
        params = self.params
        lists = [group["params"] for group in groups]
        return list(map(len, lists)) == self._sizes and _native.joins_to(lists, params)

    def has_moved(self) -> bool:
        """Whether the parameters have left the device on which the ranks placed them."""
        if self._placed_on is None or not self._params:
            return False
        return self._params[0].device != self._placed_on

    def scale_epoch(self) -> int | None:
        """A number that changes whenever the loss scale may have. None while there is no scale."""
        native = self.native
        if not self._epoch:
            self._epoch = (native.scale_epoch(),)
        return self._epoch[0]

    def loss_scale(self) -> float:
        self.note_scale()
        return self.native.loss_scale()

    def note_scale(self, *epoch: int | None) -> None:
        """Call after whatever may change the loss scale, with the new epoch if that is known."""
        self._epoch = epoch

    def rule_at(self, index: int) -> _native.Rule:
        return self._kinds[index][0]

    def format_at(self, index: int) -> Format:
        return self._kinds[index][1]

    def format_of(self, group: Group) -> Format:
        return format_of(group) if RULES[self.rule].is_fused else Format()

    def params_with_codes(self) -> list[Tensor]:
        """The parameters whose moments have 8 bits."""
        return [p for index, p in enumerate(self.params) if self.format_at(index).moments == "8bit"]

    # Following the groups and the state.

    def sync(self, groups: list[Group], state: State) -> _native.Engine:
        self.check_usable(state)
        if not self.native.matches(groups, state):  # type: ignore[arg-type]
            self.rebuild(groups, state)
        return self.native

    def check_usable(self, state: State) -> None:
        if self.is_lent:
            raise StepError(
                "Inside ema_weights() the model has the average in place of its weights, so the "
                "optimizer cannot step, save or load. Do that after the block."
            )
        self.frozen_subclasses.check_no_gradients()
        if not isinstance(state, dict):
            raise ArgumentTypeError(f"opt.state must be a dict, not {type(state).__name__}.")

    def rebuild(self, groups: list[Group], state: State) -> None:
        """Makes the engine step `groups`, and `state` view the engine's memory."""
        if self.shard_saves is not None and self.has_moved():
            raise StepError(
                f"The parameters have moved from {self._placed_on} to {self._params[0].device}, "
                "and ZeRO's ranks must follow them together. Call "
                "consolidated_state_dict() or halfstep.save on all ranks, or move the model back."
            )
        state_entries.drop_replaced_codes(state.get(param) for param in self.params_with_codes())
        to_copy = self.regroup(groups, state)
        native = self.native
        native.make_state(to_copy)
        native.start_averages([i for i in to_copy if AVERAGE in state[self._params[i]]])
        uses = Counter(id(state[self._params[index]]) for index in to_copy)
        for index in to_copy:
            param, rule = self._params[index], self.rule_at(index)
            live, saved = native.state(index), dcp.as_local(param, state[param])
            # A setting that is off for now may be turned on again, unless the format forbids it.
            if state_entries.has_no_room(live, saved, rule):
                with suppress(ArgumentError):
                    native.keep_spare_moments([index], True)
                    live = native.state(index)
            if not self.format_at(index).master_weights:
                saved = {key: value for key, value in saved.items() if key != "master_remainder"}
            filled = state_entries.fill_entry(live, saved, native.shard(index), rule)
            del saved
            if uses[id(state[param])] > 1:
                state[param] = dict(state[param])
            self._show(index, live, filled, state)

    def regroup(self, groups: list[Group], state: Mapping[Tensor, Any]) -> list[int]:
        """Validates and hands over `groups`. Returns the indices whose state must be copied in."""
        native = self.native
        specs = self._specs_of(groups)
        if self._released and not native.knows_layout():
            # The weights were elsewhere when the state was freed, and the shards are needed below.
            self._release_state()
        previous: list[int | None] = []
        to_copy, same = [], self.has_params(groups)
        listed = (item for spec in specs for item in spec.params)
        for (name, param, _), kind in zip(listed, self._kinds_of(groups), strict=True):
            entry, old = state.get(param), native.index_of(param)
            before = kind if old is None else self._kinds[old]
            if self._distributed and same and before[0] is not kind[0]:
                raise ArgumentError(f"On several ranks, the rule of '{name}' cannot change.")
            if self._distributed and before[1] != kind[1]:
                check_change(name, param, before[1], kind[1])
            owned = old is not None and before == kind and native.owns(old, entry)
            if entry and not owned:
                shard = None if old is None else native.shard(old)
                weight, local = local_tensors.weight_of(param), dcp.as_local(param, entry)
                state_entries.check_entry(name, weight, local, shard, kind[0])
                to_copy.append(len(previous))
            previous.append(old if owned else None)
        self._views.keep_only({id(self._params[old]) for old in previous if old is not None})
        native.regroup(specs, previous)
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
        """Collective. Tells the native engine the parameters' layout over the ranks."""
        distribute(self.native, parallel, groups, self.names.modules(), zero, trains)
        self.placed = self._distributed = True
        self._placed_on = self._params[0].device if self._params else None
        self.note_scale()
        if zero is not None and self.shard_saves is None and communicator.several_ranks():
            self.shard_saves = ShardSaves(communicator.as_group(parallel.group))

    def bind(
        self, groups: list[Group], state: State, gradients: Callable[[], GivenGradients]
    ) -> list[Tensor]:
        """Binds the gradients outside a step, and returns them for the caller to keep alive."""
        self.sync(groups, state)
        while (bound := self.native.bind(gradients())) is None:
            self.rebuild(groups, state)
        return bound

    def bind_weight(self, index: int, groups: list[Group], state: State) -> None:
        while not self.native.bind_weight(index):
            self.rebuild(groups, state)

    def expose(self, fresh: Mapping[int, dict[str, Tensor]], state: State) -> None:
        """Puts state that the engine has just made, keyed by parameter index, into `state`."""
        for index, views in fresh.items():
            kept = state_entries.users_keys(state.get(self._params[index]) or {})
            self._show(index, views, kept | views, state)

    def show_changes(self, state: State) -> None:
        """Puts into `state` what the engine has made or dropped outside a step."""
        native = self.native
        unseen = (i for i, p in enumerate(self._params) if not native.owns(i, state.get(p)))
        self.expose({i: views for i in unseen if (views := native.state(i))}, state)

    def sleep(self, groups: list[Group], state: State, folder: bytes) -> None:
        self.sync(groups, state)
        with Uninterrupted():
            self.native.sleep(folder)
            self._is_asleep = True
            self.show_changes(state)

    def wake(self, groups: list[Group], state: State) -> None:
        if self._is_asleep:
            self.sync(groups, state)
            with Uninterrupted():
                self.native.wake()
                self._is_asleep = False
                self.show_changes(state)

    def flush_log(self) -> None:
        self.native.flush_log()
        self.write_log()

    def write_log(self, lines: Iterable[tuple[bool, str]] | None = None) -> None:
        for is_warning, text in self.native.take_log() if lines is None else lines:
            _log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)

    def _show(
        self, index: int, views: dict[str, Tensor], entry: dict[str, Any], state: State
    ) -> None:
        """Makes `entry`, which has the engine's `views`, the parameter's state."""
        param = self._params[index]
        if self.rule_at(index).is_fused:
            self._views.watch(param, views)
        kind = state_entries.CodedEntry if self.format_at(index).moments == "8bit" else dict
        held = state.get(param)
        if not isinstance(held, kind):
            state[param] = kind(entry)
            return
        # In place, since the caller may hold this dict and assign to it again.
        held.update(entry)
        for key in held.keys() - entry.keys():
            del held[key]

    def _release_if_idle(self) -> None:
        """The garbage collector may call this at any time, even inside one of the core's waits."""
        if not (self.is_querying or _native.is_in_engine_call()):
            self._release_state()

    def _release_state(self) -> None:
        """Frees the engine's state, which `state` no longer shows. The next `sync` copies it in."""
        # The weights may be unreadable for now. The memory then goes at the next `sync`.
        with suppress(Error):
            self.native.regroup(self._specs, [])
            self._released = True

    def _remember(self, groups: list[Group], specs: list[_Spec]) -> None:
        self.generation += 1
        self._specs, self._kinds = specs, self._kinds_of(groups)
        self.has_matrices = any(spec.matrices for spec in specs)
        self._sizes = [len(spec.params) for spec in specs]
        self._params = [param for spec in specs for _, param, _ in spec.params]
        self.indirect_params = [*filter(local_tensors.is_indirect, self._params)]
        self.cuda_index = self._native.cuda_index()
        self.note_scale()

    def _kinds_of(self, groups: list[Group]) -> list[tuple[_native.Rule, Format]]:
        """The rule and the format of each parameter."""
        kinds = [(rule_of(group, self.rule), self.format_of(group)) for group in groups]
        return [kind for kind, group in zip(kinds, groups, strict=True) for _ in group["params"]]

    def _specs_of(self, groups: list[Group]) -> list[_Spec]:
        named = self.names.of(groups)
        if self.frozen_subclasses.remove_from(groups, named):
            named = self.names.of(groups)
        check_params(pair for pairs in named for pair in pairs)
        _params.check_norm_type(self._options.get("norm_type", 2), _params.listed(groups))
        return [
            self._spec_of(index, group, pairs)
            for index, (group, pairs) in enumerate(zip(groups, named, strict=True))
        ]

    def _spec_of(self, index: int, group: Group, pairs: list[tuple[str, Tensor]]) -> _Spec:
        rule = rule_of(group, self.rule)
        watched = {key: group.get(key, ...) for key in STATE_KEYS if RULES[self.rule].is_fused}
        shapes = None
        if rule.has_matrices:
            shapes, watched = matrices.matrices_of(group), watched | matrices.watched_keys(group)
            for name, param in pairs:
                matrices.check_param(name, param, shapes)
        return _Spec(
            checked_name("The parameter group", str(group.get("name") or "")),
            rule.name,
            read_settings(group, self.rule, index),
            self.format_of(group).native(),
            [(checked_name("The parameter", n), p, self._gradient_dtype(p)) for n, p in pairs],
            watched,
            shapes,
        )

    def _gradient_dtype(self, param: Tensor) -> int:
        """The expected dtype of the parameter's gradients, as an index into `FLOATS`."""
        holders = (getattr(param, local_tensors.SHARD, None), param)
        mains = [
            main for one in holders if (main := deferred_work.users_main_grad(one)) is not None
        ]
        summed = (
            None if mains else sum_dtype(param, self._sums_in_fp32, deferred_work.dtype_of(param))
        )
        dtype = (mains[0].dtype if mains else summed or local_tensors.grad_dtype(param)).to_real()
        return local_tensors.FLOATS.index(dtype) if dtype in local_tensors.FLOATS else 0


class _AddedGroups:
    """Tells which new groups the engine need not hear of before its next use.

    That holds for a group that cannot clash with the others, and needs no hook or other rank.
    Many calls of `add_param_group` then cost one regrouping, and not one each.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        """`params` are the parameters that the engine already has."""
        self._ids = set(map(id, params))
        self._device = params[0].device if params and all(map(_is_bare, params)) else None

    def admit(self, group: Group) -> bool:
        params = group["params"]
        if self._device is None or group.get("data_group") is not None:
            return False
        if not all(_is_bare(p) and p.device == self._device for p in params):
            return False
        if not self._ids.isdisjoint(map(id, params)):
            return False
        self._ids.update(map(id, params))
        return True


def _is_bare(param: object) -> bool:
    """Whether `param` is plain: no placement, hook or other library has set an attribute."""
    if not isinstance(param, Tensor) or type(param) not in (Tensor, nn.Parameter):
        return False
    return not vars(param) and deferred_work.dtype_of(param) is None

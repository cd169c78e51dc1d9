"""Keeps the C++ engine in line with an optimizer's `param_groups` and `state`.

Those two are the truth, as in torch. Schedulers and trainers edit both freely.
"""

import logging
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep import _cuda, _deferred, _formats, _groups, _local, _native, _state
from halfstep._groups import Group
from halfstep._layout import distribute
from halfstep._names import Names
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optim.gradients.slot import sum_dtype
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
        self._distributed = False
        self._rule = rule
        self._settings = settings

    def start(self, groups: list[Group], **options: Any) -> None:
        self._norm_type = options.get("norm_type", 2)
        self.engine = _native.Engine(self._specs(groups), rule=self._rule, **options)
        self._remember(groups)

    def _remember(self, groups: list[Group]) -> None:
        self.generation += 1
        self._group_of = _group_numbers(groups)
        self._formats = self._formats_of(groups)

    def _formats_of(self, groups: list[Group]) -> list[_formats.Format]:
        # A wrapped optimizer may have keys of these names for its own ends.
        return [_formats.of({} if self._rule == "external" else group) for group in groups]

    def _format_at(self, index: int) -> _formats.Format:
        return self._formats[self._group_of[index]]

    def on_stream(self) -> _native.Engine:
        if (index := self.engine.cuda_index()) is not None:
            self.engine.set_stream(_cuda.current_stream(index))
        return self.engine

    def sync(self, groups: list[Group], state: State) -> _native.Engine:
        if not self.on_stream().matches(groups, state) or self._formats != self._formats_of(groups):
            self.rebuild(groups, state)
        return self.engine

    def rebuild(self, groups: list[Group], state: State) -> None:
        """Makes the engine step `groups`, and `state` view the engine's memory."""
        to_copy = self.regroup(groups, state)
        self.on_stream().make_state(to_copy)
        params = self.engine.params()
        for index in to_copy:
            live, saved = self.engine.state(index), state[params[index]]
            # No lean format has amsgrad's maximum.
            can_grow = self._rule != "adamw" or self._format_at(index) == _formats.Format()
            if can_grow and _state.has_no_room(live, saved):
                live = self._make_all_moments(index, groups)
            if not self._format_at(index).master_weights:
                saved = {key: value for key, value in saved.items() if key != "master_remainder"}
            state[params[index]] = _state.fill_entry(
                live, saved, self.engine.shard(index), self._rule
            )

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
                _state.check_entry(name, _local.weight_of(param), entry, shard, self._rule)
                to_copy.append(index)
        engine.regroup(specs, previous)
        self._remember(groups)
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
            state.update(
                {
                    params[i]: {**(state.get(params[i]) or {}), **self.engine.state(i)}
                    for i in indices
                }
            )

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
        _groups.check(pair for pairs in named for pair in pairs)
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

"""Keeps the C++ engine in line with an optimizer's `param_groups` and `state`.

Those two are the truth, as in torch. Schedulers and trainers edit both freely.
"""

import bisect
import itertools
import logging
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep import _cuda, _groups, _local, _native, _state
from halfstep._groups import Group
from halfstep._names import Names
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.parallel import Parallel, distribute

State: TypeAlias = MutableMapping[Tensor, Any]
Settings: TypeAlias = Callable[[Mapping[str, Any]], _native.Hyperparameters]
_Spec: TypeAlias = tuple[str, _native.Hyperparameters, list[tuple[str, Tensor]]]

_log = logging.getLogger("halfstep")


class Link:
    def __init__(self, names: Names, rule: str, settings: Settings) -> None:
        self.names = names
        self.placed = False
        """Whether the ranks have looked at the present parameters."""
        self._rule = rule
        self._settings = settings

    def start(self, groups: list[Group], **options: Any) -> None:
        self._norm_type = options.get("norm_type", 2)
        self.engine = _native.Engine(self._specs(groups), rule=self._rule, **options)
        self._sizes = [len(group["params"]) for group in groups]

    def on_stream(self) -> _native.Engine:
        if (index := self.engine.cuda_index()) is not None:
            self.engine.set_stream(_cuda.current_stream(index))
        return self.engine

    def sync(self, groups: list[Group], state: State) -> _native.Engine:
        if not self.on_stream().matches(groups, state):
            self.rebuild(groups, state)
        return self.engine

    def rebuild(self, groups: list[Group], state: State) -> None:
        """Makes the engine step `groups`, and `state` view the engine's memory."""
        to_copy = self.regroup(groups, state)
        self.on_stream().make_state(to_copy)
        params = self.engine.params()
        for index in to_copy:
            live, saved = self.engine.state(index), state[params[index]]
            if _state.has_no_room(live, saved):
                live = self._make_all_moments(index, groups)
            state[params[index]] = _state.fill_entry(live, saved, self.engine.shard(index))

    def _make_all_moments(self, index: int, groups: list[Group]) -> dict[str, Tensor]:
        """A setting that is off for now may be turned on again, and finds its moment as it was."""
        number = bisect.bisect(list(itertools.accumulate(self._sizes)), index)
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
        same = [len(group["params"]) for group in groups] == self._sizes
        for index, (name, param) in enumerate(pair for _, _, pairs in specs for pair in pairs):
            entry, old = state.get(param), engine.index_of(param)
            owned = old is not None and engine.owns(old, entry)
            previous.append(old if owned else None)
            same = same and old == index
            if entry and not owned:
                shard = None if old is None else engine.shard(old)
                _state.check_entry(name, _local.weight_of(param), entry, shard, self._rule)
                to_copy.append(index)
        engine.regroup(specs, previous)
        self._sizes = [len(group["params"]) for group in groups]
        self.placed = self.placed and same
        return to_copy

    def distribute(
        self, parallel: Parallel, groups: list[Group], zero: _native.Zero | None = None
    ) -> None:
        """Collective."""
        distribute(self.on_stream(), parallel, groups, self.names.modules(), zero)
        self.placed = True

    def bind(self, groups: list[Group], state: State) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the weights that a step may write, and the gradients, to be kept alive."""
        self.sync(groups, state)
        while (bound := self.engine.bind()) is None:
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
        named = self.names.of(groups)
        _groups.check(pair for pairs in named for pair in pairs)
        _groups.check_norm_type(self._norm_type, _groups.listed(groups))
        return [
            (str(group.get("name") or ""), self._hyperparameters(index, group), named[index])
            for index, group in enumerate(groups)
        ]

"""The part of an optimizer that keeps the engine and the ranks in line with its groups."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep import (
    _groups,
    _local,
    _native,
    _shards,
    _torch_comm,
)
from halfstep._groups import Group
from halfstep._link import Link, State
from halfstep._names import Names
from halfstep.distributed.ranks import Ranks
from halfstep.errors import ArgumentError, CommunicationError
from halfstep.loss_scale import DynamicLossScale
from halfstep.optim.gradients.gradients import Gradients
from halfstep.optim.model_watch import ModelWatch
from halfstep.parallel import Choice, Parallel, choose, find_ddp, together


class Linked(torch.optim.Optimizer):
    _RULE: str
    # No defaults here: Lightning's proxy subclasses the optimizer, and would see them instead.
    _choice: Choice
    _parallel: Parallel | None
    _options: dict[str, Any]
    _scale: float | DynamicLossScale | None
    _zero: _shards.Shards | None
    _gradients: Gradients

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        """The rule's settings in `group`, checked."""
        raise NotImplementedError

    @property
    def _held(self) -> State:
        """Where the engine's state shows."""
        return self.state

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. The first argument's forms of listing parameters work here too."""
        if not hasattr(self, "_link"):
            return
        self._check_nothing_sent()
        try:
            with together(self._world()):
                group = _groups.complete(param_group, self.defaults)
                waits = self._parallel is None and self._link.put_off(group, self._take_groups)
                if not waits:
                    self._link.regroup([*self.param_groups, group], self._held)
            if not waits:
                self._place([*self.param_groups, group])
        except CommunicationError:
            raise
        except Exception:
            # All ranks are here, and some may have gone further than others.
            self._sync()
            self._place()
            raise
        param_group.update(group)
        self.param_groups.append(param_group)

    def _take_groups(self) -> None:
        self._link.regroup(self.param_groups, self._held)
        self._place()

    def _check_nothing_sent(self) -> None:
        if self._zero is not None:
            with together(self._world()):
                if self._link.engine.holds_gradients():
                    raise ArgumentError(
                        "At ZeRO stage 2, add a group before backward or after the step."
                    )

    def wait(self) -> None:
        """With `overlap_gather`, waits for the weights that are still on their way. It is local."""
        if self._zero is not None:
            self._zero.wait()

    def _start_engine(self, names: Names, zero: Any = None, **log: Any) -> None:
        scale = self._scale._native if isinstance(self._scale, DynamicLossScale) else self._scale
        link = Link(names, self._RULE, self._hyperparameters)
        guard = self._options.get("skip_spikes")
        options = self._options | {"skip_spikes": guard and guard.native()}
        link.start(self.param_groups, loss_scale=scale, **options, **log)
        sums = self._options["sums_in_fp32"]
        under_ddp = sums and find_ddp(names.modules()) is not None
        self._gradients = Gradients(link, sums, under_ddp, watched=bool(guard))
        self._link = link
        self._ranks, self._model_watch = Ranks(link, zero), ModelWatch(link)
        if isinstance(self._scale, DynamicLossScale):
            self._scale._attach(self)
        self._sync()
        self._gradients.refresh()

    def _sync(self) -> _native.Engine:
        return self._link.sync(self.param_groups, self._held)

    def _other_state(self, param: Tensor) -> list[tuple[str, Tensor]]:
        """The tensors of state, shaped like the weight, that the engine does not hold."""
        return []

    def _mark(self) -> dict[str, Any] | None:
        return None if self._zero is None else self._zero.mark()

    def _world(self) -> _native.Communicator:
        parallel = self._parallel
        return _native.Alone() if parallel is None else _torch_comm.connect(parallel.group)

    def _place(self, groups: list[Group] | None = None) -> None:
        """Collective. Has the ranks compare the parameters, which the engine holds already."""
        groups = groups or self.param_groups
        self._parallel = self._parallel or choose(self._choice, _groups.listed(groups), groups)
        if self._parallel is not None:
            (self._zero or self._link).distribute(self._parallel, groups)
            self._ranks.place(self._parallel, groups)
        if self._zero is None or self._parallel is None:
            self._gradients.place(self._parallel is not None, None, ())
        else:
            self._gradients.place(True, self._zero.overlap(self._parallel), self._zero.tied)
        self._link.placed = True

    def _settle(self) -> None:
        """Collective. Follows parameters that were swapped, and sums Partial gradients."""
        link = self._link
        if not (link.placed and link.engine.same_params(self.param_groups)):
            with together(self._world()):
                self._sync()
            self._place()
        _local.sum_partial_gradients(link.engine.indirect_params())

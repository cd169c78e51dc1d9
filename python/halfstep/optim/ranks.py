"""Keeps an optimizer's ranks alike in what its engine does not see: buffers, DDP and Join."""

import hashlib
import json
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel

from halfstep import _native, _params
from halfstep._params import Group
from halfstep._torch import owners
from halfstep._torch.ddp_internals import join_config_of
from halfstep.distributed import communicator, join
from halfstep.distributed.broadcast import Broadcast
from halfstep.distributed.parallel import HOW_TO_AVERAGE, IN_DOUBT, Parallel, choose, span_the_world
from halfstep.distributed.zero.settings import Zero
from halfstep.errors import ArgumentError, StepError
from halfstep.loss_scale import DynamicLossScale
from halfstep.optim.distribution import Distribution
from halfstep.optim.engine import Engine, State
from halfstep.optim.formats import Format
from halfstep.optim.gradients.gradients import Gradients
from halfstep.optim.model_watch import ModelWatch
from halfstep.optim.options import Options


class Ranks:
    """An optimizer's dealings with DDP and Join."""

    def __init__(
        self,
        engine: Engine,
        options: Options,
        distribution: Distribution,
        gradients: Gradients,
        model_watch: ModelWatch,
        zero: int | Zero | None,
    ) -> None:
        settings = zero if isinstance(zero, Zero) else Zero(zero or 0)
        self._engine, self._options, self._distribution = engine, options, distribution
        self._gradients, self._model_watch = gradients, model_watch
        self._under_zero = bool(settings.stage)
        self._broadcast = Broadcast(bool(settings.broadcast_buffers), self._under_zero)
        # None until a step needs them, since DDP may wrap the model after the optimizer is built.
        self._wrappers: list[weakref.ref[DistributedDataParallel]] | None = None
        self._compared = False
        self._seeds_differ = False
        # Each wrapper's latest join settings that were found safe, and the Join that made them.
        self._safe_joins: dict[int, tuple[Any, Collection[Join]]] = {}

    def place(self, parallel: Parallel, groups: list[Group]) -> None:
        """Collective. Sets up the buffer broadcast. Call once the engine knows the layout."""
        self._broadcast.place(parallel, groups, self._engine.names.modules())

    @contextmanager
    def keeping_buffer_sync(self) -> Iterator[None]:
        """For a block whose changes to buffers are undone. DDP's broadcast of them is due again."""
        due = [(ddp, ddp.require_forward_param_sync) for ddp in self.ddp()]
        try:
            yield
        finally:
            for ddp, was_due in due:
                ddp.require_forward_param_sync = was_due

    def ddp(self, search_again: bool = False) -> list[DistributedDataParallel]:
        """The wrappers that average the optimizer's gradients."""
        if search_again or self._wrappers is None or any(ref() is None for ref in self._wrappers):
            found = owners.ddp_around(self._engine.params, self._engine.names.modules())
            self._wrappers = [weakref.ref(ddp) for ddp in found]
        return [ddp for ref in self._wrappers if (ddp := ref()) is not None]

    def before_step(self, groups: list[Group], state: State) -> None:
        """Refuses a step that would hang, or after which the ranks would differ."""
        if self._under_zero or not communicator.several_ranks():
            return
        is_first = self._wrappers is None
        if is_first and not self._depends_on_ddp(groups):
            return
        wrappers = self.ddp()
        if self._options.parallel is None and not self._sees_all_ranks(wrappers):
            wrappers = self._look_closer(groups, state, wrappers, is_first)
        self._gradients.may_have_ddp = bool(wrappers)
        if wrappers and self._distribution.parallel is None and self._gradients.sums_in_fp32:
            raise StepError(HOW_TO_AVERAGE)
        joining = [self._check_join(groups, ddp) for ddp in wrappers]
        is_local = bool(wrappers) and self._distribution.parallel is None
        if is_local and not any(joining) and self._is_comparison_due(groups):
            self._compare(groups, wrappers, StepError)

    def after_step(self) -> None:
        if objection := self._broadcast.after_step(self.ddp):
            self._model_watch.refuse_next_step(objection)

    def _depends_on_ddp(self, groups: list[Group]) -> bool:
        """Whether the step depends on DDP, and so is worth a search of the process for it."""
        return (
            self._decides()
            or self._is_collective()
            or self._gradients.sums_in_fp32
            or self._rounds_stochastically(groups)
            or self._engine.scale_epoch() is not None
        )

    def _look_closer(
        self,
        groups: list[Group],
        state: State,
        wrappers: list[DistributedDataParallel],
        is_first: bool,
    ) -> list[DistributedDataParallel]:
        """Finds the other ranks of a step that is local only by default, or raises if in doubt."""
        if not (self._decides() or self._engine.scale_epoch() is not None):
            return wrappers
        if (
            self._distribution.parallel is None
            and choose(None, _params.listed(groups), groups) is not None
        ):
            # The parameters were sharded or given attributes since the constructor.
            self._engine.rebuild(groups, state)
            self._engine.placed = False
            return []
        if is_first or not span_the_world(wrappers := self.ddp(search_again=True)):
            self._wrappers = None
            self._model_watch.refuse_replaced()  # Sharding may be the real cause.
            raise StepError(IN_DOUBT)
        return wrappers

    # A local step under DDP.

    def _rounds_stochastically(self, groups: list[Group]) -> bool:
        return any(form != Format() for form in map(self._engine.format_of, groups))

    def _is_comparison_due(self, groups: list[Group]) -> bool:
        """Whether to compare the ranks' settings. With exact state the step stays local."""
        return (not self._compared or self._seeds_differ) and self._rounds_stochastically(groups)

    def _compare(
        self, groups: list[Group], wrappers: list[DistributedDataParallel], error: type[Exception]
    ) -> None:
        """Collective over the wrappers' ranks. Raises if formats, loss scales or seeds differ."""
        engine = self._engine
        seed = engine.native.run_state().seed
        seed = (self._options.seed if seed is None else seed) % 2**64
        pairs = zip(groups, map(engine.format_of, groups), strict=True)
        by_id = {id(param): form for group, form in pairs for param in group["params"]}
        self._seeds_differ = False
        for ddp in wrappers:
            formats = {name: by_id[id(p)] for name, p in owners.averaged_by(ddp) if id(p) in by_id}
            rounded = sorted({str(form.as_keys()) for form in formats.values()} - {"{}"})
            keys = " and ".join(rounded) or "exact state"
            own = {
                "weights": _digest(list(formats)),
                "formats": f"{keys} (assignment {_digest(formats)})",
                "seed": seed,
                "loss scale": engine.loss_scale(),
                "rounds": bool(rounded),
            }
            told = _native.gather(communicator.connect(ddp.process_group), json.dumps(own).encode())
            # Under torch's ZeroRedundancyOptimizer, each rank steps other weights.
            firsts: dict[str, tuple[int, dict[str, Any]]] = {}
            for rank, theirs in enumerate(map(json.loads, told)):
                first_rank, first = firsts.setdefault(theirs["weights"], (rank, theirs))
                self._seeds_differ |= first["seed"] != theirs["seed"]
                for key in ("formats", "loss scale", *(["seed"] if first["rounds"] else [])):
                    if first[key] != theirs[key]:
                        raise error(
                            f"Under DDP all ranks need the same {key}, or their weights drift "
                            f"apart, but rank {first_rank} has {first[key]} and rank {rank} has "
                            f"{theirs[key]}. Build and load the optimizer alike on all."
                        )
        self._compared = True

    # Uneven data.

    def _check_join(self, groups: list[Group], ddp: DistributedDataParallel) -> bool:
        """Raises if the step is unsafe under Join. Returns whether ranks may have left already."""
        if not join.lets_ranks_leave(join_config_of(ddp)):
            return False
        config, joins = self._safe_joins.get(id(ddp), (None, ()))
        if config is not join_config_of(ddp) and (joins := join.open_joins(ddp)):
            if self._is_collective():
                raise StepError(join.COLLECTIVE_STEP)
            if self._is_dynamic(True) or self._rounds_stochastically(groups):
                raise StepError(
                    "Under DDP's join(), a rank that has run out of data would fall behind in its "
                    "loss scale or rounding noise. Use torch.distributed.algorithms.Join([ddp, "
                    "optimizer]), which brings it up to date."
                )
        self._safe_joins[id(ddp)] = join_config_of(ddp), joins
        return bool(joins)

    def join_group(self) -> "dist.ProcessGroup":
        wrappers = self.ddp() if self._wrappers else []
        return wrappers[0].process_group if wrappers else communicator.as_group(None)

    def join_hook(self, opt: torch.optim.Optimizer) -> JoinHook:
        self.ddp(search_again=True)
        return join.CatchUp(opt, self.join_group())

    def enter_join(self, groups: list[Group], config: Any) -> None:
        """Collective. Validates a `Join`, which gives `config` to each member in list order."""
        if not config.enable:
            return
        leaves = join.lets_ranks_leave(config)
        if self._is_collective() and (leaves or config.is_first_joinable):
            raise ArgumentError(join.COLLECTIVE_STEP)
        wrappers = self.ddp()
        averaged = {id(param) for ddp in wrappers for _, param in owners.averaged_by(ddp)}
        own = [p for p in self._engine.params if p.requires_grad and id(p) not in averaged]
        if config.is_first_joinable or (leaves and own):
            raise ArgumentError(
                "In Join, list the optimizer after the DDP module that averages all of its "
                "gradients: Join([ddp, optimizer])."
            )
        if leaves:
            if self._is_comparison_due(groups):
                self._compare(groups, wrappers, ArgumentError)
            self._safe_joins = {id(ddp): (join_config_of(ddp), ()) for ddp in wrappers}

    # What the options ask of the ranks.

    def _sees_all_ranks(self, wrappers: list[DistributedDataParallel]) -> bool:
        if self._distribution.parallel is None:
            return span_the_world(wrappers)
        # With accumulate_in_fp32, the step takes its ranks from DDP.
        return (
            communicator.as_group(self._distribution.parallel.group).size() == dist.get_world_size()
        )

    def _decides(self) -> bool:
        """Whether one gradient can change what the step does with the others."""
        skips = bool(self._options.guard)
        return self._options.max_grad_norm is not None or skips or self._is_dynamic(False)

    def _is_collective(self) -> bool:
        return (
            self._distribution.parallel is not None
            or self._options.check_replicas_every is not None
        )

    def _is_dynamic(self, counts_auto: bool) -> bool:
        """Whether the loss scale moves. `counts_auto` asks whether "auto" has turned one on."""
        if self._options.scale is None:
            return counts_auto and self._engine.scale_epoch() is not None
        return isinstance(self._options.scale, DynamicLossScale)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]

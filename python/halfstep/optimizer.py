"""The torch.optim.Optimizer around the C++ step, whatever the update rule."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypedDict, TypeVar, overload

import torch
from torch import Tensor, nn

from halfstep import _dcp, _formats, _grad_scaler, _groups, _local, _sharding, _shards
from halfstep._groups import Group, Models, Params
from halfstep._holdings import Holdings
from halfstep._names import Names
from halfstep._saving import Saving
from halfstep._settings import Settings, choose_scale
from halfstep._values import checked_seed, integer, norm_order, number, optional
from halfstep._watched import Watched, choose_path, choose_period
from halfstep.distributed import sums
from halfstep.distributed.interrupts import Uninterrupted
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError, StepError
from halfstep.health import SpikeGuard, choose_guard
from halfstep.loss_scale import DynamicLossScale
from halfstep.parallel import (
    Choice,
    Parallel,
    check_same,
    choose,
    find_ddp,
    together,
)
from halfstep.report import Report, make_report
from halfstep.zero import Zero, choose_zero

Loss = TypeVar("Loss")


class Keywords(TypedDict, total=False):
    max_grad_norm: float | None
    norm_type: float | str
    clip_per_group: bool
    loss_scale: float | str | DynamicLossScale | None
    max_skipped_steps: int | None
    accumulate_in_fp32: bool
    moments: str
    master_weights: bool
    seed: int
    offload: bool
    parallel: Choice
    zero: int | Zero
    model: Models | None
    skip_spikes: bool | SpikeGuard
    log_path: str | os.PathLike[str] | None
    log_tensors_every: int
    check_replicas_every: int | None


class Optimizer(Settings, Holdings, Saving, Watched):
    """What all of halfstep's optimizers are. They share these arguments.

    Args:
        params: a module, a list of modules, or parameters, named parameters or groups.
        max_grad_norm: clip the gradients to this norm.
        norm_type: any p >= 1, or inf.
        clip_per_group: clip each group by its own norm.
        loss_scale: "auto" is dynamic if any parameter is float16 or the loss comes from float16
            autocast, and else none. Or "dynamic", None, a number, or a DynamicLossScale.
        max_skipped_steps: raise NonFiniteError after this many skips in a row that a lower loss
            scale cannot cure. None never raises.
        accumulate_in_fp32: sum the 16-bit gradients of micro-batches in float32, as each
            parameter's `main_grad`. A step uses the sums up.
        moments: "fp32", or the lean "bf16" or "8bit". A group may have its own.
        master_weights: False updates bfloat16 weights directly. A group may have its own.
        seed: of the noise by which the lean formats round.
        offload: keep the state of GPU parameters in pinned host memory, and update it there.
        parallel: the ranks that step together. None finds out from the parameters, and False
            keeps the step local.
        zero: in place of DDP, 1 shards the state and 2 the gradients too. Or a Zero.
        model: gives the parameters' names when `params` does not.
        skip_spikes: skip a step whose norm is far above recent ones. True, or a SpikeGuard.
        log_path: append each step to this file as JSON Lines, from one rank.
        log_tensors_every: how often the log gets figures for each tensor. 0 is never.
        check_replicas_every: run `check_replicas` after so many steps, and report what it finds.
    """

    # The keys of a group that a checkpoint's manifest has fields for.
    _SETTINGS: tuple[str, ...] = ("lr", "weight_decay", "maximize")
    # With it a GradScaler always calls `step`, and leaves the unscaling to it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Params,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        norm_type: float | str = 2.0,
        clip_per_group: bool = False,
        loss_scale: float | str | DynamicLossScale | None = "auto",
        max_skipped_steps: int | None = 100,
        accumulate_in_fp32: bool = False,
        moments: str = "fp32",
        master_weights: bool = True,
        seed: int = 0,
        offload: bool = False,
        parallel: Choice = None,
        zero: int | Zero = 0,
        model: Models | None = None,
        skip_spikes: bool | SpikeGuard = False,
        log_path: str | os.PathLike[str] | None = None,
        log_tensors_every: int = 100,
        check_replicas_every: int | None = None,
    ) -> None:
        self._zero = None
        groups, modules = _groups.split(params)
        _sharding.follow_fsdp(groups, modules or ([model] if isinstance(model, nn.Module) else []))
        has_zero = bool(zero.stage if isinstance(zero, Zero) else zero)
        if parallel is None and has_zero:
            parallel = Parallel()
        self._choice = parallel
        self._parallel = choose(parallel, _groups.listed(groups), groups)
        if accumulate_in_fp32:
            ddp = find_ddp(_groups.as_modules(model) or modules)
            self._parallel = sums.ranks_for(parallel, self._parallel, ddp)
        with together(self._world()):
            self._hyperparameters(defaults)
            lean = _formats.Format(moments, master_weights)
            lean.native()
            defaults = defaults | lean.as_keys()
            self._options = {
                "max_grad_norm": optional(number, "max_grad_norm", max_grad_norm),
                "norm_type": norm_order(norm_type),
                "clip_per_group": bool(clip_per_group),
                "max_skipped_steps": optional(integer, "max_skipped_steps", max_skipped_steps),
                "seed": checked_seed(seed),
                "offload": bool(offload),
                "sums_in_fp32": bool(accumulate_in_fp32),
                "skip_spikes": choose_guard(skip_spikes),
            }
            log = {
                "log_path": choose_path(log_path, self._parallel),
                "log_tensors_every": integer("log_tensors_every", log_tensors_every),
            }
            check_every = choose_period(check_replicas_every, parallel)
            self._scale = choose_scale(loss_scale)
            modules = _groups.as_modules(model) or modules
            sharding = choose_zero(zero, modules)
            if sharding is not None and self._parallel is None:
                raise ArgumentError("zero needs the other ranks, and parallel=False forbids that.")
            # torch's constructor hands each group to add_param_group.
            super().__init__([{"params": []}], defaults)
            self._complete(groups)
            if self._parallel is None and len(groups) == 1 and not self.param_groups[0]["params"]:
                raise ArgumentError("The optimizer got an empty parameter list.")
            self._start_engine(Names(modules), zero, **log)
        stage = 0 if sharding is None else sharding.stage
        # This comes first, since set-up makes other calls with ZeRO than without.
        check_same(self._world(), [f"zero {stage}", f"check_replicas_every {check_every}"])
        if sharding is not None:
            self._zero = _shards.Shards(sharding, self._link)
        self._place()
        self._start_watching(check_every)
        # As in torch, the caller's dicts are the groups, so later edits through them count.
        for given, group in zip(groups, self.param_groups, strict=True):
            given.update(group)
        self.param_groups = groups
        if any(map(_local.is_dtensor, _groups.listed(groups))):
            _dcp.reserve_run_key(groups)

    def _complete(self, groups: list[Group]) -> None:
        self.param_groups = _groups.complete_all(groups, self.defaults)

    # The step.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scale_loss(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, in float32 or wider."""
        if not isinstance(loss, Tensor):
            raise ArgumentTypeError(f"The loss must be a tensor, not {type(loss).__name__}.")
        if self._scale is None and self._parallel is None and not self._held:
            # "auto" must see a model.half() that came after the constructor.
            self._link.rebuild(self.param_groups, self._held)
        return self._gradients.scale_loss(loss)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Backward of the scaled loss. Takes `retain_graph`, `create_graph` and the like."""
        self.scale_loss(loss).backward(**kwargs)

    @overload
    def step(self, closure: None = None, *, grad_multiplier: float = 1.0) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss], *, grad_multiplier: float = 1.0) -> Loss: ...
    def step(
        self, closure: Callable[[], Loss] | None = None, *, grad_multiplier: float = 1.0
    ) -> Loss | None:
        """Unscales, checks, clips and updates, or skips. `report` tells which.

        `grad_multiplier` acts on the gradients before the norm is taken.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._answer_step(grad_multiplier)
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _answer_step(self, grad_multiplier: float) -> None:
        if not self.state and _dcp.is_priming():
            self._prime()
            return
        with nullcontext() if self._parallel is None else Uninterrupted():
            with _grad_scaler.answering(self):
                self._ranks.before_step(self)
                self._step(grad_multiplier)
            self._ranks.after_step()
        self._check_replicas_if_due()

    def _step(self, grad_multiplier: float) -> None:
        link, threads = self._link, torch.get_num_threads()
        self._settle()
        try:
            multiplier = number("grad_multiplier", grad_multiplier)
            options = _grad_scaler.step_options(self, multiplier, threads)
            weights, _bound = self._bind(by_scaler=_grad_scaler.is_in_charge(self))
            self._model_watch.check(len(weights), always=self._parallel is not None)
            if link.shard_saves is not None:
                link.shard_saves.check(link.engine)
            link.send_hyperparameters(self.param_groups)
            link.expose(link.engine.prepare(options), self._held)
        except Exception as error:
            if self._parallel is None:
                raise
            # The other ranks are waiting. On a GPU, all raise it together two steps on.
            try:
                link.engine.abort_step(str(error), isinstance(error, ValueError | TypeError))
            finally:
                self._gradients.take_back(used=False)
            return
        # All bookkeeping comes first, so that Ctrl-C finds a whole step or none.
        torch.autograd.graph.increment_version(weights)
        if self._zero is not None:
            self._zero.expect(weights)
        refused = False
        try:
            link.engine.step(options)
        except (ArgumentError, StepError, CommunicationError):
            refused = True
            raise
        finally:
            link.expose(link.engine.take_fresh(), self._held)
            self._gradients.take_back(used=not refused)
            self._finish_step(weights, refused)
            link.write_log()

    def _bind(self, by_scaler: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        gradients = partial(self._gradients.hand_over, by_scaler)
        return self._link.bind(self.param_groups, self._held, gradients)

    def _finish_step(self, weights: list[Tensor], refused: bool) -> None:
        if self._zero is not None:
            self._zero.wait_for_uncovered()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. A `main_grad` of the caller's is zeroed in place."""
        self._clear_other_gradients(set_to_none)
        super().zero_grad(set_to_none)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _clear_other_gradients(self, set_to_none: bool) -> None:
        self._gradients.clear(list(_groups.listed(self.param_groups)), set_to_none)

    def grad_norms(self) -> dict[str, float]:
        """The unscaled norm of each parameter's present gradient in the unsplit model."""
        self._settle()
        with together(self._world()):
            _bound = self._bind()
        engine = self._link.engine
        try:
            norms = enumerate(engine.grad_norms(torch.get_num_threads()))
        finally:
            self._gradients.take_back(used=False)
        return {engine.name(index): norm for index, norm in norms if norm is not None}

    @property
    def report(self) -> Report | None:
        """What the last step found and did. None before the first. Waits for a GPU."""
        try:
            values = self._link.on_stream().report()
        finally:
            self._link.write_log()
        return None if values is None else make_report(values)

    # What torch's Join asks of its members.

    def join_hook(self, **kwargs: Any) -> Any:
        """For `Join([ddp, optimizer])`, at whose end all ranks have the same state."""
        return self._ranks.join_hook(self)

    @property
    def join_process_group(self) -> Any:
        return self._ranks.join_group() if torch.distributed.is_initialized() else None

    join_device = torch.device("cpu")  # Join uses only that of its first member, the DDP module.
    _join_config = property(lambda _: None, lambda opt, config: opt._ranks.enter_join(opt, config))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As in DDP: a backward inside only accumulates, and a later one, or the step, sends."""
        before, self._gradients.syncing = self._gradients.syncing, False
        try:
            yield
        finally:
            self._gradients.syncing = before

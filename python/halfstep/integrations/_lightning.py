"""A Lightning callback that fits the trainer to halfstep's optimizers.

Lightning has a class for each precision and each strategy. So that any of them will do, the
callback replaces a few methods on the trainer's own objects for the length of a fit.
"""

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.optimizer import _optimizer_to_device
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy, ParallelStrategy, Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from halfstep.errors import ArgumentError
from halfstep.integrations import _common
from halfstep.optim.optimizer import Optimizer
from halfstep.report import Report

Method = Callable[..., Any]
_SKIPS = "halfstep_skipped_steps"  # The key in a checkpoint.


class LightningCallback(Callback):
    """Makes a Lightning trainer scale, clip, schedule and save halfstep's optimizers correctly.

    Pass it in `lightning.Trainer(callbacks=[...])`, and return a halfstep optimizer from
    `configure_optimizers`. It supports the package `lightning`, not `pytorch_lightning` or Fabric.
    Lightning calls its methods; your code does not need to.

    Args:
        log: The name under which each step's gradient norm is logged, beside `loss_scale` and
            `skipped_steps`. With several optimizers the names end in `_0`, `_1` and so on. `None`
            logs nothing.
    """

    def __init__(self, log: str | None = "grad_norm") -> None:
        self._name = log
        self._undo = ExitStack()
        self._clipping: dict[Optimizer, _common.Clipping] = {}
        self._reports: dict[Optimizer, Report] = {}  # The reports of this batch's steps.
        self._had_backward = False
        self._loss = _common.StepLoss()
        self._skips: Counter[int] = Counter()  # By the optimizer's index.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Adds the count of skipped steps to the checkpoint."""
        checkpoint[_SKIPS] = dict(self._skips)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Restores the count of skipped steps."""
        self._skips = Counter(checkpoint.get(_SKIPS, {}))

    # Set-up.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Attaches the callback to the trainer's strategy for a fit."""
        if stage != "fit":
            return
        if sum(isinstance(callback, LightningCallback) for callback in trainer.callbacks) > 1:
            raise ArgumentError("The trainer has two LightningCallbacks. Give it one.")
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise ArgumentError(
                "DeepSpeed does the optimizer's work itself. Use strategy='ddp', and shard with "
                "zero=1 or zero=2."
            )
        self._leave()
        # A Tuner trains within its own `on_fit_start`, which comes before this callback's.
        self._intercept(trainer.strategy, "setup", self._set_up_strategy)

    def _set_up_strategy(self, set_up: Method, trainer: Any) -> None:
        set_up(trainer)
        if _common.halfstep_ones(trainer.optimizers):
            self._attach(trainer, trainer.lightning_module)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Checks that the module has a halfstep optimizer."""
        ours = _common.halfstep_ones(trainer.optimizers)
        if not ours:
            raise ArgumentError(
                "configure_optimizers returned no optimizer of halfstep's. Return one such as "
                "halfstep.AdamW(self), or halfstep.wrap(optimizer)."
            )
        if ours != list(self._clipping):  # An earlier callback has replaced them.
            self._leave()
            self._attach(trainer, pl_module)

    def _attach(self, trainer: Any, pl_module: Any) -> None:
        strategy, plugin = trainer.strategy, trainer.precision_plugin
        ours = _common.halfstep_ones(trainer.optimizers)
        scaler = getattr(plugin, "scaler", None)
        if _common.replaces_scaler(trainer.optimizers) and scaler is not None:
            self._set(plugin, "scaler", None)
        if _common.replaces_ddp(trainer.optimizers, pl_module):
            self._take_over_from_ddp(strategy, pl_module)
        self._clipping = {opt: _common.Clipping(opt) for opt in ours}
        self._intercept(strategy, "load_optimizer_state_dict", partial(_load_in_place, strategy))
        self._intercept(plugin, "backward", self._backward)
        self._intercept(plugin, "clip_gradients", partial(self._clip, pl_module))
        self._intercept(plugin, "optimizer_step", self._step)
        self._intercept(trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._schedule)

    def _take_over_from_ddp(self, strategy: Any, module: Any) -> None:
        if isinstance(strategy.model, DistributedDataParallel):
            strategy.model = module
            gc.collect()  # DDP's buckets are as large as the gradients.
        elif strategy.world_size > 1:
            raise ArgumentError(f"zero needs strategy='ddp', not {type(strategy).__name__}.")
        if isinstance(strategy, ParallelStrategy):
            accumulating = partial(_common.accumulating, strategy.optimizers)
            self._set(strategy, "block_backward_sync", accumulating)
        # This override is not undone, since checkpoints are also saved after the fit.
        strategy.optimizer_state = partial(_whole_state, strategy)

    def _intercept(self, owner: Any, name: str, method: Method) -> None:
        """Replaces `owner.name` by `method`, which gets the original as its first argument."""
        self._set(owner, name, partial(method, getattr(owner, name)))

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.enter_context(_common.replaced(owner, name, value))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Waits for background work, and puts a schedule-free optimizer in evaluation mode."""
        for opt in self._clipping:
            opt.wait()
        _common.set_mode(trainer.optimizers, training=False)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Puts a schedule-free optimizer in evaluation mode."""
        _common.set_mode(trainer.optimizers, training=False)

    on_test_start = on_predict_start = on_validation_start

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Detaches the callback from the trainer after a fit."""
        if stage == "fit":
            self._leave()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Detaches the callback from the trainer after an error."""
        self._leave()

    def _leave(self) -> None:
        self._undo.close()
        self._clipping, self._reports, self._had_backward = {}, {}, False
        self._loss = _common.StepLoss()

    # The step.

    def _backward(
        self, backward: Method, loss: Tensor, model: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._had_backward = True
        self._loss.add(loss, self._clipping)
        # A module's own `backward` may call opt.backward. If it should and does not, the step says.
        by_module = is_overridden("backward", model, LightningModule)
        if not by_module and not _has_scaler(model):
            for opt in self._clipping:  # With several optimizers, none has a scale.
                loss = opt.scale_loss(loss)
        backward(loss, model, *args, **kwargs)

    def _clip(
        self,
        module: Any,
        clip: Method,
        optimizer: Any,
        clip_val: float = 0.0,
        gradient_clip_algorithm: Any = "norm",
    ) -> None:
        opt = _common.innermost(optimizer)
        if not (opt in self._clipping and clip_val > 0 and gradient_clip_algorithm == "norm"):
            clip(optimizer, clip_val, gradient_clip_algorithm)
        elif module.automatic_optimization and not is_overridden(
            "configure_gradient_clipping", module, LightningModule
        ):
            self._clipping[opt].request(clip_val, "gradient_clip_val")
        else:  # The module's own code may go on to read or edit the gradients.
            scaler = getattr(module.trainer.precision_plugin, "scaler", None)
            self._clipping[opt].apply(clip_val, "gradient_clip_val", scaler)

    def _step(self, step: Method, opt: Any, model: Any, closure: Method, **kwargs: Any) -> Any:
        if opt not in self._clipping:
            return step(opt, model=model, closure=closure, **kwargs)

        def whole_closure() -> Any:
            loss = closure()
            if model.automatic_optimization and not self._had_backward and not _has_scaler(model):
                # `training_step` returned None, which is no reason to miss the scale.
                opt.scale_loss(torch.zeros(()))
                self._loss = _common.StepLoss()
            return loss

        before = opt.report
        try:
            result = step(opt, model=model, closure=whole_closure, **kwargs)
        finally:
            self._had_backward = False
            self._clipping[opt].end()
        # With a GradScaler and no loss, Lightning takes no step.
        if (report := opt.report) is not None and (before is None or report.step != before.step):
            self._reports[opt] = report
            self._skips[model.trainer.optimizers.index(opt)] += report.skipped
            self._loss.log(opt)
        return result

    def _schedule(self, update: Method, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not any(report.skipped for report in self._reports.values()):
            update(interval, update_plateau_schedulers)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """Puts a schedule-free optimizer in training mode."""
        _common.set_mode(trainer.optimizers, training=True)
        self._reports = {}

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        """Logs the gradient norm, the loss scale and the count of skipped steps."""
        for index, opt in enumerate(trainer.optimizers):
            if self._name is not None and opt in self._reports:
                report = self._reports[opt]
                suffix = "" if len(trainer.optimizers) == 1 else f"_{index}"
                pl_module.log(self._name + suffix, report.grad_norm)
                pl_module.log(f"loss_scale{suffix}", report.loss_scale)
                pl_module.log(f"skipped_steps{suffix}", float(self._skips[index]))


def _has_scaler(module: Any) -> bool:
    return _common.is_on(getattr(module.trainer.precision_plugin, "scaler", None))


def _load_in_place(strategy: Any, load: Method, checkpoint: Any) -> None:
    """Loads the optimizers. Lightning would then move their state to the GPU, even if offloaded."""
    if type(strategy).load_optimizer_state_dict is not Strategy.load_optimizer_state_dict:
        load(checkpoint)  # Such as FSDP's, which has its own way.
        return
    for optimizer, saved in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False):
        optimizer.load_state_dict(saved)
        if not _common.halfstep_ones([optimizer]):
            _optimizer_to_device(optimizer, strategy.root_device)


def _whole_state(strategy: Any, optimizer: Any) -> Any:
    """The unsharded state dict. All ranks call this, and rank 0 writes the result."""
    for opt in filter(_common.zero_stage, _common.halfstep_ones([optimizer])):
        return opt.consolidated_state_dict(rank=0)
    return type(strategy).optimizer_state(strategy, optimizer)

"""Accelerate's Accelerator, for halfstep's optimizers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

from halfstep import _params
from halfstep._values import norm_order
from halfstep.distributed import communicator
from halfstep.distributed.parallel import find_ddp
from halfstep.errors import ArgumentError
from halfstep.integrations import _common, _fsdp_files
from halfstep.optim import dcp
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.wrap.wrapped import Wrapped

_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


class PreparedOptimizer(AcceleratedOptimizer):
    """What `Accelerator.prepare` returns for a halfstep optimizer. It forwards its members."""

    optimizer: Optimizer
    clipping: _common.Clipping
    loss: _common.StepLoss
    skipped_steps = 0
    # The dict that `state_dict` returns while a checkpoint is being written.
    whole_state: dict[str, Any] | None = None

    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        try:
            super().step(closure)
        finally:
            self.clipping.end()
        report = self.optimizer.report
        self._is_overflow = report is not None and report.skipped
        self.skipped_steps += self._is_overflow
        self.loss.log(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        return self.whole_state or self.optimizer.state_dict()

    @property
    def max_grad_norm(self) -> float | None:
        return self.optimizer.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        self.clipping.end()
        self.optimizer.max_grad_norm = norm

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` that supports halfstep's optimizers, with the same arguments.

    A prepared halfstep optimizer keeps `report` and its other members, and `halfstep.save` accepts
    it. Other optimizers work as they do in Accelerate.
    """

    scaler: Any
    # The optimizers of a `prepare` in progress, which may come after their model.
    _arriving: tuple[Any, ...] = ()
    # The ids of the parameters that DDP averages.
    _under_ddp: frozenset[int] = frozenset()
    _loss: _common.StepLoss | None = None
    _keeps_narrow_shards = False
    only_halfstep = False
    """A promise that halfstep will step all weights, even of a model that is prepared alone."""

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Prepares as in Accelerate. A model whose optimizer has `zero` gets no DDP wrapper.

        With ZeRO or FSDP2, pass the model and the optimizer to the same call.
        """
        arriving = tuple(arg for arg in args if isinstance(arg, torch.optim.Optimizer))
        self._check(arriving)
        self._arriving = arriving
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            self._arriving = ()
        for opt in self._prepared():
            opt.optimizer._follow_device(not self.is_fsdp2)  # The model may be on its GPU now.
        for sharded in _common.halfstep_ones(arriving) if self.is_fsdp2 else ():
            self._follow_shards(sharded)
        return prepared

    # FSDP2.

    def _prepare_fsdp2(self, *args: Any) -> Any:
        """Accelerate widens 16-bit shards to serve as master weights, and halfstep has its own."""
        models = (arg for arg in args if isinstance(arg, nn.Module))
        trained = [param for model in models for param in model.parameters() if param.requires_grad]
        held = {
            key for opt in _common.halfstep_ones(self._arriving) for key in _common.trained_by(opt)
        }
        narrow = _NARROW.get(self.mixed_precision)
        # FSDP needs one dtype, so a model that has several is still widened.
        self._keeps_narrow_shards = all(
            param.dtype == narrow and (self.only_halfstep or id(param) in held) for param in trained
        )
        del trained  # Sharding is to free them.
        try:
            return super()._prepare_fsdp2(*args)
        finally:
            self._keeps_narrow_shards = False

    @property
    def mixed_precision(self) -> str:
        """The mixed-precision mode, as in Accelerate."""
        # The widening has no switch but this. FSDP's own policy is set by now.
        return "no" if self._keeps_narrow_shards else str(super().mixed_precision)

    def _follow_shards(self, opt: Optimizer) -> None:
        """Has `opt` take the shards that are now in its groups, and let go of the whole weights."""
        communicator.note_device(_params.listed(opt.param_groups))
        opt._follow_groups()
        dcp.reserve_run_key(opt.param_groups)
        lacks_scaler = self.mixed_precision == "fp16" and not _common.is_on(self.scaler)
        if lacks_scaler and opt._options.scale is None:
            # The weights that called for a scale may have been widened.
            opt._engine.native.expect_float16()
            opt._engine.note_scale()

    def sums_in_fp32(self) -> bool:
        """Returns whether a prepared optimizer has `accumulate_in_fp32=True`."""
        return any(opt.optimizer._options.sums_in_fp32 for opt in self._prepared())

    # DDP, ZeRO and the optimizers.

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Prepares a model as in Accelerate, but leaves out DDP if its optimizer has `zero`."""
        under_zero = _common.replaces_ddp([*self._optimizers, *self._arriving], model)
        if not (under_zero or evaluation_mode) and self._lacks_ddp(model):
            # Accelerate never wraps a model twice, even if the first time was for an evaluation.
            self.unwrap_model(model, keep_fp32_wrapper=False)
            model._is_accelerate_prepared = False  # type: ignore[assignment]
        # Evaluation mode does all but wrap the model.
        prepared = super().prepare_model(model, device_placement, evaluation_mode or under_zero)
        if find_ddp([prepared]) is not None:
            self._under_ddp |= set(map(id, model.parameters()))
        return prepared

    def _lacks_ddp(self, model: nn.Module) -> bool:
        """Whether `model` counts as prepared, and yet nothing would average its gradients."""
        is_for_ddp = self.distributed_type.value.startswith("MULTI_")
        is_prepared = getattr(model, "_is_accelerate_prepared", False)
        return bool(is_for_ddp and is_prepared and find_ddp([model]) is None)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Prepares an optimizer. If it has a loss scale, Accelerate's `GradScaler` is disabled."""
        if self._check([optimizer]) and _common.is_on(self.scaler):
            self.scaler = torch.amp.GradScaler(enabled=False)
        if isinstance(optimizer, PreparedOptimizer):
            if optimizer not in self._optimizers:
                self._optimizers.append(optimizer)
            return optimizer
        if isinstance(optimizer, Optimizer):
            optimizer._follow_device()
            # Fused state follows its weights. Accelerate would move even offloaded state.
            device_placement = device_placement if isinstance(optimizer, Wrapped) else False
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if isinstance(prepared.optimizer, Optimizer):
            prepared.__class__ = PreparedOptimizer
            prepared.clipping = _common.Clipping(prepared.optimizer)
            prepared.loss = self._loss = self._loss or _common.StepLoss()
        return prepared

    def _check(self, arriving: Iterable[Any]) -> bool:
        """Validates the optimizers. Returns whether halfstep's loss scale replaces the scaler."""
        optimizers = list(dict.fromkeys(map(_common.innermost, [*self._optimizers, *arriving])))
        for opt in _common.halfstep_ones(optimizers):
            kind = self.distributed_type.value
            if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (
                kind == "FSDP" and _common.zero_stage(opt)
            ):
                raise ArgumentError(
                    f"Accelerate is set up for {kind}, which does this optimizer's work itself. "
                    "Launch it as for DDP, and shard with zero=1 or zero=2."
                )
            choice = opt._options.parallel
            if kind == "FSDP" and (choice is False or getattr(choice, "data", None) is not None):
                raise ArgumentError(
                    "FSDP averages the gradients and shards them. Give the optimizer "
                    "parallel=halfstep.Parallel(), with no data group."
                )
            if _common.zero_stage(opt) and not _common.trained_by(opt).isdisjoint(self._under_ddp):
                raise ArgumentError(
                    "zero takes the place of DDP, which has already wrapped the model. Give the "
                    "model and the optimizer to one call of prepare."
                )
        return _common.replaces_scaler(optimizers)

    def _prepared(self) -> list[PreparedOptimizer]:
        return [opt for opt in self._optimizers if isinstance(opt, PreparedOptimizer)]

    def free_memory(self, *objects: Any) -> Any:
        """Releases the prepared objects, as in Accelerate."""
        self._under_ddp, self._loss = frozenset(), None
        return super().free_memory(*objects)

    # The step.

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Runs backward on the loss, times the loss scale and divided by the accumulation steps."""
        if self._loss is not None:
            optimizers = (prepared.optimizer for prepared in self._prepared())
            self._loss.add(loss, optimizers, self.gradient_accumulation_steps)
        if not _common.is_on(self.scaler):
            # Among several optimizers, none has a scale.
            for prepared in self._prepared():
                loss = prepared.optimizer.scale_loss(loss)
        super().backward(loss, **kwargs)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Defers gradient communication inside the block, under DDP, FSDP and ZeRO stage 1.

        ZeRO stage 2, and FSDP2 with `accumulate_in_fp32`, still reduce after every micro-batch.
        """
        # FSDP2 would sum the micro-batches in 16 bits, before halfstep gets any.
        sends = self.is_fsdp2 and self.sums_in_fp32()
        with (
            nullcontext() if sends else super().no_sync(model),
            _common.accumulating(self._optimizers),
        ):
            yield

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Any:
        """Clips the gradients to `max_norm`, and returns their unscaled norm before clipping.

        `p.grad` shows the clipped values afterwards. The call costs an extra read of the gradients,
        which setting the optimizer's `max_grad_norm` instead avoids.

        Raises:
            ArgumentError: `parameters` are not all the parameters of one optimizer, or `norm_type`
                or `max_norm` conflicts with that optimizer's own setting.
        """
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        prepared = self._owner_of(params)
        if prepared is None:
            return super().clip_grad_norm_(params, max_norm, norm_type)
        opt, order = prepared.optimizer, norm_order(norm_type)
        if order != opt._options.norm_type:
            raise ArgumentError(
                f"clip_grad_norm_ got norm_type={order}, and the optimizer has "
                f"norm_type={opt._options.norm_type}. Give both the same."
            )
        total = prepared.clipping.apply(max_norm, "clip_grad_norm_'s max_norm", self.scaler)
        return torch.tensor(total, dtype=torch.float32, device=self.device)

    def _owner_of(self, params: list[Tensor]) -> PreparedOptimizer | None:
        given = set(map(id, params))
        owners = [opt for opt in self._optimizers if not given.isdisjoint(_common.trained_by(opt))]
        ours = [opt for opt in owners if isinstance(opt, PreparedOptimizer)]
        if not ours:
            return None
        if len(owners) > 1 or not given >= _common.trained_by(ours[0]):
            raise ArgumentError(
                "halfstep clips in the step, so clip_grad_norm_ needs all parameters of one "
                "optimizer and none of another. For parts of one, give it clip_per_group=True. "
                "For one norm over several, join them with halfstep.wrap."
            )
        return ours[0]

    # Checkpoints.

    @contextmanager
    def consolidating(self, on_each_node: bool) -> Iterator[None]:
        """Makes `state_dict()` of a ZeRO optimizer return the unsharded state inside the block.

        All ranks must enter it. Rank 0 gets the state, or every rank if `on_each_node` is true.
        """
        sharded = [opt for opt in self._prepared() if _common.zero_stage(opt.optimizer)]
        try:
            for opt in sharded:
                opt.whole_state = opt.optimizer.consolidated_state_dict(None if on_each_node else 0)
            yield
        finally:
            for opt in sharded:
                opt.whole_state = None

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Saves as in Accelerate. Under ZeRO all ranks must call it, and any number can load it."""
        with self.consolidating(self.project_configuration.save_on_each_node):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        """Loads as in Accelerate, but reads the optimizer's state into host memory by default."""
        if not self._prepared():
            return super().load_state(*args, **kwargs)
        # halfstep copies its part into place. A GPU may have no room for the whole.
        kwargs.setdefault("map_location", "cpu")
        loader = _fsdp_files.load_optimizer
        with _common.replaced(accelerate.accelerator, "load_fsdp_optimizer", loader):
            return super().load_state(*args, **kwargs)

    def end_training(self) -> None:
        """Waits for the optimizers' background work, then ends training as in Accelerate."""
        for prepared in self._prepared():
            prepared.optimizer.wait()
        super().end_training()

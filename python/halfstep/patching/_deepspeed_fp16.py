"""DeepSpeed's FP16_Optimizer. Its step widens the gradients inline, so all of it is replaced."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from halfstep import ops
from halfstep.patching._patch import Patch, Unfit, need, need_kernels, need_nothing_new

_USED = (
    "fp16_groups",
    "fp32_groups_flat",
    "fused_adam_legacy",
    "has_moe_layers",
    "loss_scale_config",
    "mpu",
    "norm_type",
    "optimizer",
    "overflow",
    "overflow_checker",
    "timers",
    "unscale_and_clip_grads",
    "_global_grad_norm",
    "_require_avoid_recompute_norm",
    "_skip_invalid_grad_norm",
    "_update_scale",
)
# DeepSpeed builds its masks at its own first step, whenever that comes.
_NOT_NEEDED = (
    "flatten_grad_norm_mask_list",
    "has_executed_step",
    "param_groups",
    "step",
    "step_fused_adam",
    "_get_norm_mask_idx",
)
_FROM_MODULE = (
    "STEP_TIMERS",
    "bwc_tensor_model_parallel_rank",
    "get_flattened_grad_norm",
    "get_norm_with_moe_layers",
    "is_invalid_grad_norm",
    "is_moe_param_group",
)


class Fp16Patch(Patch):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        need(optimizer, _USED)
        need(optimizer.overflow_checker, ["has_overflow"], "its overflow_checker")
        need(optimizer.loss_scale_config, ["cur_scale", "use_grad_scaling"], "its loss scale")
        need(self.module, _FROM_MODULE, "its module")
        need_nothing_new(optimizer, ["step"], _USED + _NOT_NEEDED)
        if optimizer.fused_adam_legacy:
            raise Unfit("with fused_adam_legacy, the inner optimizer unscales and clips")
        if optimizer.norm_type != 2:
            raise Unfit(f"its norm_type is {optimizer.norm_type}, not 2")
        need_kernels(weight for group in optimizer.fp16_groups for weight in group)

    def step(self, closure: object = None) -> bool:
        """Steps, and returns whether it skipped. DeepSpeed ignores a closure too."""
        opt = self.opt
        with self._timed("overflow_check"):
            weights = [w for group in opt.fp16_groups for w in group if w.grad is not None]
            norms = ops.total_norm([weight.grad for weight in weights], per_tensor=True)
            opt.overflow = opt.overflow_checker.has_overflow([SimpleNamespace(grad=norms)])
        if opt.overflow:
            return bool(opt._skip_invalid_grad_norm())
        with self._timed("compute_norm"):
            norm = self._global_norm(dict(zip(weights, norms.tolist(), strict=True)))
        if self.module.is_invalid_grad_norm(norm):
            return bool(opt._skip_invalid_grad_norm())
        # In DeepSpeed's order: on a step that grows the scale, it divides by the new one.
        if opt.loss_scale_config.use_grad_scaling:
            opt._update_scale(False)
        opt._global_grad_norm = norm / opt.loss_scale_config.cur_scale
        with self._timed("unscale_and_clip"):
            self._give_gradients(1 / opt.unscale_and_clip_grads([], norm, apply_scale=False))
        with self._timed("basic_step"):
            opt.optimizer.step()
        with self._timed("update_fp16"):
            self._copy_back()
        if opt.timers:
            opt.timers.log(self.module.STEP_TIMERS)
        return False

    def _global_norm(self, norms: dict[Tensor, float]) -> float:
        """The scaled global norm. DeepSpeed gets each set of gradients as its local norm."""
        opt, module = self.opt, self.module
        tensor_rank = module.bwc_tensor_model_parallel_rank(opt.mpu)
        dense: list[float] = []
        experts: dict[str, list[float]] = {}
        for weights, group in zip(opt.fp16_groups, opt.optimizer.param_groups, strict=True):
            if opt.has_moe_layers and module.is_moe_param_group(group):
                experts.setdefault(group["name"], []).extend(norms.get(w, 0.0) for w in weights)
            else:
                counted = (
                    w for w in weights if not opt._require_avoid_recompute_norm(w, tensor_rank)
                )
                dense.extend(norms.get(w, 0.0) for w in counted)

        def as_one(parts: list[float]) -> Tensor:
            device = opt.fp32_groups_flat[0].device
            return torch.tensor([math.hypot(*parts)], dtype=torch.float64, device=device)

        norm = module.get_flattened_grad_norm([SimpleNamespace(grad=as_one(dense))], mpu=opt.mpu)
        if opt.has_moe_layers:
            tensors = {name: [as_one(parts)] for name, parts in experts.items()}
            norm = module.get_norm_with_moe_layers(norm, mpu=opt.mpu, expert_tensors=tensors)
        return float(norm)

    def _give_gradients(self, factor: float) -> None:
        for index, (weights, master) in enumerate(self._groups()):
            master.grad = self.memory_like(master, index)
            targets, sources = [], []
            for weight, view in zip(weights, ops.unflatten(master.grad, weights), strict=True):
                if weight.grad is None:
                    view.zero_()
                else:
                    targets.append(view)
                    sources.append(weight.grad)
                weight.grad = None
            ops.copy_(targets, sources, factor)

    def _copy_back(self) -> None:
        for weights, master in self._groups():
            master.grad = None
            for weight, view in zip(weights, ops.unflatten(master.data, weights), strict=True):
                weight.data.copy_(view)

    def _groups(self) -> Iterator[tuple[list[Tensor], Tensor]]:
        return zip(self.opt.fp16_groups, self.opt.fp32_groups_flat, strict=True)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        timers = self.opt.timers
        if timers:
            timers(name).start()
        yield
        if timers:
            timers(name).stop()

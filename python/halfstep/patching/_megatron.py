"""Megatron's float16 optimizer, alone or chained.

Only `step` is replaced. Between `prepare_grads` and clipping Megatron's gradients are unscaled, and
callers of those methods rely on it, whereas here one pass does both.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import ops
from halfstep.patching._patch import (
    Patch,
    Unfit,
    class_name,
    need,
    need_kernels,
    need_nothing_new,
    need_originals,
)

FLOAT16 = "megatron.core.optimizer.optimizer.Float16OptimizerWithFloat16Params"
CHAINED = "megatron.core.optimizer.optimizer.ChainedOptimizer"

_SETTINGS = ("barrier_with_L1_time", "clip_grad", "log_num_zeros_in_grad", "timers")
_DECOUPLED = "use_precision_aware_optimizer_no_fp8_or_ds_fp8"
_USED = ("config", "count_zeros", "get_grad_stats_parallel_group", "step_with_ready_grads")
_USED_OF_CHAIN = ("chained_optimizers", "grads_states_parallel_group_is_shared")
_USED_OF_MEMBER = (
    "get_loss_scale",
    "get_main_grads_for_grad_norm",
    "get_parameters",
    "grad_scaler",
    "is_stub_optimizer",
)
_GROUPS = ("float16_groups", "fp32_from_float16_groups", "fp32_from_fp32_groups")
_BYPASSED_OF_CHAIN = ("prepare_grads", "get_grad_norm")
_BYPASSED = (
    *_BYPASSED_OF_CHAIN,
    "clip_grad_norm",
    "_collect_main_grad_data_for_unscaling",
    "_copy_model_grads_to_main_grads",
    "_unscale_main_grads_and_check_for_nan",
)
_KNOWN = {*_SETTINGS, *_USED, *_USED_OF_CHAIN, *_USED_OF_MEMBER, *_GROUPS, *_BYPASSED}
_KNOWN |= {_DECOUPLED, "found_inf"}


class MegatronPatch(Patch):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._chained = class_name(optimizer) == CHAINED
        if self._chained:
            need(optimizer, _USED_OF_CHAIN)
            if not optimizer.chained_optimizers:
                raise Unfit("the chain is empty")
            _check_class(optimizer, _BYPASSED_OF_CHAIN)
        for index, member in enumerate(self._members()):
            try:
                _check_member(member)
            except Unfit as reason:
                where = f"in member {index} of the chain, " if self._chained else ""
                raise Unfit(f"{where}{reason}") from None
        need(self.module, ["get_grad_norm_fp32"], "its module")

    @torch.no_grad()
    def step(self) -> tuple[bool, float | None, float | None]:
        """Steps. Returns whether it did, the norm, and the count of zeros."""
        opt = self.opt
        parts = [_Gradients(member, self) for member in self._members()]
        if any(part.overflow for part in parts):
            for part in parts:
                part.finish(None)
            return False, None, None
        # A chain has no timers here, always takes the norm, and has another count for none.
        with _timed(opt, "optimizer-clip-main-grad", not self._chained):
            norm = self._global_norm(parts) if self._chained or opt.config.clip_grad > 0 else 0.0
            for part in parts:
                part.finish(norm)
        zeros = None if self._chained else 0
        with _timed(opt, "optimizer-count-zeros", not self._chained):
            if opt.config.log_num_zeros_in_grad:
                zeros = opt.count_zeros()
        return opt.step_with_ready_grads(), norm, zeros

    def _members(self) -> list[Any]:
        return list(self.opt.chained_optimizers) if self._chained else [self.opt]

    def _global_norm(self, parts: list["_Gradients"]) -> float:
        def over_ranks(sharing: list[_Gradients]) -> float:
            group = sharing[0].opt.get_grad_stats_parallel_group()
            local = [part.local_norm() for part in sharing]
            return float(self.module.get_grad_norm_fp32(local, grad_stats_parallel_group=group))

        if len(parts) == 1 or self.opt.grads_states_parallel_group_is_shared():
            return over_ranks(parts)
        return math.sqrt(sum(over_ranks([part]) ** 2 for part in parts))


class _Gradients:
    """One optimizer's gradients in one step. Until `finish`, a master's `grad` is unfilled."""

    def __init__(self, opt: Any, patch: Patch) -> None:
        self.opt = opt
        self._pairs: list[tuple[Tensor, Tensor]] = []  # The master's gradient, and its source.
        self._unscale = 1.0
        self.overflow = False
        with _timed(opt, "optimizer-copy-to-main-grad"):
            for weight, master in _weights_and_masters(opt):
                # With no new gradient, Megatron goes on with what the master still has.
                sources = (getattr(weight, "main_grad", None), weight.grad, master.grad)
                source = next((tensor for tensor in sources if tensor is not None), None)
                if source is not None:
                    wide = source.dtype == master.dtype
                    master.grad = source if wide else patch.memory_like(master, master)
                    self._pairs.append((master.grad, source))
        if opt.grad_scaler:
            with _timed(opt, "optimizer-unscale-and-check-inf"):
                self._unscale = float(opt.grad_scaler.inv_scale)
                opt.found_inf.fill_(not all(map(math.isfinite, self._norms)))
                group = opt.get_grad_stats_parallel_group()
                dist.all_reduce(opt.found_inf, dist.ReduceOp.MAX, group)
                self.overflow = bool(opt.found_inf.item())
            opt.grad_scaler.update(self.overflow)

    @cached_property
    def _norms(self) -> list[float]:
        return ops.total_norm([source for _, source in self._pairs], per_tensor=True).tolist()

    def local_norm(self) -> Tensor:
        """The unscaled norm of the gradients that Megatron counts on this rank."""
        counted = set(self.opt.get_main_grads_for_grad_norm())
        pairs = zip(self._pairs, self._norms, strict=True)
        total = math.hypot(*(norm for (target, _), norm in pairs if target in counted))
        device = self.opt.get_loss_scale().device
        return torch.tensor([total * self._unscale], dtype=torch.float64, device=device).float()

    def finish(self, norm: float | None) -> None:
        """Widens and unscales, and clips if given the global norm."""
        factor, limit = self._unscale, self.opt.config.clip_grad
        if norm is not None and 0 < limit < norm + 1e-6:
            factor *= limit / (norm + 1e-6)
        pairs = [pair for pair in self._pairs if factor != 1 or pair[0] is not pair[1]]
        ops.copy_([target for target, _ in pairs], [source for _, source in pairs], factor)
        for weight, master in _weights_and_masters(self.opt):
            if weight is not master:
                weight.grad = None


def _weights_and_masters(opt: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if opt.is_stub_optimizer:
        return
    for weights, masters, own in zip(*(getattr(opt, name) for name in _GROUPS), strict=True):
        yield from zip(weights + own, masters + own, strict=True)


def _check_class(opt: Any, bypassed: tuple[str, ...]) -> None:
    need(opt, _USED)
    need(opt.config, (*_SETTINGS, _DECOUPLED), "its config")
    need_originals(opt, bypassed)
    need_nothing_new(opt, ("step", *bypassed), _KNOWN, opt.config)


def _check_member(opt: Any) -> None:
    if class_name(opt) != FLOAT16:
        raise Unfit(f"the class is {class_name(opt)}")
    need(opt, _USED_OF_MEMBER)
    need(opt, () if opt.is_stub_optimizer else _GROUPS)
    need(opt, ["found_inf"] if opt.grad_scaler else ())
    _check_class(opt, _BYPASSED)
    if getattr(opt.config, _DECOUPLED):
        raise Unfit("with use_precision_aware_optimizer, the inner optimizer holds the masters")
    tensors = [tensor for pair in _weights_and_masters(opt) for tensor in pair]
    if any(getattr(tensor, "__fsdp_param__", False) for tensor in tensors):
        raise Unfit("Megatron's FSDP shards its parameters")
    if {param for param in opt.get_parameters() if param.requires_grad} - set(tensors):
        raise Unfit("its inner optimizer has parameters that were added after it was built")
    need_kernels(tensors)


@contextmanager
def _timed(opt: Any, name: str, wanted: bool = True) -> Iterator[None]:
    timers = opt.config.timers if wanted else None
    if timers is not None:
        timers(name, log_level=1).start(barrier=opt.config.barrier_with_L1_time)
    yield
    if timers is not None:
        timers(name).stop()

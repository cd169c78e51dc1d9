"""DeepSpeed's ZeRO-1/2. Its own step runs, with the methods that read gradients replaced."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep import ops
from halfstep.patching._patch import Patch, Unfit, names_in, need, need_kernels

_USED = (
    "averaged_gradients",
    "bit16_groups",
    "cpu_offload",
    "has_overflow",
    "single_partition_of_fp32_groups",
)
_CALLS = {
    "step": ("scaled_global_norm", "_get_preflattened_grad_partition", "unscale_and_clip_grads"),
    "has_overflow": ("has_overflow_partitioned_grads_serial",),
    "scaled_global_norm": ("get_grad_norm_direct",),
}


@dataclass
class _Step:
    """The norms that one step has measured. Outside a step, the hooks defer to DeepSpeed."""

    norms: dict[int, Tensor] = field(default_factory=dict)  # By the id of a list of gradients.
    global_norm: Tensor | None = None
    unscaled: Tensor | None = None


class ZeroPatch(Patch):
    HOOKS = (
        "step",
        "has_overflow_partitioned_grads_serial",
        "get_grad_norm_direct",
        "scaled_global_norm",
        "_get_preflattened_grad_partition",
        "unscale_and_clip_grads",
    )

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        need(optimizer, _USED)
        for caller, hooks in _CALLS.items():
            if unused := sorted(set(hooks) - names_in(optimizer, caller)):
                raise Unfit(f"this version's {caller} does not call {', '.join(unused)}")
        if optimizer.cpu_offload:
            raise Unfit("with offload_optimizer, it checks and measures gradients during backward")
        need_kernels(weight for group in optimizer.bit16_groups for weight in group)
        self._base: Any = type(optimizer)
        self._step: _Step | None = None

    def step(self, closure: object = None) -> Any:
        self._step = _Step()
        try:
            return self._base.step(self.opt, closure)
        finally:
            self._step = None

    def has_overflow_partitioned_grads_serial(self) -> Any:
        if not self._step:
            return self._base.has_overflow_partitioned_grads_serial(self.opt)
        lists = [self.opt.averaged_gradients[i] for i in range(len(self.opt.bit16_groups))]
        norms = torch.cat([_norms_of(gradients, self._step) for gradients in lists])
        return ~norms.isfinite().all().reshape(1)

    def get_grad_norm_direct(self, gradients: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if self._step:
            # DeepSpeed pairs the norms with parameters, once it has dropped the padding.
            pairs = zip(gradients, _norms_of(gradients, self._step), strict=True)
            gradients = [norm for g, norm in pairs if not getattr(g, "_zero_padding", False)]
        return self._base.get_grad_norm_direct(self.opt, gradients, *args, **kwargs)

    def scaled_global_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = self._base.scaled_global_norm(self.opt, *args, **kwargs)
        if self._step:
            self._step.global_norm = norm
        return norm

    def _get_preflattened_grad_partition(self, index: int) -> Any:
        """DeepSpeed's flat gradient, or else a new one that is wide, unscaled and clipped."""
        flat = self._base._get_preflattened_grad_partition(self.opt, index)
        if flat is not None or not self._step:
            return flat
        pieces = self.opt.averaged_gradients[index]
        flat = self.memory_like(self.opt.single_partition_of_fp32_groups[index], index)
        ops.copy_(ops.unflatten(flat, pieces), pieces, self._factor(flat, self._step.global_norm))
        flat[sum(piece.numel() for piece in pieces) :].zero_()
        self._step.unscaled = flat
        return flat

    def unscale_and_clip_grads(self, grad_groups_flat: list[Tensor], total_norm: Any) -> None:
        if not self._step:
            self._base.unscale_and_clip_grads(self.opt, grad_groups_flat, total_norm)
            return
        for flat in grad_groups_flat:
            if flat is not self._step.unscaled and (factor := self._factor(flat, total_norm)) != 1:
                ops.scale_(flat, factor)
        self._step.unscaled = None

    def _factor(self, flat: Tensor, norm: Tensor | None) -> float:
        """The factor by which DeepSpeed would unscale and clip."""
        one = flat.new_ones(1, dtype=torch.float32)
        self._base.unscale_and_clip_grads(self.opt, [one], norm)
        return one.item()


def _norms_of(gradients: list[Tensor], step: _Step) -> Tensor:
    if id(gradients) not in step.norms:
        step.norms[id(gradients)] = ops.total_norm(gradients, per_tensor=True)
    return step.norms[id(gradients)]

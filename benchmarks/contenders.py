"""halfstep's step and PyTorch's. Each works on whichever device its parameters are on."""

import statistics
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import halfstep

from .timing import fastest
from .workloads import copy_parameters, gradients_of, loss_scale_for

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
MAX_GRAD_NORM = 1.0


def moment_bytes(optimizer: torch.optim.Optimizer) -> int:
    states = optimizer.state.values()
    return sum(state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes for state in states)


def copy_and_measure(copies: list[Tensor], gradients: list[Tensor]) -> Tensor:
    """On a CPU, dot uses every thread and finds the fresh copy in the cache."""
    squares = []
    for copy, gradient in zip(copies, gradients, strict=True):
        flat = copy.copy_(gradient).view(-1)
        squares.append(flat.dot(flat))
    return torch.stack(squares).sum().sqrt()


class Halfstep:
    def __init__(self, parameters: list[Tensor], **keywords: Any) -> None:
        self.parameters = parameters
        scale = loss_scale_for(parameters[0].dtype)
        self.optimizer = halfstep.AdamW(
            parameters, max_grad_norm=MAX_GRAD_NORM, loss_scale=scale, **ADAMW, **keywords
        )
        self.loss = torch.zeros((), device=parameters[0].device) if scale else None

    def step(self) -> None:
        if self.loss is not None:
            # The gradients are scaled already, but halfstep refuses them unless it saw a loss.
            self.optimizer.scale_loss(self.loss)
        self.optimizer.step()

    def checked_report(self) -> halfstep.Report:
        """Fails if any step so far was skipped. It waits for a GPU, so is never timed."""
        report = self.optimizer.report
        if report is None or report.step != self.optimizer.state[self.parameters[0]]["step"]:
            raise RuntimeError(f"skipped steps cannot be timed: {report}")
        return report

    def phase_seconds(self, steps: int) -> dict[str, float]:
        """Each phase's median over some more steps."""
        timings = []
        for _ in range(steps):
            self.step()
            timings.append(self.checked_report().timings)
        return {phase: statistics.median(t[phase] for t in timings) for phase in timings[0]}

    def traffic(self) -> tuple[int, int]:
        """The bytes that a step only reads, and those that it reads and writes back."""
        gradients = sum(gradient.nbytes for gradient in gradients_of(self.parameters))
        weights = sum(weight.nbytes for weight in self.parameters)
        # The gradients are read twice: once for the norm and once for the update.
        return 2 * gradients, weights + self.state_bytes()

    def state_bytes(self) -> int:
        memory = self.optimizer.memory()
        return memory["masters"] + memory["moments"]


class TorchWithMasters:
    """The same step from PyTorch's kernels: foreach and fused, on fp32 buffers made once."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.gradients = gradients_of(parameters)
        self.masters = copy_parameters(parameters, torch.float32)
        self.master_gradients = gradients_of(self.masters)
        self.optimizer = torch.optim.AdamW(self.masters, fused=True, **ADAMW)
        self.device = parameters[0].device
        self.scale = loss_scale_for(parameters[0].dtype) or 1.0
        self.inverse_scale = torch.tensor(1 / self.scale, device=self.device)

    @torch.no_grad()
    def usual_step(self, unscale: bool = True) -> None:
        """Copy to fp32, unscale and check for overflow, clip, update, copy back."""
        torch._foreach_copy_(self.master_gradients, self.gradients)
        found_inf = torch.zeros((), device=self.device)
        if unscale:
            torch._amp_foreach_non_finite_check_and_unscale_(
                self.master_gradients, found_inf, self.inverse_scale
            )
        torch.nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM, foreach=True)
        self._update(grad_scale=None, found_inf=found_inf)

    @torch.no_grad()
    def best_step(self) -> None:
        """No pass to unscale or to clip: the fused kernel divides by `grad_scale` as it reads."""
        norm = self._copy_and_measure() / self.scale
        divisor = self.scale * ((norm + 1e-6) / MAX_GRAD_NORM).clamp(min=1.0)
        self._update(grad_scale=divisor, found_inf=(~norm.isfinite()).float())

    def state_bytes(self) -> int:
        copies = self.masters + self.master_gradients
        return moment_bytes(self.optimizer) + sum(copy.nbytes for copy in copies)

    def _update(self, grad_scale: Tensor | None, found_inf: Tensor) -> None:
        # This is how GradScaler hands these two to a fused optimizer.
        vars(self.optimizer).update(grad_scale=grad_scale, found_inf=found_inf)
        self.optimizer.step()
        torch._foreach_copy_(self.parameters, self.masters)

    @cached_property
    def _copy_and_measure(self) -> Callable[[], Tensor]:
        return fastest([self._norm_by_foreach, self._norm_by_dot], self.device.type)

    def _norm_by_foreach(self) -> Tensor:
        torch._foreach_copy_(self.master_gradients, self.gradients)
        return torch.stack(torch._foreach_norm(self.master_gradients)).square().sum().sqrt()

    def _norm_by_dot(self) -> Tensor:
        return copy_and_measure(self.master_gradients, self.gradients)


class BareFusedAdamW:
    """The update alone, on an fp32 model. It moves 28 bytes a parameter, like halfstep's bf16."""

    def __init__(self, parameters: list[Tensor]) -> None:
        copies = copy_parameters(parameters, torch.float32)
        self.optimizer = torch.optim.AdamW(copies, fused=True, **ADAMW)

    def step(self) -> None:
        self.optimizer.step()

    def state_bytes(self) -> int:
        return moment_bytes(self.optimizer)

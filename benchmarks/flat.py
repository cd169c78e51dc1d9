"""Other libraries at their best: weights, masters and state each in a flat buffer, as in ZeRO."""

import importlib
import logging
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep import ops

from .contenders import ADAMW, MAX_GRAD_NORM, copy_and_measure, moment_bytes
from .timing import fastest
from .workloads import gradients_of, loss_scale_for


def find_cpu_adam() -> Any:
    """DeepSpeedCPUAdam, with its kernel compiled for this processor. None if that fails."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    try:
        adam = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        adam([torch.zeros(1, requires_grad=True)])
    except (ImportError, RuntimeError) as error:
        print(f"  DeepSpeed is left out: {error}")
        return None
    return adam


class FlatStep:
    """Only the gradients are where autograd left them."""

    def __init__(self, adam: Any, parameters: list[Tensor]) -> None:
        self.gradients = gradients_of(parameters)
        self.weights = torch.cat([p.detach().flatten() for p in parameters])
        self.master = self.weights.float().requires_grad_()
        self.flat_gradient = self.master.grad = torch.zeros_like(self.master)
        self.copies = ops.unflatten(self.flat_gradient, self.gradients)
        self.optimizer = adam([self.master], **ADAMW)
        self.scale = loss_scale_for(self.weights.dtype) or 1.0
        ways = [self._measure_at_once, lambda: copy_and_measure(self.copies, self.gradients)]
        self._measure = fastest(ways, "cpu")

    @torch.no_grad()
    def full_step(self) -> None:
        """The update's kernel unscales and clips as it reads."""
        norm = self._measure().item() / self.scale
        if norm < torch.inf:
            self._update(min(1.0, MAX_GRAD_NORM / (norm + 1e-6)) / self.scale)

    def moment_bytes(self) -> int:
        return moment_bytes(self.optimizer)

    def state_bytes(self) -> int:
        return self.moment_bytes() + self.master.nbytes + self.flat_gradient.nbytes

    def _update(self, factor: float) -> None:
        raise NotImplementedError

    def _measure_at_once(self) -> Tensor:
        torch._foreach_copy_(self.copies, self.gradients)
        return self.flat_gradient.dot(self.flat_gradient).sqrt()


class FlatTorch(FlatStep):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(partial(torch.optim.AdamW, fused=True), parameters)

    def _update(self, factor: float) -> None:
        vars(self.optimizer).update(grad_scale=torch.tensor(1 / factor), found_inf=torch.zeros(()))
        self.optimizer.step()
        self.weights.copy_(self.master)


class FlatDeepSpeed(FlatStep):
    def bare_step(self) -> None:
        self.optimizer.step()

    def _update(self, factor: float) -> None:
        if self.weights.dtype == torch.bfloat16 and self.optimizer.copy_supported():
            pieces = (len(self.weights), self._piece_of_weights, lambda *_: None)
            self.optimizer.step(grad_scale=factor, bf16_copy=pieces)
        else:
            self.optimizer.step(grad_scale=factor)
            self.weights.copy_(self.master)

    def _piece_of_weights(self, _: Tensor, start: int, count: int) -> Tensor:
        return self.weights[start : start + count]

"""DeepSpeedCPUAdam, bare and in a full step. It compiles its kernel for this processor."""

import importlib
import logging
import os
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from halfstep import ops

from .contenders import ADAMW, MAX_GRAD_NORM, copy_and_measure, moment_bytes
from .timing import fastest
from .workloads import gradients_of, loss_scale_for


def find_cpu_adam() -> Any:
    """None if DeepSpeed is not installed."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    try:
        adam = importlib.import_module("deepspeed.ops.adam")
    except ImportError:
        return None
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    return adam.DeepSpeedCPUAdam


class DeepSpeedStep:
    """At its best: weights, masters and state each lie in one flat buffer, as under its ZeRO."""

    def __init__(self, adam: Any, parameters: list[Tensor]) -> None:
        self.gradients = gradients_of(parameters)
        self.weights = torch.cat([p.detach().flatten() for p in parameters])
        self.master = self.weights.float().requires_grad_()
        self.flat_gradient = self.master.grad = torch.zeros_like(self.master)
        self.copies = ops.unflatten(self.flat_gradient, self.gradients)
        self.optimizer = adam([self.master], **ADAMW)
        self.scale = loss_scale_for(self.weights.dtype) or 1.0
        self._measure()

    def bare_step(self) -> None:
        self.optimizer.step()

    @torch.no_grad()
    def full_step(self) -> None:
        """Its kernel unscales and clips as it reads, and writes bf16 weights where it can."""
        norm = self._measure().item() / self.scale
        if not norm < torch.inf:
            return
        factor = min(1.0, MAX_GRAD_NORM / (norm + 1e-6)) / self.scale
        if self.weights.dtype == torch.bfloat16 and self.optimizer.copy_supported():
            pieces = (len(self.weights), self._piece_of_weights, lambda *_: None)
            self.optimizer.step(grad_scale=factor, bf16_copy=pieces)
        else:
            self.optimizer.step(grad_scale=factor)
            self.weights.copy_(self.master)

    def moment_bytes(self) -> int:
        return moment_bytes(self.optimizer)

    def state_bytes(self) -> int:
        return self.moment_bytes() + self.master.nbytes + self.flat_gradient.nbytes

    def _piece_of_weights(self, _: Tensor, start: int, count: int) -> Tensor:
        return self.weights[start : start + count]

    @cached_property
    def _measure(self) -> Any:
        return fastest(
            [self._at_once, lambda: copy_and_measure(self.copies, self.gradients)], "cpu"
        )

    def _at_once(self) -> Tensor:
        torch._foreach_copy_(self.copies, self.gradients)
        return self.flat_gradient.dot(self.flat_gradient).sqrt()

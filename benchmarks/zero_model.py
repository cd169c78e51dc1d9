"""A model with a workload's parameters, which computes nothing and only hands out gradients."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .ranks import own_rank
from .workloads import Shape, Workload

# Takes the number of the iteration, and of the parameter.
Gradients = Callable[[int, int], Tensor]

EMBEDDINGS = 2
TENSORS_PER_LAYER = 12
OFFSETS = 1009


def _window(pool: Tensor, number: int, shape: Shape) -> Tensor:
    offset = 32 * (number % OFFSETS)
    return pool[offset : offset + torch.Size(shape).numel()].view(shape)


def _random_pool(workload: Workload, seed: int, deviation: float) -> Tensor:
    size = max(torch.Size(shape).numel() for shape in workload.shapes) + 32 * OFFSETS
    return torch.randn(size, generator=torch.manual_seed(seed)).mul_(deviation).bfloat16()


class RandomGradients:
    """They differ by rank and iteration, and in size, so that clipping changes the outcome.

    They are written into memory that is kept, as a GPU's caching allocator would give it. With
    malloc, the model's own time would depend on when each contender frees them.
    """

    def __init__(self, workload: Workload, dtype: torch.dtype = torch.bfloat16) -> None:
        pool = _random_pool(workload, 1 + own_rank(), 4 / workload.size**0.5).to(dtype)
        self._pools = [pool, 8 * pool]
        self._memory = [torch.empty(shape, dtype=dtype) for shape in workload.shapes]

    def __call__(self, iteration: int, index: int) -> Tensor:
        memory = self._memory[index]
        values = _window(self._pools[iteration % 2], 101 * iteration + index, memory.shape)
        # Autograd would copy a tensor that something else refers to.
        return memory.copy_(values).detach()


class _HandOut(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, block: "Block", iteration: int, x: Tensor, *_: Tensor) -> Tensor:
        context.block, context.iteration = block, iteration
        block.compute(1)
        return x.clone()

    @staticmethod
    def backward(context: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        block = context.block
        block.compute(2)
        return None, None, *outputs, *(block.gradients(context.iteration, i) for i in block.indices)


class Block(nn.Module):
    def __init__(
        self, weights: list[Tensor], indices: range, gradients: Gradients, seconds: float
    ) -> None:
        super().__init__()
        self.indices, self.gradients, self.seconds = indices, gradients, seconds
        for index in indices:
            self.register_parameter(f"weight{index}", nn.Parameter(weights[index]))

    def compute(self, times: int) -> None:
        """It sleeps, and so leaves the processor free, as work on a GPU does."""
        if self.seconds:
            time.sleep(times * self.seconds)

    def forward(self, x: Tensor, iteration: int) -> Tensor:
        output: Tensor = _HandOut.apply(self, iteration, x, *self.parameters())
        return output


class Model(nn.Module):
    """The embeddings are one block, and each layer is one.

    A block takes `block_seconds` in forward, and twice that in backward.
    """

    def __init__(self, workload: Workload, gradients: Gradients, block_seconds: float = 0) -> None:
        super().__init__()
        pool = _random_pool(workload, 0, 0.02)
        weights = [_window(pool, i, shape).clone() for i, shape in enumerate(workload.shapes)]
        cuts = [0, *range(EMBEDDINGS, len(weights), TENSORS_PER_LAYER), len(weights)]
        self.blocks = nn.ModuleList(
            Block(weights, range(*ends), gradients, block_seconds) for ends in pairwise(cuts)
        )
        self.iterations = 0

    def forward(self) -> Tensor:
        """The loss."""
        x = torch.zeros(())
        for block in self.blocks:
            x = block(x, self.iterations)
        self.iterations += 1
        return x

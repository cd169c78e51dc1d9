"""The tensor shapes that the step is timed on, and values to fill them with."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


def gpt2_shapes(layers: int, width: int, vocabulary: int, context: int) -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    mlp = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(vocabulary, width), (context, width), *(attention + mlp) * layers, *norm]


class GptSize(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    context: int


@dataclass(frozen=True)
class Workload:
    title: str
    shapes: list[Shape]
    embedding: Shape = (4096, 1024)  # The table whose rows get no gradient.
    gpt: GptSize | None = None  # The model that has these shapes.

    @property
    def size(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes)


def _of_gpt(title: str, size: GptSize, embedding: Shape = Workload.embedding) -> Workload:
    return Workload(title, gpt2_shapes(*size), embedding, size)


TINY_GPT = GptSize(2, 32, vocabulary=100, context=16)
WORKLOADS = {
    "gpt2": _of_gpt("GPT-2 124M", GptSize(12, 768, vocabulary=50257, context=1024)),
    "1b": _of_gpt("GPT 1B", GptSize(18, 2048, vocabulary=50257, context=1024)),
    "small": _of_gpt("GPT 31M", GptSize(12, 384, vocabulary=25000, context=512)),
    "many-small": Workload("Many small tensors", [(1000,)] * 2000),
    "tiny": _of_gpt("A tiny GPT", TINY_GPT, (64, 32)),
}


def loss_scale_for(dtype: torch.dtype) -> float | None:
    return 65536.0 if dtype == torch.float16 else None


def random_parameters(shapes: list[Shape], dtype: torch.dtype, device: str) -> list[Tensor]:
    """Weights with gradients, which carry the loss scale as they would after a backward pass."""
    parameters = []
    for shape in shapes:
        weight = torch.randn(shape, device=device).mul_(0.02).to(dtype).requires_grad_()
        gradient_size = 0.01 * (loss_scale_for(dtype) or 1.0)
        weight.grad = torch.randn(shape, device=device).mul_(gradient_size).to(dtype)
        parameters.append(weight)
    return parameters


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def copy_parameters(parameters: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    copies = []
    for parameter, gradient in zip(parameters, gradients_of(parameters), strict=True):
        copy = parameter.detach().to(dtype=dtype, copy=True).requires_grad_()
        copy.grad = gradient.to(dtype=dtype, copy=True)
        copies.append(copy)
    return copies

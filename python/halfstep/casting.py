"""`cast`."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from halfstep._torch import local_tensors, module_tables
from halfstep.errors import ArgumentError, ArgumentTypeError

Model = TypeVar("Model", bound=nn.Module)


def cast(model: Model, dtype: torch.dtype) -> Model:
    """Casts the model's floating-point parameters in place, and returns it.

    Unlike `model.bfloat16()`, it keeps 16 bits from what they would spoil: buffers, such as rotary
    frequencies, and layers with running statistics, such as batch norm.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"cast() takes a module, not {type(model).__name__}.")
    if dtype not in local_tensors.FLOATS:
        raise ArgumentError(f"cast() takes float16, bfloat16, float32 or float64, not {dtype!r}.")
    kept = [*model.buffers()] if dtype.itemsize == 2 else []
    for module in model.modules() if kept else ():
        if isinstance(getattr(module, "running_mean", None), Tensor):
            own = [*module.parameters(recurse=False)]
            kept += [*own, *(param.grad for param in own if param.grad is not None)]
    ids = set(map(id, kept))

    def convert(tensor: Tensor) -> Tensor:
        is_cast = tensor.dtype in local_tensors.FLOATS and id(tensor) not in ids
        return tensor.to(dtype) if is_cast else tensor

    module_tables.convert_tensors(model, convert)
    return model

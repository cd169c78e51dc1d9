"""`cast`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import Tensor, nn

from halfstep._torch import local_tensors, module_tables
from halfstep.errors import ArgumentError, ArgumentTypeError

Model = TypeVar("Model", bound=nn.Module)


# These take part in computing a weight, under both of torch's forms of spectral norm.
_OF_WEIGHTS = ("*.parametrizations.*", "*.weight_u", "*.weight_v")


def cast(model: Model, dtype: torch.dtype, *, buffers: str | Iterable[str] = ()) -> Model:
    """Casts a model's floating-point parameters in place.

    Unlike `model.bfloat16()`, a cast to 16 bits leaves alone what 16 bits would spoil: buffers,
    such as rotary frequencies, and layers with running statistics, such as batch norm. Buffers
    that take part in computing a weight, as in spectral norm, are cast with it. A cast to float32
    or float64 includes all floating-point buffers.

    Args:
        model: the module to cast.
        dtype: `torch.bfloat16`, `torch.float16`, `torch.float32` or `torch.float64`.
        buffers: buffers to cast as well. Each is given by the end of its name, as "attn_mask", or
            by a pattern, as "*mask".

    Returns:
        The same model.

    Raises:
        ArgumentError: `dtype` is not one of those four, or an entry of `buffers` matches no buffer.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"cast() takes a module, not {type(model).__name__}.")
    if dtype not in local_tensors.FLOATS:
        raise ArgumentError(f"cast() takes float16, bfloat16, float32 or float64, not {dtype!r}.")
    named = dict(model.named_buffers(remove_duplicate=False))
    given = [buffers] if isinstance(buffers, str) else [*buffers]
    chosen = set()
    for pattern in (*given, *_OF_WEIGHTS):
        found = [b for name, b in named.items() if _matches(name, pattern)]
        if not found and pattern in given:
            raise ArgumentError(f"buffers has {pattern!r}, which names no buffer of the model.")
        chosen |= set(map(id, found))
    kept = [b for b in named.values() if id(b) not in chosen and dtype.itemsize == 2]
    for module in model.modules() if kept else ():
        if (
            isinstance(mean := getattr(module, "running_mean", None), Tensor)
            and id(mean) not in chosen
        ):
            own = [*module.parameters(recurse=False)]
            kept += [*own, *(param.grad for param in own if param.grad is not None)]
    ids = set(map(id, kept))

    def convert(tensor: Tensor) -> Tensor:
        is_cast = tensor.dtype in local_tensors.FLOATS and id(tensor) not in ids
        return tensor.to(dtype) if is_cast else tensor

    module_tables.convert_tensors(model, convert)
    return model


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}", f"*.{pattern.removeprefix('*.')}")

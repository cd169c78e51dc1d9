"""The plain tensors inside a tensor subclass, such as a quantised weight's codes and scales."""

from typing import Any

import torch
from torch import Tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its values are elsewhere than in its own memory."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    if hasattr(tensor, "__tensor_flatten__"):
        return True
    with torch._C.DisableTorchFunctionSubclass():
        try:
            return tensor.numel() > 0 and tensor.data_ptr() == 0
        except RuntimeError:
            return True


def inner_tensors(tensor: Any) -> dict[str, Tensor] | None:
    """By their attributes' paths, each with a dot in front. None if the class does not tell."""
    if not is_wrapper(tensor):
        return {"": tensor}
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    found: dict[str, Tensor] = {}
    for attribute in tensor.__tensor_flatten__()[0]:
        if not isinstance(value := getattr(tensor, attribute), Tensor):
            continue
        if (inner := inner_tensors(value)) is None:
            return None
        found |= {f".{attribute}{path}": plain for path, plain in inner.items()}
    return found

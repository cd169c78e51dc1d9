"""The plain tensors inside a tensor subclass, such as a quantised weight's codes and scales."""

from typing import Any

import torch
from torch import Tensor, nn

from halfstep._torch import local_tensors

_PLAIN = (Tensor, nn.Parameter)


def is_opaque(param: Any) -> bool:
    """Whether `param` is a tensor subclass whose memory is not an array of floats."""
    if type(param) in _PLAIN or not isinstance(param, Tensor):
        return False
    weight = local_tensors.weight_of(param)
    if type(weight) in _PLAIN or weight.is_meta or weight.numel() == 0:
        return False
    if weight.dtype.to_real() not in local_tensors.FLOATS:
        return True
    try:
        return weight.untyped_storage().data_ptr() == 0
    except RuntimeError:
        return True


def is_wrapper(tensor: Tensor) -> bool:
    """Whether `tensor` is a wrapper subclass, whose values are not in its own storage."""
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
    """The plain tensors in `tensor` by dotted attribute path. None if its class does not say."""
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

"""Letting go of memory that a view, or a caller's variable, would keep."""

import math
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from halfstep._torch import local_tensors, tensor_internals
from halfstep.errors import ArgumentError

T = TypeVar("T")


def _is_part(tensor: Tensor) -> bool:
    held = local_tensors.weight_of(tensor)
    if held.layout != torch.strided:
        return False
    distinct = math.prod(n for n, stride in zip(held.shape, held.stride(), strict=True) if stride)
    return distinct * held.itemsize < held.untyped_storage().nbytes()


def _apart(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if _is_part(tensor) else tensor.detach()


class _Viewless(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _apart(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def make_viewless(
    tensor: Tensor, *, keep_graph: bool = True, requires_grad: bool | None = None
) -> Tensor:
    """The same values, in a tensor that keeps no base alive. Only a part of a buffer is copied.

    Without `keep_graph` it is a leaf, which requires a gradient if `tensor` did, or as told.
    """
    if not keep_graph:
        return _apart(tensor).requires_grad_(
            tensor.requires_grad if requires_grad is None else requires_grad
        )
    if requires_grad not in (None, tensor.requires_grad):
        raise ArgumentError("To change requires_grad, pass keep_graph=False.")
    if tensor_internals.base_of(tensor) is None and not _is_part(tensor):
        return tensor
    with torch.enable_grad():
        viewless: Tensor = _Viewless.apply(tensor)
    return viewless


def assert_viewless(tensors: T, what: str = "The tensor") -> T:
    """Raises if `tensors`, or anything in a list, tuple or dict, is a view. Returns `tensors`."""
    if isinstance(tensors, Tensor) and (base := tensor_internals.base_of(tensors)) is not None:
        raise ArgumentError(
            f"{what} of shape {list(tensors.shape)} is a view, and keeps its base of shape "
            f"{list(base.shape)} alive. Use halfstep.utils.make_viewless."
        )
    if isinstance(tensors, list | tuple | dict):
        for key, item in tensors.items() if isinstance(tensors, dict) else enumerate(tensors):
            assert_viewless(item, f"{what} at {key!r}")
    return tensors


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, unless a base would keep the old memory, or the type would change."""
    assert_viewless(tensor, "The tensor whose data is to be replaced")
    if (data.dtype, data.device) != (tensor.dtype, tensor.device):
        raise ArgumentError(
            f"A tensor of {tensor.dtype} on {tensor.device} cannot take data of {data.dtype} on "
            f"{data.device}."
        )
    if local_tensors.is_dtensor(tensor) or local_tensors.is_dtensor(data):
        raise ArgumentError(
            "Replacing the data of a DTensor would leave its local tensor as it is."
        )
    tensor.data = data


class Handoff(Generic[T]):
    """Passes a value to a callee, which can then free it: the caller holds only the empty box."""

    def __init__(self, value: T) -> None:
        self._held = [value]

    def take(self) -> T:
        if not self._held:
            raise ArgumentError("This Handoff's value has been taken already.")
        return self._held.pop()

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
    """Returns the same values in a tensor that keeps no base tensor alive.

    It copies only if `tensor` covers just a part of its storage.

    Args:
        keep_graph: with False, the result is a leaf of the autograd graph.
        requires_grad: whether that leaf requires a gradient. By default it does if `tensor` does.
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
    """Returns `tensors`, or raises `ArgumentError` if it is a view or holds one.

    It looks inside lists, tuples and dicts. `what` names the argument in the error message.
    """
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
    """Sets `tensor.data = data`, with checks.

    Raises:
        ArgumentError: if `tensor` is a view, whose base would keep the old memory alive. Also if
            either is a DTensor, or if the two differ in dtype or device.
    """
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
    """Passes a value to a function without keeping a reference, so that the function can free it.

    The caller passes `Handoff(value)`, and the function calls `take()`.
    """

    def __init__(self, value: T) -> None:
        self._held = [value]

    def take(self) -> T:
        """Returns the value and forgets it. A second call raises `ArgumentError`."""
        if not self._held:
            raise ArgumentError("This Handoff's value has been taken already.")
        return self._held.pop()

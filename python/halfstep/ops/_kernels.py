"""Norms, the overflow check, scaling and copying. Each is one pass, and local to this rank."""

import torch
from torch import Tensor

from halfstep import _native, _params
from halfstep._values import norm_order, number
from halfstep.errors import ArgumentError
from halfstep.ops.launching import Tensors, by_device, each_norm, listed, note_change


class RunningNorm:
    """A norm that is built up over several calls of `add`. Read it with `value` or `float()`.

    It is as exact as `total_norm`, however the tensors are split among the calls.

    Args:
        norm_type: any p >= 1, or inf. Complex tensors need 2.
    """

    def __init__(self, norm_type: float | str = 2.0) -> None:
        self._order = norm_order(norm_type)
        self._native = _native.RunningNorm(self._order)

    def add(self, tensors: Tensors) -> "RunningNorm":
        """Adds the tensors' elements to the norm, and returns this object. It waits for a GPU."""
        items = listed(tensors, to_read=True)
        _params.check_norm_type(self._order, items)
        for ops, indices in by_device(items):
            ops.add_to(self._native, [items[index] for index in indices])
        return self

    @property
    def value(self) -> float:
        """The norm of all elements that have been added so far."""
        return self._native.value()

    def __float__(self) -> float:
        return self.value


def total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, *, per_tensor: bool = False
) -> Tensor:
    """The norm of all the tensors' elements, as exact as the optimizer's gradient norm.

    On a GPU, the call waits for its result.

    Args:
        norm_type: any p >= 1, or inf. Complex tensors need 2.
        per_tensor: return a vector with one norm for each tensor.

    Returns:
        A float64 tensor on the first tensor's device. A norm is NaN if any element is NaN.
        Otherwise it is infinite if any element is beyond float32's range.
    """
    items = listed(tensors, to_read=True)
    device = items[0].device if items else None
    total = RunningNorm(norm_type)
    if not per_tensor:
        return torch.tensor(total.add(items).value, dtype=torch.float64, device=device)
    _params.check_norm_type(total._order, items)
    return torch.tensor(each_norm(items, total._order), dtype=torch.float64, device=device)


def has_non_finite(tensors: Tensors) -> bool:
    """Whether any element is NaN or infinite. On a GPU, the call waits for its result."""
    items = listed(tensors, to_read=True)
    found = [ops.has_non_finite([items[i] for i in indices]) for ops, indices in by_device(items)]
    return any(found)


def scale_(tensors: Tensors, factor: float | Tensor) -> None:
    """Multiplies the tensors in place by `factor`, which is a number or a one-element tensor.

    It rounds as `copy_` does, and autograd does not record it. A tensor that is listed twice is
    scaled once. Tensors that overlap in any other way are refused.
    """
    items, value = listed(tensors), number("factor", factor)
    for ops, indices in by_device(items):
        ops.scale([items[index] for index in indices], value)
    note_change(items)


def copy_(targets: Tensors, sources: Tensors, factor: float | Tensor = 1.0) -> None:
    """Sets each target to its source times `factor`. The two may differ in dtype and strides.

    The product is computed in float32, or in float64 if either side is float64. It is rounded to
    nearest even, and can overflow. Autograd does not record the copy. A target may be its own
    source, but any other overlap in memory is refused.
    """
    to, value = listed(targets), number("factor", factor)
    given = [source.resolve_conj().resolve_neg() for source in listed(sources, to_read=True)]
    if len(to) != len(given):
        raise ArgumentError(f"There are {len(to)} targets and {len(given)} sources.")
    for index, (target, source) in enumerate(zip(to, given, strict=True)):
        if target.is_conj() or target.is_neg():
            raise ArgumentError(f"Target {index} is a negated or conjugated view.")
        if target.is_complex() != source.is_complex():
            raise ArgumentError(
                f"Target {index} is {target.dtype} and its source {source.dtype}. Both must be "
                "complex, or neither."
            )
    for ops, indices in by_device(to):
        ops.copy([to[index] for index in indices], [given[index] for index in indices], value)
    note_change(to)

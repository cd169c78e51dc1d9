"""Norms, the overflow check, scaling and copying. Each is one pass, and local to this rank."""

import torch
from torch import Tensor

from halfstep import _native, _params
from halfstep._values import norm_order, number
from halfstep.errors import ArgumentError
from halfstep.ops.launching import Tensors, by_device, each_norm, listed, note_change


class RunningNorm:
    """A norm that is built up over several calls. `float()` gives it too."""

    def __init__(self, norm_type: float | str = 2.0) -> None:
        self._order = norm_order(norm_type)
        self._native = _native.RunningNorm(self._order)

    def add(self, tensors: Tensors) -> "RunningNorm":
        items = listed(tensors, to_read=True)
        _params.check_norm_type(self._order, items)
        for ops, indices in by_device(items):
            ops.add_to(self._native, [items[index] for index in indices])
        return self

    @property
    def value(self) -> float:
        return self._native.value()

    def __float__(self) -> float:
        return self.value


def total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, *, per_tensor: bool = False
) -> Tensor:
    """The norm of all elements, or one for each tensor, in float64 on the first one's device.

    It is NaN if an element is, and else infinite if one is past float32's range.
    """
    items = listed(tensors, to_read=True)
    device = items[0].device if items else None
    total = RunningNorm(norm_type)
    if not per_tensor:
        return torch.tensor(total.add(items).value, dtype=torch.float64, device=device)
    _params.check_norm_type(total._order, items)
    return torch.tensor(each_norm(items, total._order), dtype=torch.float64, device=device)


def has_non_finite(tensors: Tensors) -> bool:
    """Whether any element is NaN or infinite."""
    items = listed(tensors, to_read=True)
    found = [ops.has_non_finite([items[i] for i in indices]) for ops, indices in by_device(items)]
    return any(found)


def scale_(tensors: Tensors, factor: float | Tensor) -> None:
    """Multiplies in place, in float32 or wider. A tensor that is listed twice is scaled once."""
    items, value = listed(tensors), number("factor", factor)
    for ops, indices in by_device(items):
        ops.scale([items[index] for index in indices], value)
    note_change(items)


def copy_(targets: Tensors, sources: Tensors, factor: float | Tensor = 1.0) -> None:
    """Sets each target to its source times `factor`. The two may differ in type and strides."""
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

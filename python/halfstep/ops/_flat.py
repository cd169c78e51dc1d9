"""Many tensors as one flat buffer, and back."""

import torch
from torch import Tensor

from halfstep._torch import local_tensors
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.ops._kernels import copy_
from halfstep.ops.launching import Tensors, listed


def group_by_dtype(tensors: Tensors) -> dict[torch.dtype, list[Tensor]]:
    """A dict from each dtype to its tensors, in the order given."""
    groups: dict[torch.dtype, list[Tensor]] = {}
    for tensor in listed(tensors):
        groups.setdefault(tensor.dtype, []).append(tensor)
    return groups


def flatten(tensors: Tensors, dtype: torch.dtype | None = None, *, repoint: bool = False) -> Tensor:
    """Copies the tensors end to end into a new flat buffer, each in row-major order.

    Args:
        tensors: tensors on one device. Integer tensors work too.
        dtype: the buffer's dtype. It is required if the tensors have several.
        repoint: make each tensor a view of the buffer, as in `unflatten`.
    """
    items = listed(tensors)
    kinds = {tensor.dtype for tensor in items}
    if dtype is None and len(kinds) > 1:
        raise ArgumentError(
            f"The tensors are {', '.join(sorted(map(str, kinds)))}. Give a dtype, or flatten each "
            "list of group_by_dtype."
        )
    if not isinstance(dtype, torch.dtype | None):
        raise ArgumentTypeError(f"dtype must be a torch.dtype or None, not {dtype!r}.")
    if dtype is not None and not dtype.is_complex and any(kind.is_complex for kind in kinds):
        raise ArgumentError(f"A buffer of {dtype} would lose the complex tensors' imaginary parts.")
    if len(devices := {str(tensor.device) for tensor in items}) > 1:
        raise ArgumentError(f"The tensors are on several devices: {', '.join(sorted(devices))}.")
    if not items:
        return torch.empty(0, dtype=dtype)
    flat = items[0].new_empty(sum(tensor.numel() for tensor in items), dtype=dtype)
    views = unflatten(flat, items)
    if kinds | {flat.dtype} <= set(local_tensors.FLOATS):
        copy_(views, items)
    else:
        for view, tensor in zip(views, items, strict=True):
            view.copy_(tensor.detach())
    if repoint:
        unflatten(flat, items, repoint=True)
    return flat


def unflatten(flat: Tensor, like: Tensors, *, repoint: bool = False) -> list[Tensor]:
    """Returns views of the buffer `flat` that have the shapes of the tensors in `like`.

    Args:
        flat: a one-dimensional tensor. It may have padding at its end.
        repoint: make each tensor of `like` give up its own memory and become its view. It must
            have the buffer's dtype and device. Existing views of it keep the old memory.
    """
    items = listed(like)
    sizes = [tensor.numel() for tensor in items]
    if not isinstance(flat, Tensor):
        raise ArgumentTypeError(f"The buffer must be a tensor, not {torch.typename(flat)}.")
    if flat.dim() != 1 or flat.numel() < sum(sizes):
        raise ArgumentError(
            f"The buffer needs one dimension of at least {sum(sizes)} elements, and has the shape "
            f"{list(flat.shape)}."
        )
    if repoint:
        _check_can_point(items, flat)
    parts = flat[: sum(sizes)].split(sizes) if items else ()
    views = [part.view(tensor.shape) for part, tensor in zip(parts, items, strict=True)]
    if repoint:
        for tensor, view in zip(items, views, strict=True):
            tensor.data = view
    return views


def _check_can_point(tensors: list[Tensor], flat: Tensor) -> None:
    first: dict[int, int] = {}
    for index, tensor in enumerate(tensors):
        if (tensor.dtype, tensor.device) != (flat.dtype, flat.device):
            raise ArgumentError(
                f"Tensor {index} is {tensor.dtype} on {tensor.device}, and cannot point into a "
                f"buffer of {flat.dtype} on {flat.device}."
            )
        if (earlier := first.setdefault(id(tensor), index)) != index:
            raise ArgumentError(
                f"Tensors {earlier} and {index} are the same, and cannot point at two places."
            )

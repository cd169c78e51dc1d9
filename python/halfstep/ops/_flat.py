"""Many tensors as one flat buffer, and back."""

import torch
from torch import Tensor

from halfstep import _local
from halfstep.errors import ArgumentError
from halfstep.ops._kernels import Tensors, copy_, listed


def group_by_dtype(tensors: Tensors) -> dict[torch.dtype, list[Tensor]]:
    """In the order in which they come."""
    groups: dict[torch.dtype, list[Tensor]] = {}
    for tensor in listed(tensors):
        groups.setdefault(tensor.dtype, []).append(tensor)
    return groups


def flatten(tensors: Tensors, dtype: torch.dtype | None = None, *, repoint: bool = False) -> Tensor:
    """A new buffer with their elements end to end, each read row-major.

    Tensors of several types need a `dtype`. With `repoint`, they become views of the buffer.
    """
    items = listed(tensors)
    kinds = {tensor.dtype for tensor in items}
    if dtype is None and len(kinds) > 1:
        raise ArgumentError(
            f"The tensors are {', '.join(sorted(map(str, kinds)))}. Give a dtype, or flatten each "
            "list of group_by_dtype."
        )
    if len(devices := {str(tensor.device) for tensor in items}) > 1:
        raise ArgumentError(f"The tensors are on several devices: {', '.join(sorted(devices))}.")
    if not items:
        return torch.empty(0, dtype=dtype)
    flat = items[0].new_empty(sum(tensor.numel() for tensor in items), dtype=dtype)
    views = unflatten(flat, items)
    if kinds | {flat.dtype} <= set(_local.FLOATS):
        copy_(views, items)
    else:
        for view, tensor in zip(views, items, strict=True):
            view.copy_(tensor.detach())
    if repoint:
        unflatten(flat, items, repoint=True)
    return flat


def unflatten(flat: Tensor, like: Tensors, *, repoint: bool = False) -> list[Tensor]:
    """Views of `flat` with the shapes of `like`. It may have padding at its end.

    With `repoint`, each tensor of `like` gives up its own memory and becomes its view.
    """
    items = listed(like)
    sizes = [tensor.numel() for tensor in items]
    if listed([flat])[0].dim() != 1 or flat.numel() < sum(sizes):
        raise ArgumentError(
            f"The buffer needs one dimension of at least {sum(sizes)} elements, and has the shape "
            f"{list(flat.shape)}."
        )
    for index, tensor in enumerate(items if repoint else ()):
        if (tensor.dtype, tensor.device) != (flat.dtype, flat.device):
            raise ArgumentError(
                f"Tensor {index} is {tensor.dtype} on {tensor.device}, and cannot point into a "
                f"buffer of {flat.dtype} on {flat.device}."
            )
    parts = flat[: sum(sizes)].split(sizes) if items else ()
    views = [part.view(tensor.shape) for part, tensor in zip(parts, items, strict=True)]
    if repoint:
        for tensor, view in zip(items, views, strict=True):
            tensor.data = view
    return views

"""Argument checks and bookkeeping around calls of the core's kernels."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep import _native
from halfstep._torch import local_tensors
from halfstep.errors import ArgumentError, ArgumentTypeError

Tensors: TypeAlias = Tensor | Iterable[Tensor]

_thread = threading.local()


def listed(tensors: Tensors, to_read: bool = False) -> list[Tensor]:
    """`tensors` as a list of plain tensors. A placeholder in `p.grad` gives its true values."""
    if not isinstance(tensors, Tensor | Iterable):
        raise ArgumentTypeError(f"Expected tensors, not {torch.typename(tensors)}.")
    items = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise ArgumentTypeError(f"Item {index} is {torch.typename(item)}, not a tensor.")
        if item.layout != torch.strided:
            raise ArgumentError(f"Tensor {index} has the layout {item.layout}. It must be dense.")
        if type(item) is not Tensor and local_tensors.is_dtensor(item):
            raise ArgumentTypeError(
                f"Tensor {index} is a DTensor, and these functions never communicate. Pass its "
                "to_local(), or use halfstep.clip_grad_norm_."
            )
        if type(item) is not Tensor and hasattr(item, "true_values"):
            placeholder: Any = item
            items[index] = placeholder.true_values() if to_read else placeholder.writable()
    return items


def ops_on(tensor: Tensor) -> _native.Ops:
    """This thread's device ops, for the tensor's device and the current stream."""
    device = tensor.get_device() if tensor.is_cuda else -1
    kept: dict[int, _native.Ops] = vars(_thread).setdefault("ops", {})
    if device not in kept:
        kept[device] = _native.Ops(None if device < 0 else device)
    kept[device].use(local_tensors.current_stream(device), torch.get_num_threads())
    return kept[device]


def by_device(tensors: list[Tensor]) -> Iterator[tuple[_native.Ops, list[int]]]:
    places: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        places.setdefault(tensor.get_device() if tensor.is_cuda else -1, []).append(index)
    for indices in places.values():
        yield ops_on(tensors[indices[0]]), indices


def each_norm(tensors: list[Tensor], order: float) -> list[float]:
    norms: dict[int, float] = {}
    for ops, indices in by_device(tensors):
        norms.update(zip(indices, ops.norms([tensors[i] for i in indices], order), strict=True))
    return [norms[index] for index in range(len(tensors))]


def note_change(tensors: list[Tensor]) -> None:
    torch.autograd.graph.increment_version([t for t in tensors if not t.is_inference()])

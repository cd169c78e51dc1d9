"""Stand-ins with the calling convention of apex's multi-tensor kernels.

`noop_flag` is a tensor of one integer. It is set to 1 if an input is not finite, and never cleared.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.ops._kernels import copy_, has_non_finite, total_norm
from halfstep.ops.launching import listed

Result = TypeVar("Result")
Lists = Sequence[Sequence[Tensor]]


class _Applier:
    """Replaces apex's `multi_tensor_applier`: calls `op(chunk_size, noop_flag, lists, *args)`.

    `noop_flag` is a tensor of one integer. halfstep's ops set it to 1 on an overflow, and never
    clear it. Unlike apex's, they also run on the CPU, take mixed dtypes in one list, ignore
    `chunk_size`, and wait for a GPU.
    """

    available = True
    chunk_size = 2048 * 32

    def __call__(
        self, op: Callable[..., Result], noop_flag: Tensor, tensor_lists: Lists, *args: Any
    ) -> Result:
        return op(self.chunk_size, noop_flag, tensor_lists, *args)


multi_tensor_applier = _Applier()


def _checked(name: str, noop_flag: Tensor, tensor_lists: Lists, count: int) -> list[list[Tensor]]:
    if not isinstance(noop_flag, Tensor) or noop_flag.numel() != 1:
        raise ArgumentTypeError(f"{name} needs a tensor of one element as noop_flag.")
    if not isinstance(tensor_lists, Sequence):
        raise ArgumentTypeError(f"{name} takes a list of lists, not {type(tensor_lists).__name__}.")
    if len(tensor_lists) != count:
        raise ArgumentError(
            f"{name} needs tensor_lists of length {count}, not {len(tensor_lists)}."
        )
    return [listed(tensors) for tensors in tensor_lists]


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """Replaces apex's op of this name: the 2-norm of the one list in `tensor_lists`.

    It sets `noop_flag` to 1 if an input is not finite, or the norm is beyond float32's range.

    Returns:
        Two float32 tensors: the total norm, of shape [1], and each tensor's norm. The second is
        empty without `per_tensor`.
    """
    (tensors,) = _checked("multi_tensor_l2norm", noop_flag, tensor_lists, 1)
    norms = total_norm(tensors, per_tensor=bool(per_tensor))
    if not tensors:
        norms = norms.to(noop_flag.device)
    total = torch.linalg.vector_norm(norms).float().reshape(1)
    if not math.isfinite(total.item()):
        noop_flag.fill_(1)
    return total, norms.float() if per_tensor else total.new_empty(0)


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float | Tensor
) -> None:
    """Replaces apex's op of this name: sets the second list's tensors to the first's times `scale`.

    It sets `noop_flag` to 1 if an input is not finite.
    """
    sources, targets = _checked("multi_tensor_scale", noop_flag, tensor_lists, 2)
    found = has_non_finite(sources)
    # apex compares only the numbers of elements.
    for index, (source, target) in enumerate(zip(sources, targets, strict=False)):
        if source.shape != target.shape and source.numel() == target.numel():
            sources[index] = source.detach().reshape(target.shape)
    copy_(targets, sources, scale)
    if found:
        noop_flag.fill_(1)

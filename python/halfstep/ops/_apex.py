"""Stand-ins with the calling convention of apex's multi-tensor kernels.

`noop_flag` is a tensor of one integer. It is set to 1 if an input is not finite, and never cleared.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfstep.errors import ArgumentError
from halfstep.ops._kernels import copy_, has_non_finite, total_norm

Result = TypeVar("Result")
Lists = Sequence[Sequence[Tensor]]


class _Applier:
    """Calls `op(chunk_size, noop_flag, tensor_lists, *args)`. halfstep's ops choose their chunks."""

    available = True
    chunk_size = 2048 * 32

    def __call__(
        self, op: Callable[..., Result], noop_flag: Tensor, tensor_lists: Lists, *args: Any
    ) -> Result:
        return op(self.chunk_size, noop_flag, tensor_lists, *args)


multi_tensor_applier = _Applier()


def _expect(name: str, tensor_lists: Lists, count: int) -> None:
    if len(tensor_lists) != count:
        raise ArgumentError(f"{name} takes {count} lists of tensors, not {len(tensor_lists)}.")


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The total norm, of shape [1], and each tensor's or an empty tensor. Both are float32."""
    _expect("multi_tensor_l2norm", tensor_lists, 1)
    norms = total_norm(tensor_lists[0], per_tensor=bool(per_tensor))
    total = torch.linalg.vector_norm(norms).float().reshape(1)
    if not math.isfinite(total.item()):
        noop_flag.fill_(1)
    return total, norms.float() if per_tensor else total.new_empty(0)


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float | Tensor
) -> None:
    """Sets each tensor of the second list to that of the first, times `scale`."""
    _expect("multi_tensor_scale", tensor_lists, 2)
    sources, targets = tensor_lists
    found = has_non_finite(sources)
    copy_(targets, sources, scale)
    if found:
        noop_flag.fill_(1)

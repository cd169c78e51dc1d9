"""Buffers that are used again and again."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep._values import integer
from halfstep.errors import ArgumentError


class ScratchPool:
    """Reusable buffers: one for each name, dtype and device, which grows as needed."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def get(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> Tensor:
        """Returns an uninitialised, contiguous view of a buffer.

        Views with the same name, dtype and device may share their memory.
        """
        given = shape if isinstance(shape, Sequence) else [shape]
        sizes = [integer("A size", size) for size in given]
        if any(size < 0 for size in sizes):
            raise ArgumentError(f"The shape of the scratch buffer '{name}' is negative: {sizes}.")
        count = math.prod(sizes)
        # An empty tensor tells which GPU "cuda" is.
        key = (name, dtype, torch.empty(0, device=device).device)
        if key not in self._buffers or len(self._buffers[key]) < count:
            self._buffers.pop(key, None)
            with torch.inference_mode(False):  # Else training could not write to the buffer.
                self._buffers[key] = torch.empty(count, dtype=dtype, device=device)
        # Detached, so that the graph of what is written to it never clings to the buffer.
        return self._buffers[key][:count].view(sizes).detach()

    @property
    def nbytes(self) -> int:
        """The total size of the buffers, in bytes."""
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def clear(self) -> None:
        """Releases the buffers. Views that were handed out stay valid."""
        self._buffers.clear()

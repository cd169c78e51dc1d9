"""A CPU's memory bandwidth: the bytes that halfstep's step moves, with next to no arithmetic."""

import contextlib
import mmap

import torch
from torch import Tensor


def ones_in_huge_pages(size_bytes: int) -> Tensor:
    """halfstep asks for huge pages for its state, so a stream without them would be no limit."""
    count = size_bytes // 4
    memory = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel without them gives halfstep none either.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).fill_(1.0)


class Stream:
    def __init__(self, read_bytes: int, rewritten_bytes: int) -> None:
        self.read = ones_in_huge_pages(read_bytes)
        rewritten = ones_in_huge_pages(rewritten_bytes)
        self.beside_read, self.rest = rewritten.tensor_split([len(self.read)])

    def step(self) -> None:
        self.beside_read.add_(self.read)
        self.rest.neg_()

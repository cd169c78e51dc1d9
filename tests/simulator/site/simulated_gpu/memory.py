"""Copies between the host and the simulated device, whose pages the host cannot touch."""

from ctypes import c_size_t, c_void_p
from typing import NamedTuple

import torch

from . import library

for _call in (library.simulator_read, library.simulator_write):
    _call.argtypes, _call.restype = (c_void_p, c_void_p, c_void_p, c_size_t), None


def current_stream():
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())


class Place(NamedTuple):
    """Where a tensor's elements are. Like a kernel's arguments, it keeps no memory alive."""

    address: int
    shape: torch.Size
    strides: tuple
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)

    def _room(self):
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        span = torch.empty(last + 1 if self.shape.numel() else 0, dtype=self.dtype, device="cpu")
        return span, span.as_strided(self.shape, self.strides)

    def _read(self, span):
        if span.numel() and not self.address:
            raise RuntimeError("An operator was given a tensor whose storage is freed.")
        library.simulator_read(current_stream(), span.data_ptr(), self.address, span.nbytes)

    def read(self):
        span, values = self._room()
        self._read(span)
        return values

    def write(self, values):
        span, view = self._room()
        if span.numel() > view.numel():
            self._read(span)  # The gaps keep what they have.
        # Elements that share memory are written once.
        once = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        view[once].copy_(values[once])
        library.simulator_write(current_stream(), self.address, span.data_ptr(), span.nbytes)

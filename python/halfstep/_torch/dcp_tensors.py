"""Tensors that tell torch.distributed.checkpoint (DCP) how to write and read them.

DCP is imported only inside its own hooks, since importing it takes a second.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep._torch import dcp_calls, local_tensors, subclasses
from halfstep._torch.dcp_calls import DCP

Index = tuple[int, ...]

# Neither gloo nor NCCL gathers int16, so the remainder's bits travel as this. bfloat16 would pass
# for a remainder that torch's load_state_dict has cast to its weight's type.
CARRIER = torch.float16

_aten = torch.ops.aten
_SAME_LAYOUT = (
    *(_aten.detach, _aten.alias, _aten.clone, subclasses.to_copy),
    *(_aten.empty_like, _aten.zeros_like),
)
_ONLY_A_PART = (
    f"This tensor is one rank's part of halfstep's state, which only {DCP} can store. For whole "
    "tensors, use consolidated_state_dict() or halfstep.save on all ranks."
)


def remainder_as(remainder: Tensor, dtype: torch.dtype) -> Tensor:
    """A `CARRIER` holds a remainder's bits, and any other type its value."""
    value = remainder.view(torch.int16) if remainder.dtype == CARRIER else remainder
    return value.to(torch.int16).view(CARRIER) if dtype == CARRIER else value.to(dtype)


def own_elements(tensor: Any) -> Tensor:
    """The plain tensor that has this rank's elements."""
    return tensor.flat if isinstance(tensor, PartialTensor) else local_tensors.local_of(tensor)


def _keeping_class(method: Any) -> Any:
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs).as_subclass(type(self))

    return call


class Bits(Tensor):
    """A remainder, as int16 or a `CARRIER`. Files have either, and DCP would convert values.

    Only the methods on DCP's way to that copy keep the class. All others give plain tensors.
    """

    __torch_function__ = subclasses.NO_TORCH_FUNCTION  # type: ignore[assignment]

    clone = _keeping_class(Tensor.clone)
    detach = _keeping_class(Tensor.detach)
    narrow = _keeping_class(Tensor.narrow)
    to = _keeping_class(Tensor.to)
    view_as = _keeping_class(Tensor.view_as)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if isinstance(other, Tensor) and self.dtype in (torch.int16, CARRIER):
            other = remainder_as(other, self.dtype)
        return super().copy_(other, non_blocking)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()


class Box(NamedTuple):
    offsets: Index
    sizes: Index

    def overlap(self, other: "Box") -> int:
        """The number of elements that are in both boxes."""
        sides = zip(*self, *other, strict=True)
        return math.prod(max(0, min(a + m, b + n) - max(a, b)) for a, m, b, n in sides)


class Layout(NamedTuple):
    """Where the elements of a flat tensor lie in a whole one: in `boxes`, one after another."""

    shape: Index
    boxes: tuple[Box, ...]
    order: Index
    """The dimensions in the order of memory, slowest first."""


class PartialTensor(Tensor):
    """A tensor of the whole shape, of which this rank has only the elements in `flat`.

    It can be copied and moved, as DCP's staging does. It refuses all else, since the other
    ranks' elements are not there to read.
    """

    flat: Tensor
    part: Layout
    holds_bits: bool

    __torch_function__ = subclasses.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, flat: Tensor, part: Layout, holds_bits: bool) -> "PartialTensor":
        like = torch.empty(part.shape, device="meta")
        made: PartialTensor = subclasses.make_wrapper(cls, like, flat.dtype, flat.device)
        made.flat, made.part, made.holds_bits = flat, part, holds_bits
        return made

    def holding(self, flat: Tensor) -> "PartialTensor":
        return PartialTensor(flat, self.part, self.holds_bits)

    def _views(self) -> Iterator[tuple[Box, Tensor]]:
        _, boxes, order = self.part
        pieces = self.flat.split([math.prod(box.sizes) for box in boxes]) if boxes else ()
        back = [order.index(dim) for dim in range(len(order))]
        for box, piece in zip(boxes, pieces, strict=True):
            yield box, piece.view([box.sizes[dim] for dim in order]).permute(back)

    # DCP's hooks.

    def __create_chunk_list__(self) -> list[Any]:
        # DCP would leave the elements that no file has as they are.
        if (stored := dcp_calls.stored_boxes()) is not None:
            found = sum(own.overlap(Box(*box)) for own in self.part.boxes for box in stored)
            if found < self.flat.numel():
                raise RuntimeError(
                    "The checkpoint lacks some of this rank's optimizer state. It was saved by "
                    "only some ranks, or with use_collectives=False on another number of them."
                )
        return self._chunks()

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        # DCP checks that the ranks' parts make up the whole only if there are several ranks.
        if dcp_calls.is_saving_alone() and self.flat.numel() < self.numel():
            raise RuntimeError(f"One rank alone is saving '{fqn}'. {_ONLY_A_PART}")
        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                index=metadata.MetadataIndex(fqn, chunk.offsets),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self._chunks()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        view = next(view for box, view in self._views() if box.offsets == tuple(index.offset))
        return view.as_subclass(Bits) if self.holds_bits else view

    def _chunks(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in self.part.boxes]

    # Copies.

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, kind, kwargs = args[0], op.overloadpacket, kwargs or {}
        if isinstance(first, cls):
            if kind in _SAME_LAYOUT:
                return first.holding(op(first.flat, **kwargs))
            if kind is _aten.new_empty and tuple(args[1]) == first.shape:
                return first.holding(op(first.flat, first.flat.shape, **kwargs))
            if kind is _aten.is_pinned:
                return first.flat.is_pinned()
            if kind is _aten.copy_ and isinstance(args[1], cls) and args[1].part == first.part:
                op(first.flat, args[1].flat, *args[2:], **kwargs)
                return first
        raise RuntimeError(f"{op} cannot run. {_ONLY_A_PART}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only DCP may pickle it, for a process that saves in the background."""
        if not dcp_calls.is_calling():
            raise RuntimeError(_ONLY_A_PART)
        return PartialTensor, (self.flat, self.part, self.holds_bits)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PartialTensor({self.flat.numel()} of {list(self.shape)}, {self.dtype})"

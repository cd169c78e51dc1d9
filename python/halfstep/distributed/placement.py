"""Describing by hand which part of the unsplit model a parameter is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import Tensor

from halfstep import _native
from halfstep._torch.swapping import keep_across_swaps
from halfstep._values import checked_name, divide, integer
from halfstep.errors import ArgumentError, ArgumentTypeError

Param = TypeVar("Param", bound=Tensor)
Spans = list[tuple[int, int]]

_ATTRIBUTE = "_halfstep_placement"


@dataclass(frozen=True)
class Part:
    """Mirrors Placement in include/halfstep/placement.h. Without a shape it is the whole tensor."""

    shape: list[int] | None = None
    indices: list[Spans] = field(default_factory=list)
    flat: tuple[int, int] | None = None
    instance: int = 0
    instance_guessed: bool = False
    duplicate: bool = False

    @staticmethod
    def whole(shape: Sequence[int]) -> "Part":
        return Part(list(shape), [[(0, size)] for size in shape])

    def split(self, dim: int, size: int, spans: Spans) -> "Part":
        """This part, with dimension `dim` of global size `size`, of which it holds `spans`."""
        shape, indices = list(self.shape or ()), list(self.indices)
        shape[dim], indices[dim] = size, spans
        return replace(self, shape=shape, indices=indices)

    def stacked(self, index: int, count: int) -> "Part":
        """This part, at `index` along a new leading axis of size `count`."""
        indices = [[(index, index + 1)], *self.indices]
        return replace(self, shape=[count, *(self.shape or ())], indices=indices)

    def native(self, name: str) -> _native.Placement:
        return _native.Placement(checked_name("The tensor", name), **vars(self))


def place(
    param: Param,
    *,
    name: str | None = None,
    global_shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
    stride: tuple[int, int] | None = None,
    flat_range: tuple[int, int] | None = None,
    stack: tuple[int, int] | None = None,
) -> Param:
    """Tells halfstep which part of the unsplit model a parameter is.

    Use it for parameters that you split or tie by hand, and to give pipeline stages distinct
    names. Call it before you build the optimizer. For one rank's rows of a matrix::

        halfstep.place(weight, global_shape=(rows * ranks, columns), offset=(rows * rank, 0))

    Args:
        param: this rank's parameter or buffer.
        name: its name in the unsplit model. Ranks that give the same name hold the same tensor.
            A name alone also works on a DTensor, or with Megatron-style parameter attributes.
        global_shape: the unsplit tensor's shape. `offset`, `stride` and `flat_range` need it.
        offset: where this part starts, with one entry per dimension. The default is all zeros.
        stride: `(dim, n)` if the part is n equal pieces along `dim`, as in a fused QKV matrix.
            Piece j starts at `offset[dim] + j * global_shape[dim] // n`.
        flat_range: `(start, end)` if the part is that range of the row-major unsplit tensor. It
            replaces `offset` and `stride`.
        stack: `(index, count)` if the part is entry `index` of `count` along a new leading axis.

    Returns:
        `param` itself.
    """
    if not isinstance(param, Tensor):
        raise ArgumentTypeError(f"place() takes a tensor, not {type(param).__name__}.")
    if name is not None and not (isinstance(name, str) and name):
        raise ArgumentError(f"A parameter's name must be a text that is not empty, not {name!r}.")
    part = None
    if global_shape is not None:
        shape = _integers("global_shape", global_shape, None)
        if flat_range is None:
            part = _box(param, shape, offset, stride)
        elif offset is None and stride is None:
            start, end = _integers("flat_range", flat_range, 2)
            part = replace(Part.whole(shape), flat=(start, end))
        else:
            raise ArgumentError("place() takes a flat_range, or an offset and stride, not both.")
    elif not (offset is None and stride is None and flat_range is None):
        raise ArgumentError("An offset, stride or flat_range needs a global_shape.")
    if stack is not None:
        part = (part or Part.whole(param.shape)).stacked(*_integers("stack", stack, 2))
    old_name, old_part = placed(param)
    keep_across_swaps([_ATTRIBUTE])
    part = part or old_part
    # The part is kept as a dict, so that a pickled parameter still loads with weights_only.
    setattr(param, _ATTRIBUTE, {"name": name or old_name, "part": part and dict(vars(part))})
    return param


def placed(param: object) -> tuple[str | None, Part | None]:
    """The name and the part that `place` recorded on `param`."""
    if not (given := getattr(param, _ATTRIBUTE, None)):
        return None, None
    keep_across_swaps([_ATTRIBUTE])  # The parameter may have been unpickled.
    return given["name"], given["part"] and Part(**given["part"])


def _box(
    param: Tensor, shape: list[int], offset: Sequence[int] | None, stride: tuple[int, int] | None
) -> Part:
    if len(shape) != param.dim():
        raise ArgumentError(
            f"global_shape {shape} needs one entry for each dimension of {list(param.shape)}. "
            "For an added leading axis, use stack=(index, count)."
        )
    starts = [0] * len(shape) if offset is None else _integers("offset", offset, len(shape))
    part = Part(shape, [[(s, s + size)] for s, size in zip(starts, param.shape, strict=True)])
    if stride is None:
        return part
    dim, pieces = _integers("stride", stride, 2)
    if not -len(shape) <= dim < len(shape):
        raise ArgumentError(f"stride names dimension {dim}, but the shape is {shape}.")
    return part.split(dim, shape[dim], strided(starts[dim], param.shape[dim], shape[dim], pieces))


def strided(start: int, local: int, whole: int, pieces: int) -> Spans:
    if pieces < 1:
        raise ArgumentError(f"A stride must be at least 1, not {pieces}.")
    length = divide(local, pieces, "this rank's size, for a stride")
    apart = divide(whole, pieces, "the whole size, for a stride")
    return [(start + j * apart, start + j * apart + length) for j in range(pieces)]


def _integers(what: str, values: Sequence[int], count: int | None) -> list[int]:
    if not isinstance(values, Sequence) or count not in (None, len(values)):
        amount = "whole numbers" if count is None else f"{count} whole numbers"
        raise ArgumentError(f"{what} must be a sequence of {amount}, not {values!r}.")
    return [integer(what, value) for value in values]

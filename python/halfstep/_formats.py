"""The lean formats, as keys of a group."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from halfstep import _local, _marks, _native
from halfstep.errors import ArgumentError, ArgumentTypeError


class Format(NamedTuple):
    """Its fields are also keys of a group, which has them only if they were given."""

    moments: str = "fp32"
    master_weights: bool = True

    def native(self) -> _native.Format:
        if not (isinstance(self.moments, str) and isinstance(self.master_weights, bool)):
            raise ArgumentTypeError(
                "moments must be 'fp32', 'bf16' or '8bit', and master_weights True or False, not "
                f"{self.moments!r} and {self.master_weights!r}."
            )
        return _native.Format(*self)

    def as_keys(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}


def of(group: Mapping[str, Any]) -> Format:
    return Format(group.get("moments", "fp32"), group.get("master_weights", True))


def check_change(name: str, param: Tensor, old: Format, new: Format) -> None:
    """Of a parameter that the ranks have compared, for what they would have to look at again."""
    if new != Format() and _marks.is_copy(param):
        raise ArgumentError(
            f"'{name}' is marked as a copy of a weight that may have another name, and so would be "
            "rounded differently. Give both one name with place() in place of the mark, or keep "
            "them exact."
        )
    weight = _local.weight_of(param)
    strides = [s for s, n in zip(weight.stride(), weight.shape, strict=True) if n > 1]
    reorders = (old.moments == "8bit") != (new.moments == "8bit")
    if reorders and strides != sorted(strides, reverse=True):
        raise ArgumentError(
            f"'{name}' is not row-major, as 8-bit moments are, so on several ranks its moments "
            f"cannot turn from {old.moments} to {new.moments} in place. Use halfstep.save, and "
            "halfstep.load into a new optimizer."
        )

"""The lean formats in groups and in state dicts.

An 8-bit moment `m` shows as `m_codes` and `m_scales`. C++ says what they mean.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import _local, _marks, _native, _state
from halfstep._state import Shard
from halfstep._values import integer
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


def checked_seed(value: Any) -> int:
    """Any that torch.manual_seed takes, as an int64 with the same bits."""
    seed = value if type(value) is int else integer("seed", value)
    if not -(2**63) <= seed < 2**64:
        raise ArgumentError(f"seed must fit in 64 bits, and {seed} does not.")
    return (seed + 2**63) % 2**64 - 2**63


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


def has_no_room(live: Mapping[str, Tensor], saved: Mapping[str, Any]) -> bool:
    """As `_state.has_no_room`, for any format."""
    return _state.has_no_room(_by_name(live), _by_name(saved))


def _by_name(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).removesuffix("_codes"): value for key, value in entry.items()}


def _coded(entry: Any, rule: str) -> list[tuple[int, str]]:
    """The numbers and names of the moments that it has as codes."""
    names = _native.moment_names(rule, _state.with_all_moments())
    has = entry if isinstance(entry, Mapping) else ()
    return [(k, name) for k, name in enumerate(names) if f"{name}_codes" in has]


def _less_codes(entry: Mapping[str, Any], rule: str) -> dict[str, Any]:
    keys = {name + end for _, name in _coded(entry, rule) for end in ("_codes", "_scales")}
    return {key: value for key, value in entry.items() if key not in keys}


def check_entry(name: str, param: Tensor, entry: Any, shard: Shard, rule: str) -> None:
    """As `_state.check_entry`, for any format."""
    # Those of other rules too, which are then refused as such.
    coded = [m for m in _state.MOMENTS if isinstance(entry, Mapping) and f"{m}_codes" in entry]
    for moment in coded:
        if entry.get(moment) is not None:
            raise ArgumentError(f"The state of '{name}' has both '{moment}' and '{moment}_codes'.")
        codes, scales = entry[f"{moment}_codes"], entry.get(f"{moment}_scales")
        if not (
            _is_dense(codes, torch.uint8)
            and _is_dense(scales, torch.bfloat16)
            and scales.shape == (-(-codes.numel() // _native.CODES_PER_SCALE),)
        ):
            raise ArgumentError(
                f"The state of '{name}' needs '{moment}_codes' of uint8, and '{moment}_scales' "
                f"with one bfloat16 for every {_native.CODES_PER_SCALE} of them."
            )
        entry = {**entry, moment: torch.zeros(()).expand(codes.shape)}
    _state.check_entry(name, param, entry, shard, rule)


def _is_dense(value: Any, dtype: torch.dtype) -> bool:
    plain = type(value) is Tensor and value.layout == torch.strided and not value.is_meta
    return plain and value.dtype == dtype


def decoded(entry: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """With float32 in place of codes."""
    plain = _less_codes(entry, rule)
    for number, name in _coded(entry, rule):
        codes, scales = entry[f"{name}_codes"], entry[f"{name}_scales"]
        values = torch.empty(codes.shape, dtype=torch.float32, device="cpu")
        on_host = codes.cpu().contiguous(), scales.cpu().contiguous()
        _native.recode(rule, number, *on_host, values, False)
        plain[name] = values.to(codes.device)
    return plain


@torch.no_grad()
def fill_entry(
    live: dict[str, Tensor], saved: Mapping[str, Any], shard: Shard, rule: str
) -> dict[str, Any]:
    """As `_state.fill_entry`, from any format to any other. Codes that fit stay as they are."""
    coded = _coded(live, rule)
    if not coded:
        return _state.fill_entry(live, decoded(saved, rule), shard)
    plain, given = _less_codes(live, rule), _less_codes(saved, rule)
    for _, name in coded:
        plain[name] = live[f"{name}_codes"]
        if f"{name}_codes" in saved:
            given[name] = saved[f"{name}_codes"]
        else:
            plain[name] = torch.zeros(plain[name].shape, dtype=torch.float32, device="cpu")
    entry = _state.fill_entry(plain, given, shard)
    for number, name in coded:
        codes, scales, filled = live[f"{name}_codes"], live[f"{name}_scales"], entry.pop(name)
        if filled is codes:
            is_cut = shard is not None and given[name].shape != codes.shape
            first = shard[0] // _native.CODES_PER_SCALE if shard and is_cut else 0
            scales.copy_(saved[f"{name}_scales"][first : first + len(scales)])
            continue
        made = torch.empty_like(codes, device="cpu"), torch.empty_like(scales, device="cpu")
        _native.recode(rule, number, *made, filled, True)
        codes.copy_(made[0])
        scales.copy_(made[1])
    return entry | live

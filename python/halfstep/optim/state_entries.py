"""Moves a parameter's state between torch's dicts and the engine's memory, in any format.

An 8-bit moment `m` shows as `m_codes` and `m_scales`. C++ says what they mean.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep import _native
from halfstep._torch import local_tensors
from halfstep._values import fields, integer
from halfstep.errors import ArgumentError
from halfstep.optim.formats import RULES

_PLAIN = (Tensor, torch.nn.Parameter)
MASTERS = ("master", "master_remainder")
AVERAGE: str = _native.AVERAGE
MOMENTS = tuple(dict.fromkeys(moment for rule in RULES.values() for moment in rule.moments))
SCALES = frozenset(f"{moment}_scales" for moment in MOMENTS)
_MOMENT_KEYS = frozenset(MOMENTS)
_ARRAYS = frozenset((*MOMENTS, *MASTERS, AVERAGE))
# The largest master whose bfloat16 weight is finite, as in src/math/master.h.
_LARGEST = float.fromhex("0x1.fefffep127")

# A ZeRO shard: its begin and end, and the strides that give the order of the elements.
Shard: TypeAlias = tuple[int, int, list[int]] | None


class _NoSuchMomentError(ArgumentError, KeyError):
    __str__ = Exception.__str__


class CodedEntry(dict[str, Any]):
    """The state of a parameter with 8-bit moments, which explains why it has no `exp_avg`."""

    def __missing__(self, key: str) -> Any:
        if f"{key}_codes" not in self:
            raise KeyError(key)
        raise _NoSuchMomentError(
            f"8-bit moments have no '{key}' to read or edit in place. Read opt.moments(p), and "
            f"assign a new tensor to opt.state[p]['{key}']."
        )


def drop_replaced_codes(entries: Iterable[Any]) -> None:
    """Values that were assigned to an 8-bit moment take the place of its codes."""
    for entry in entries:
        if isinstance(entry, dict) and not _MOMENT_KEYS.isdisjoint(entry):
            for moment in _MOMENT_KEYS.intersection(entry):
                entry.pop(f"{moment}_codes", None)
                entry.pop(f"{moment}_scales", None)


def has_no_room(live: Mapping[str, Tensor], saved: Mapping[str, Any], rule: _native.Rule) -> bool:
    """Whether `saved` has a moment that the present settings leave unused."""
    return any(_has(saved, key) and not _has(live, key) for key in rule.moments)


def _has(entry: Mapping[str, Any], moment: str) -> bool:
    return entry.get(moment) is not None or f"{moment}_codes" in entry


def check_entry(name: str, param: Tensor, entry: Any, shard: Shard, rule: _native.Rule) -> None:
    """Refuses state that `fill_entry` could not copy, or that is not this parameter's."""
    what = f"The state of '{name}'"
    # Other rules' moments are checked too, and refused as such below.
    for moment in [m for m in MOMENTS if isinstance(entry, Mapping) and f"{m}_codes" in entry]:
        _check_codes(what, entry, moment)
        entry = {**entry, moment: torch.zeros(()).expand(entry[f"{moment}_codes"].shape)}
    # Settings can turn the later moments on in mid-run, and they then start from zero.
    moments, needed = rule.moments, rule.moments[: rule.least_moments]
    # Only a bias correction needs a count, and others' SGD and Lion keep none.
    fields(what, entry, *(["step"] if len(needed) > 1 else []), *needed)
    if foreign := [key for key in MOMENTS if key not in moments and entry.get(key) is not None]:
        raise ArgumentError(f"{what} has {foreign[0]!r}, so it is another update rule's.")
    if (step := integer(f"The step count of '{name}'", entry.get("step", 1))) < 0:
        raise ArgumentError(f"{what} has a negative step count, {step}.")
    for key in (*moments, *MASTERS, AVERAGE):
        if (value := entry.get(key)) is None and (
            key not in entry or key in moments[len(needed) :]
        ):
            continue
        if type(value) not in _PLAIN or value.layout != torch.strided or value.is_meta:
            raise ArgumentError(f"{what} needs a plain dense tensor with values as '{key}'.")
        shape = _as_real(value).shape
        if shape != _as_real(param).shape and not (shard and shape == (shard[1] - shard[0],)):
            raise ArgumentError(
                f"{what} has '{key}' of shape {list(value.shape)}, but the parameter's is "
                f"{list(param.shape)}."
            )
        if key not in MASTERS and _as_real(value).dtype not in local_tensors.FLOATS:
            raise ArgumentError(
                f"{what} has '{key}' of {value.dtype}, not of a floating type of 16 bits or more."
            )


def with_fitted_master(name: str, param: Tensor, entry: Any, rule: _native.Rule) -> Any:
    """A loaded entry, with its master in the form that `param` keeps, or an error."""
    weight = local_tensors.weight_of(param).dtype
    for key in MASTERS if isinstance(entry, dict) else ():
        if not isinstance(value := entry.get(key), Tensor):
            continue
        is_split = weight == torch.bfloat16 and rule.is_fused
        suits = weight.to_real().itemsize == 2 and is_split == (key == "master_remainder")
        wanted = torch.int16 if is_split else torch.promote_types(weight, torch.float32)
        is_wide = value.dtype.to_real().itemsize >= 4
        if suits and (value.dtype == wanted or is_wide):
            entry = entry | {key: value.to(wanted)}
        elif value.dtype != weight:  # torch's load_state_dict casts a master to `weight`.
            raise ArgumentError(
                f"The state of '{name}' has a '{key}' of {value.dtype}, which this optimizer "
                f"cannot keep for a weight of {weight}. halfstep.save and halfstep.load convert "
                f"masters. To go on from the weights alone, delete '{key}' from the state."
            )
    return entry


def _check_codes(what: str, entry: Mapping[str, Any], moment: str) -> None:
    if entry.get(moment) is not None:
        raise ArgumentError(f"{what} has both '{moment}' and '{moment}_codes'.")
    codes = entry[f"{moment}_codes"]
    scales: Any = entry.get(f"{moment}_scales")
    if not (
        _is_dense(codes, torch.uint8)
        and _is_dense(scales, torch.bfloat16)
        and scales.shape == (-(-codes.numel() // _native.CODES_PER_SCALE),)
    ):
        raise ArgumentError(
            f"{what} needs '{moment}_codes' of uint8, and '{moment}_scales' with one bfloat16 for "
            f"every {_native.CODES_PER_SCALE} of them."
        )


def _is_dense(value: Any, dtype: torch.dtype) -> bool:
    plain = type(value) is Tensor and value.layout == torch.strided and not value.is_meta
    return plain and value.dtype == dtype


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def _coded(entry: Mapping[str, Any], rule: _native.Rule) -> list[tuple[int, str]]:
    """The numbers and names of the moments that `entry` has as 8-bit codes."""
    return [(k, name) for k, name in enumerate(rule.moments) if f"{name}_codes" in entry]


def _less_codes(entry: Mapping[str, Any], rule: _native.Rule) -> dict[str, Any]:
    keys = {name + end for _, name in _coded(entry, rule) for end in ("_codes", "_scales")}
    return {key: value for key, value in entry.items() if key not in keys}


def decoded(entry: Mapping[str, Any], rule: _native.Rule) -> dict[str, Any]:
    """`entry` with float32 moments in place of 8-bit codes."""
    plain = _less_codes(entry, rule)
    for number, name in _coded(entry, rule):
        codes, scales = entry[f"{name}_codes"], entry[f"{name}_scales"]
        values = torch.empty(codes.shape, dtype=torch.float32, device="cpu")
        on_host = codes.cpu().contiguous(), scales.cpu().contiguous()
        _native.recode(rule.name, number, *on_host, values, False)
        plain[name] = values.to(codes.device)
    return plain


@torch.no_grad()
def fill_entry(
    live: dict[str, Tensor], saved: Mapping[str, Any], shard: Shard, rule: _native.Rule
) -> dict[str, Any]:
    """Copies checked state into the engine's zeroed tensors. Keys of the user's own are kept.

    It converts from any format to any other, and codes that fit stay as they are.
    """
    coded = _coded(live, rule)
    if not coded:
        return _fill_plain(live, decoded(saved, rule), shard)
    plain, given = _less_codes(live, rule), _less_codes(saved, rule)
    for _, name in coded:
        plain[name] = live[f"{name}_codes"]
        if f"{name}_codes" in saved:
            given[name] = saved[f"{name}_codes"]
        else:
            plain[name] = torch.zeros(plain[name].shape, dtype=torch.float32, device="cpu")
    entry = _fill_plain(plain, given, shard)
    for number, name in coded:
        codes, scales, filled = live[f"{name}_codes"], live[f"{name}_scales"], entry.pop(name)
        if filled is codes:
            is_cut = shard is not None and given[name].shape != codes.shape
            first = shard[0] // _native.CODES_PER_SCALE if shard and is_cut else 0
            scales.copy_(saved[f"{name}_scales"][first : first + len(scales)])
            continue
        made = torch.empty_like(codes, device="cpu"), torch.empty_like(scales, device="cpu")
        _native.recode(rule.name, number, *made, filled, True)
        codes.copy_(made[0])
        scales.copy_(made[1])
    return entry | live


def _fill_plain(live: dict[str, Tensor], saved: Mapping[str, Any], shard: Shard) -> dict[str, Any]:
    moments = [key for key in live if key not in ("step", AVERAGE, *MASTERS)]
    present = [key for key in moments if saved.get(key) is not None]
    # SGD starts a buffer at its step 1, so one that is yet to come leaves the count at 0.
    if present or not moments:
        live["step"].fill_(integer("step", saved.get("step", 1)))
    for key in (*present, *live.keys() & {AVERAGE}):
        copy_array(live[key], saved[key], shard)
    for key in MASTERS:
        if key in live and key in saved and _as_real(saved[key]).dtype == _as_real(live[key]).dtype:
            copy_array(live[key], saved[key], shard)
            continue
        if key in live:
            live[key].zero_()  # The weight stands in for the master.
        if key in saved:
            logging.getLogger("halfstep").warning(
                "A loaded '%s' of %s does not suit its parameter, so the weight stands in for it.",
                key,
                saved[key].dtype,
            )
    return users_keys(saved) | live


def users_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    """`entry` without the arrays that the engine may have dropped."""
    return {key: value for key, value in entry.items() if key not in _ARRAYS}


def master_bits(master: Tensor) -> Tensor:
    """The bits that a bfloat16 weight and its remainder keep of a float32 master."""
    kept = torch.where(master.isinf(), master, master.clamp(-_LARGEST, _LARGEST))
    return kept.masked_fill(master.isnan(), torch.nan).view(torch.int32)


def bfloat16_of(master: Tensor) -> Tensor:
    """A master's bfloat16 weight rounds half away from zero, where torch's cast rounds to even."""
    return ((master_bits(master) + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)


def set_master(weight: Tensor, live: Mapping[str, Tensor], master: Tensor, shard: Shard) -> None:
    """Sets the whole local weight, and this rank's part of the rest of its master."""
    if "master_remainder" in live:
        weight.copy_(bfloat16_of(master))
        copy_array(live["master_remainder"], master_bits(master).to(torch.int16), shard)
    elif "master" in live:
        largest = torch.finfo(weight.dtype).max
        weight.copy_(torch.where(master.isinf(), master, master.clamp(-largest, largest)))
        copy_array(live["master"], master, shard)
    else:
        weight.copy_(master)


def copy_array(live: Tensor, saved: Tensor, shard: Shard) -> None:
    live, saved = _as_real(live), _as_real(saved)
    if shard is not None and saved.shape != live.shape:
        begin, end, strides = shard
        slowest_first = sorted(range(saved.dim()), key=lambda d: -strides[d])
        saved = saved.permute(slowest_first).reshape(-1)[begin:end]
    live.copy_(saved)

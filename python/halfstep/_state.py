"""Moves state between torch's dicts and the engine's memory."""

import logging
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep import _local, _native
from halfstep._values import check_version, fields, integer, number, optional
from halfstep.errors import ArgumentError
from halfstep.loss_scale import load_scale, save_scale

FORMAT_VERSION = 1
# torch.distributed.checkpoint keeps extra keys only in the groups, so the first holds this one.
RUN_KEY = "halfstep"

_PLAIN = (Tensor, torch.nn.Parameter)
MASTERS = ("master", "master_remainder")
# Settings can turn these on in mid-run, and they then start from zero.
_OPTIONAL = ("max_exp_avg_sq", "momentum_buffer")
MOMENTS = ("exp_avg", "exp_avg_sq", *_OPTIONAL)

# Under ZeRO, a begin and an end, and the strides in whose order they count.
Shard: TypeAlias = tuple[int, int, list[int]] | None


def save_run(run: _native.RunState) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "steps": run.steps,
        "hopeless_skips": run.hopeless_skips,
        "loss_scale": None if run.loss_scale is None else save_scale(run.loss_scale),
        "loss_scale_override": run.loss_scale_override,
        # Also without a guard, since DCP loads only where both sides have the same keys.
        "recent_norms": run.recent_norms,
        "spikes_in_a_row": run.spikes_in_a_row,
    }


def load_run(saved: Any) -> _native.RunState:
    what = "The optimizer's saved state"
    check_version(what, saved, FORMAT_VERSION)
    steps, skips, scale, pinned = fields(
        what, saved, "steps", "hopeless_skips", "loss_scale", "loss_scale_override"
    )
    norms = saved.get("recent_norms", ())
    if not isinstance(norms, list | tuple):
        raise ArgumentError(f"{what} needs a list as 'recent_norms', not {type(norms).__name__}.")
    return _native.RunState(
        integer("steps", steps),
        integer("hopeless_skips", skips),
        None if scale is None else load_scale(scale),
        optional(number, "loss_scale_override", pinned),
        [number("A recent norm", norm) for norm in norms],
        integer("spikes_in_a_row", saved.get("spikes_in_a_row", 0)),
    )


def with_all_moments() -> _native.Hyperparameters:
    """Settings under which a rule uses every moment that it can have."""
    return _native.Hyperparameters(amsgrad=True, momentum=1.0)


def has_no_room(live: Mapping[str, Tensor], saved: Mapping[str, Any]) -> bool:
    """Whether `saved` has a moment that the present settings leave unused."""
    return any(saved.get(key) is not None and key not in live for key in _OPTIONAL)


def check_entry(name: str, param: Tensor, entry: Any, shard: Shard, rule: str) -> None:
    """Refuses state that `fill_entry` could not copy, or that is not this parameter's."""
    what = f"The state of '{name}'"
    moments = _native.moment_names(rule, with_all_moments())
    needed = [key for key in moments if key not in _OPTIONAL]
    # Only Adam's bias correction needs a count, and others' SGD and Lion keep none.
    fields(what, entry, *(["step"] if len(needed) > 1 else []), *needed)
    if foreign := [key for key in MOMENTS if key not in moments and entry.get(key) is not None]:
        raise ArgumentError(f"{what} has {foreign[0]!r}, so it is another update rule's.")
    if (step := integer(f"The step count of '{name}'", entry.get("step", 1))) < 0:
        raise ArgumentError(f"{what} has a negative step count, {step}.")
    for key in (*moments, *MASTERS):
        if (value := entry.get(key)) is None and (key not in entry or key in _OPTIONAL):
            continue
        if type(value) not in _PLAIN or value.layout != torch.strided or value.is_meta:
            raise ArgumentError(f"{what} needs a plain dense tensor with values as '{key}'.")
        shape = _as_real(value).shape
        if shape != _as_real(param).shape and not (shard and shape == (shard[1] - shard[0],)):
            raise ArgumentError(
                f"{what} has '{key}' of shape {list(value.shape)}, but the parameter's is "
                f"{list(param.shape)}."
            )
        if key in moments and _as_real(value).dtype not in _local.FLOATS:
            raise ArgumentError(
                f"{what} has '{key}' of {value.dtype}, not of a floating type of 16 bits or more."
            )


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


@torch.no_grad()
def fill_entry(live: dict[str, Tensor], saved: Mapping[str, Any], shard: Shard) -> dict[str, Any]:
    """Copies checked state into the engine's zeroed tensors. Keys of the user's own are kept."""
    moments = [key for key in live if key not in ("step", "gradient", *MASTERS)]
    present = [key for key in moments if saved.get(key) is not None]
    # SGD starts a buffer at its step 1, so one that is yet to come leaves the count at 0.
    if present or not moments:
        live["step"].fill_(integer("step", saved.get("step", 1)))
    for key in present:
        _copy(live[key], saved[key], shard)
    for key in MASTERS:
        if key in live and key in saved and _as_real(saved[key]).dtype == _as_real(live[key]).dtype:
            _copy(live[key], saved[key], shard)
            continue
        if key in live:
            live[key].zero_()  # The weight stands in for the master.
        if key in saved:
            logging.getLogger("halfstep").warning(
                "A loaded '%s' of %s does not suit its parameter, so the weight stands in for it.",
                key,
                saved[key].dtype,
            )
    return {key: value for key, value in saved.items() if key not in (*MOMENTS, *MASTERS)} | live


def _copy(live: Tensor, saved: Tensor, shard: Shard) -> None:
    live, saved = _as_real(live), _as_real(saved)
    if shard is not None and saved.shape != live.shape:
        begin, end, strides = shard
        slowest_first = sorted(range(saved.dim()), key=lambda d: -strides[d])
        saved = saved.permute(slowest_first).reshape(-1)[begin:end]
    live.copy_(saved)

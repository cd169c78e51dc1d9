"""Reads what DeepSpeed's optimizers share: the loss scale, the configuration and flat groups."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep._values import fields, integer, number
from halfstep.convert._adam import check_dense
from halfstep.convert._run import DynamicScale, Moments, Saved
from halfstep.errors import CheckpointError


def dynamic_scale(policy: str, saved: Mapping[str, Any], settings: dict[str, Any]) -> DynamicScale:
    keys = ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window")
    scale, now, last_overflow, factor, window = fields("The saved loss scale", saved, *keys)
    return DynamicScale(
        policy,
        settings | {"growth_factor": factor, "backoff_factor": None, "growth_interval": window},
        number("cur_scale", scale),
        integer("cur_iter", now) - integer("last_overflow_iter", last_overflow) - 1,
        integer("cur_hysteresis", saved.get("cur_hysteresis", 1)),
    )


def config_section(file: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """A section of `ds_config`. Empty if the file has no configuration, or only its path."""
    section = file
    for key in ("ds_config", *keys):
        inner = section.get(key)
        section = inner if isinstance(inner, Mapping) else {}
    return section


def decouples_decay(file: Mapping[str, Any]) -> bool | None:
    """Whether weight decay is decoupled, by DeepSpeed's config. None if that does not say."""
    kind = str(config_section(file, "optimizer").get("type")).lower()
    if kind == "adam":
        return bool(config_section(file, "optimizer", "params").get("adam_w_mode", True))
    return True if kind == "adamw" else None


class FlatGroup:
    """One group's masters and moments, each as pieces that lie end to end, one from each rank."""

    def __init__(
        self, index: int, masters: Sequence[Tensor], moments: Sequence[Moments | None]
    ) -> None:
        steps = [0 if piece is None else piece.step for piece in moments]
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"The ranks' files are from different saves: group {index} is at steps {steps}."
            )
        stepped = [piece for piece in moments if piece is not None]
        self._step = steps[0] if stepped else None
        self._masters = masters
        self._first = [piece.exp_avg for piece in stepped]
        self._second = [piece.exp_avg_sq for piece in stepped]
        for piece in (*masters, *self._first, *self._second):
            check_dense(f"A part of saved group {index}", piece)
        self.size = sum(piece.numel() for piece in masters)
        # Moments keep the padding at the end of the group, and masters may not.
        for pieces in (self._first, self._second) if stepped else ():
            sizes, wanted = [p.numel() for p in pieces], [p.numel() for p in masters]
            if _without_end(sizes, self.size) != wanted:
                raise CheckpointError(
                    f"Saved group {index} has moments of {sizes} elements and masters of {wanted}."
                )

    def cut(self, start: int, shape: Sequence[int]) -> Saved:
        master = _cut(self._masters, start, shape)
        if self._step is None:
            return Saved(master, None)
        first, second = _cut(self._first, start, shape), _cut(self._second, start, shape)
        return Saved(master, Moments(self._step, first, second))


def _without_end(sizes: Sequence[int], total: int) -> list[int]:
    kept = []
    for size in sizes:
        kept.append(min(size, total))
        total -= kept[-1]
    return kept


def _cut(pieces: Sequence[Tensor], start: int, shape: Sequence[int]) -> Tensor:
    """One parameter's elements: a view, or a copy if it spans several ranks' pieces."""
    parts, end = [], start + math.prod(shape)
    for piece in pieces:
        if start < piece.numel() and end > 0:
            parts.append(piece.detach().reshape(-1)[max(start, 0) : end])
        start, end = start - piece.numel(), end - piece.numel()
    if not parts:
        return pieces[0].new_empty(tuple(shape))
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(tuple(shape))

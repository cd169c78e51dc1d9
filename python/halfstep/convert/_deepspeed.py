"""Reads what DeepSpeed's optimizers share: the loss scale and the engine's configuration."""

from collections.abc import Mapping
from typing import Any

from halfstep._values import fields, integer, number
from halfstep.convert._run import DynamicScale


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

"""The run's part of a state dict: the counters, loss scale, recent norms and seed."""

from typing import Any

from torch import Tensor

from halfstep import _native
from halfstep._values import check_version, checked_seed, fields, integer, number, optional
from halfstep.errors import ArgumentError
from halfstep.loss_scale import load_scale, save_scale

FORMAT_VERSION = 1
# torch.distributed.checkpoint keeps extra keys only in the groups, so the first holds this one.
RUN_KEY = "halfstep"
BUFFERS_KEY = "ema_buffers"
_SEED, _EMA_STEPS = "seed", "ema_steps"


def save_run(run: _native.RunState) -> dict[str, Any]:
    # DCP refuses a file that lacks any key of the dict that it loads into, and takes a list as one
    # value. So what a file may lack ends a list, and has no key of its own.
    tags = [(_EMA_STEPS, run.ema_steps)] if run.ema_steps else []
    tags += [] if run.seed is None else [(_SEED, run.seed)]
    return {
        "format_version": FORMAT_VERSION,
        "steps": run.steps,
        "hopeless_skips": run.hopeless_skips,
        "loss_scale": None if run.loss_scale is None else save_scale(run.loss_scale),
        "loss_scale_override": run.loss_scale_override,
        # Present even with no spike guard, since DCP needs the same keys on both sides.
        "recent_norms": [*run.recent_norms, *tags],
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
    norms, tags = [*norms], dict[str, Any]()
    for name in (_SEED, _EMA_STEPS):
        match norms:
            case [*_, [str(tag), _]] if tag == name:
                tags[name] = norms.pop()[1]
    return _native.RunState(
        integer("steps", steps),
        integer("hopeless_skips", skips),
        None if scale is None else load_scale(scale),
        optional(number, "loss_scale_override", pinned),
        [number("A recent norm", norm) for norm in norms],
        integer("spikes_in_a_row", saved.get("spikes_in_a_row", 0)),
        checked_seed(tags[_SEED]) % 2**64 if _SEED in tags else None,
        integer(_EMA_STEPS, tags.get(_EMA_STEPS, 0)),
    )


def saved_buffers(saved_groups: Any) -> dict[str, Tensor]:
    """The buffers' averages in a state dict's groups, whose run has been checked."""
    run: Any = next((group[RUN_KEY] for group in saved_groups if group.get(RUN_KEY)), {})
    buffers = run.get(BUFFERS_KEY, {})
    if not (isinstance(buffers, dict) and all(isinstance(b, Tensor) for b in buffers.values())):
        raise ArgumentError(
            f"The optimizer's saved state needs tensors by name as {BUFFERS_KEY!r}."
        )
    return buffers

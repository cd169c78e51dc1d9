"""InternEvo's FSDPadaptOptimizer: one master for each parameter."""

from collections.abc import Mapping
from typing import Any

from halfstep._values import fields, integer, number
from halfstep.convert._adam import listed_params, pair_groups, read_adam
from halfstep.convert._files import Source, optimizer_in, read
from halfstep.convert._load import load_run
from halfstep.convert._run import DynamicScale, Run, Saved
from halfstep.errors import CheckpointError
from halfstep.optim.optimizer import Optimizer


def internevo(source: Source, opt: Optimizer) -> None:
    """Loads one rank's state of InternEvo's `FSDPadaptOptimizer`.

    Buffers and frozen weights are not converted, so load the model's state dict first.

    Args:
        source: The optimizer's state dict, as a path or as a loaded dict.
        opt: The optimizer to load into. It needs the run's groups, with that rank's parameters in
            the same order.
    """
    load_run(opt, lambda: _match(read(source), opt))


def _match(file: Mapping[str, Any], opt: Optimizer) -> Run:
    saved = optimizer_in(file, "InternEvo's FSDPadaptOptimizer", "flat_fp32_weights")
    keys = ("grad_scaler", "base_optim_states", "flat_fp32_weights")
    scaler, inner, masters = fields("The saved optimizer", saved, *keys)
    if not all(isinstance(own, list | tuple) for own in masters.values()):
        raise CheckpointError(
            "This is the state of InternEvo's HybridZeroOptimizer, whose masters are flat. Only "
            "that of its FSDPadaptOptimizer can be converted."
        )
    groups = read_adam(inner)
    run = Run(_scale(scaler))
    for ours, theirs in pair_groups(opt, groups):
        params = listed_params(opt, ours, groups[theirs])
        held = zip(params, masters[theirs], groups[theirs].moments, strict=True)
        run.state |= {param: Saved(master, moments) for param, master, moments in held}
        run.settings[ours] = groups[theirs].settings
    return run


def _scale(saved: Any) -> DynamicScale:
    keys = ("_scale", "_growth_step", "_hysteresis_step")
    scale, clean_steps, overflows = fields("The saved 'grad_scaler'", saved, *keys)
    return DynamicScale(
        "internlm",
        {},
        number("_scale", scale),
        integer("_growth_step", clean_steps),
        overflows=integer("_hysteresis_step", overflows),
    )

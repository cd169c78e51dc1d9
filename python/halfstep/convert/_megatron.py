"""Megatron's Float16OptimizerWithFloat16Params: one master for each 16-bit parameter."""

from collections.abc import Mapping
from typing import Any

from halfstep._values import fields, integer, number, optional
from halfstep.convert._adam import listed_params, pair_groups, read_adam, trainable
from halfstep.convert._files import Source, optimizer_in, read
from halfstep.convert._load import load_run
from halfstep.convert._run import DynamicScale, Run, Saved
from halfstep.errors import CheckpointError
from halfstep.optim.optimizer import Optimizer

_MASTERS = ("fp32_from_fp16_params", "fp32_from_fp16")
_SCALE_SETTINGS = {
    "loss_scale_window": "growth_interval",
    "hysteresis": "hysteresis",
    "min_loss_scale": "min_scale",
}


def megatron(source: Source, opt: Optimizer) -> None:
    """Loads the state of Megatron's `Float16OptimizerWithFloat16Params`, in float16 or bfloat16.

    Both its current and its older keys load. Float32 weights, buffers and frozen weights are not
    converted, so load the model's state dict first.

    Args:
        source: The optimizer's state dict or the trainer's `model_optim_rng.pt`, as a path or as a
            loaded dict.
        opt: The optimizer to load into. It needs the run's groups and parameters, in the same order
            and with the same dtypes.
    """
    load_run(opt, lambda: _match(read(source), opt))


def _match(file: Mapping[str, Any], opt: Optimizer) -> Run:
    saved = optimizer_in(file, "Megatron's float16 optimizer", *_MASTERS)
    masters = next(saved[key] for key in _MASTERS if key in saved)
    groups = read_adam(saved.get("optimizer", saved.get("optimizer_state_dict")))
    args = getattr(file.get("args"), "__dict__", {})
    run = Run(_scale(saved, args), optional(number, "clip_grad", args.get("clip_grad")))
    run.steps = file.get("iteration")
    for ours, theirs in pair_groups(opt, groups):
        params, own = listed_params(opt, ours, groups[theirs]), masters[theirs]
        narrow = [param for param in trainable(params) if param.itemsize == 2]
        holders = next((h for h in (params, trainable(params), narrow) if len(h) == len(own)), None)
        if holders is None:
            raise CheckpointError(
                f"Group {ours} has {len(own)} masters in the checkpoint, but {len(narrow)} "
                "16-bit parameters that are not frozen in the optimizer. Give each parameter the "
                "dtype that it had in the run."
            )
        master_of = dict(zip(holders, own, strict=True))
        for param, moments in zip(params, groups[theirs].moments, strict=True):
            if moments is not None or param in master_of:
                run.state[param] = Saved(master_of.get(param), moments)
        run.settings[ours] = groups[theirs].settings
    return run


def _scale(saved: Mapping[str, Any], args: Mapping[str, Any]) -> DynamicScale | float | None:
    # A constant scaler saves an empty dict.
    if not saved.get("grad_scaler"):
        return optional(number, "loss_scale", args.get("loss_scale") or None)
    keys = ("scale", "growth_tracker", "hysteresis_tracker")
    scale, clean_steps, left = fields("The saved 'grad_scaler'", saved["grad_scaler"], *keys)
    return DynamicScale(
        "megatron",
        {ours: args[theirs] for theirs, ours in _SCALE_SETTINGS.items() if theirs in args},
        number("scale", scale),
        integer("growth_tracker", clean_steps),
        integer("hysteresis_tracker", left),
    )

"""DeepSpeed's FP16_Optimizer: one flat tensor for each group."""

from collections.abc import Mapping
from typing import Any

from halfstep._values import fields, number, optional
from halfstep.convert._adam import pair_groups, read_adam, trainable
from halfstep.convert._deepspeed import FlatGroup, config_section, decouples_decay, dynamic_scale
from halfstep.convert._files import Source, optimizer_in, read
from halfstep.convert._load import load_run
from halfstep.convert._run import DynamicScale, Run
from halfstep.errors import CheckpointError
from halfstep.optim.optimizer import Optimizer


def deepspeed_fp16(source: Source, opt: Optimizer) -> None:
    """Loads the state of DeepSpeed's `FP16_Optimizer`, from a float16 or bfloat16 run.

    Both its current and its older layout load. Buffers and frozen weights are not converted, so
    load the model's state dict first.

    Args:
        source: The optimizer's state dict or the engine's `mp_rank_00_model_states.pt`, as a path
            or as a loaded dict.
        opt: The optimizer to load into. It needs the run's groups and parameters in the same order.
    """
    load_run(opt, lambda: _match(read(source), opt))


def _match(file: Mapping[str, Any], opt: Optimizer) -> Run:
    saved = optimizer_in(file, "DeepSpeed's FP16_Optimizer", "fp32_groups_flat")
    inner, flats = fields("The saved optimizer", saved, "optimizer_state_dict", "fp32_groups_flat")
    groups = read_adam(inner, decouples_decay(file))
    run = Run(_scale(saved, file), optional(number, "clip_grad", saved.get("clip_grad")))
    run.steps = file.get("global_steps", saved.get("cur_iter"))
    for ours, theirs in pair_groups(opt, groups):
        flat = FlatGroup(theirs, [flats[theirs]], groups[theirs].moments)
        params = opt.param_groups[ours]["params"]
        whole, unfrozen = (sum(p.numel() for p in some) for some in (params, trainable(params)))
        if flat.size not in (whole, unfrozen):
            raise CheckpointError(
                f"Group {ours} has {flat.size} elements in the checkpoint, but {whole} in the "
                f"optimizer, of which {unfrozen} are not frozen. DeepSpeed leaves frozen "
                "parameters out, so freeze the same ones before loading."
            )
        start = 0
        for param in params if flat.size == whole else trainable(params):
            run.state[param] = flat.cut(start, param.shape)
            start += param.numel()
        run.settings[ours] = groups[theirs].settings
    return run


def _scale(saved: Mapping[str, Any], file: Mapping[str, Any]) -> DynamicScale | float | None:
    if not saved.get("dynamic_loss_scale"):
        return optional(number, "cur_scale", saved.get("cur_scale"))
    config = config_section(file, "fp16")
    settings = {"min_scale": config["min_loss_scale"]} if "min_loss_scale" in config else {}
    if "cur_hysteresis" not in saved:
        # Versions that do not save it ignore the setting.
        settings["hysteresis"] = 1
    elif config:
        settings["hysteresis"] = config.get("hysteresis", 2)
        settings["consecutive_hysteresis"] = config.get("consecutive_hysteresis", False)
    return dynamic_scale("deepspeed_fp16", saved, settings)

"""DeepSpeed's ZeRO-1/2: flat groups cut among the ranks, matched by name."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep import _params
from halfstep._params import Group, Models
from halfstep._torch import local_tensors
from halfstep._torch.module_tables import EXTRA_STATE
from halfstep._values import PathLike, fields, number, optional, printable
from halfstep.convert._adam import AdamGroup, check_dense, moments_of, read_adam
from halfstep.convert._deepspeed import decouples_decay, dynamic_scale
from halfstep.convert._files import as_path
from halfstep.convert._flat import FlatGroup
from halfstep.convert._load import load_run
from halfstep.convert._run import DynamicScale, Run, Saved
from halfstep.convert._zero_folder import read_folder
from halfstep.distributed.names import Named, model_tensors, without_wrappers
from halfstep.errors import CheckpointError
from halfstep.optim.optimizer import Optimizer

_log = logging.getLogger("halfstep")

_SCALE_SETTINGS = {
    "min_scale": "min_scale",
    "delayed_shift": "hysteresis",
    "consecutive_hysteresis": "consecutive_hysteresis",
    "raise_error_at_min_scale": "raise_error_at_min_scale",
}


def deepspeed_zero(
    folder: PathLike, opt: Optimizer, model: Models | None = None, tag: str | None = None
) -> None:
    """Loads a checkpoint of DeepSpeed's ZeRO stage 1 or 2, from any number of ranks.

    Args:
        folder: what `save_checkpoint` was given, or a tag's own folder.
        opt: its parameters are matched by name.
        model: gives the parameters' names, and gets its buffers and frozen weights.
        tag: None takes the one in the file `latest`.
    """
    load_run(opt, lambda: _match(*read_folder(as_path(folder), tag), opt, model))


def _match(
    file: Mapping[str, Any], ranks: list[Mapping[str, Any]], opt: Optimizer, model: Models | None
) -> Run:
    in_model = model_tensors(_params.as_modules(model) or opt._engine.names.modules())
    saved = dict(_parameters(file, ranks))
    run = Run(_scale(ranks[0]), optional(number, "clip_grad", ranks[0].get("clip_grad")))
    run.steps = file.get("global_steps")
    lacking = []
    for index, named in _trained(opt, in_model):
        name = next((n for n in (named.name, *named.aliases) if n in saved), None)
        if name is None:
            lacking += [named.name] if named.tensor.requires_grad and named.tensor.numel() else []
            continue
        _check_whole(named)
        run.state[named.tensor], settings = saved.pop(name)
        if run.settings.setdefault(index, settings) != settings:
            raise CheckpointError(
                f"'{name}' was trained with {settings}, and others of the optimizer's group "
                f"{index} with {run.settings[index]}. Put them in different groups."
            )
    if lacking or saved:
        raise CheckpointError(
            f"The parameters do not match. Only in the optimizer: {_some(lacking)}. Only in the "
            f"checkpoint: {_some(saved)}. DeepSpeed leaves frozen parameters out, so freeze the "
            "same ones. If the optimizer lacks the names, pass `model`."
        )
    if model is not None:
        run.copies = _rest_of_model(file["module"], in_model.values(), run)
    return run


def _parameters(
    file: Mapping[str, Any], ranks: list[Mapping[str, Any]]
) -> Iterator[tuple[str, tuple[Saved, Group]]]:
    """Yields each parameter's name, with its state and the settings of its group."""
    what, key = "A rank's saved optimizer", "single_partition_of_fp32_groups"
    masters = [fields(what, rank, key)[0] for rank in ranks]
    adams = [_adam_of(rank, decouples_decay(file)) for rank in ranks]
    aligned = ranks[0].get("param_alignment_paddings")
    for index, shapes in enumerate(file["param_shapes"]):
        moments = [adam[index].moments[0] for adam in adams]
        flat = FlatGroup(index, [own[index] for own in masters], moments)
        gaps = aligned[index] if aligned else [0] * len(shapes)
        size = sum(map(math.prod, shapes.values())) + sum(gaps)
        # Some versions leave the padding at the end in.
        if not 0 <= flat.size - size < 2 * len(ranks):
            raise CheckpointError(
                f"The ranks' files hold {flat.size} elements of group {index}, but its "
                f"'param_shapes' add up to {size}."
            )
        start = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield without_wrappers(name), (flat.cut(start, shape), adams[0][index].settings)
            start += math.prod(shape) + gap


def _adam_of(rank: Mapping[str, Any], decoupled: bool | None) -> list[AdamGroup]:
    (inner,) = fields("A rank's saved optimizer", rank, "base_optimizer_state")
    if not isinstance(inner, list):
        return read_adam(inner, decoupled)
    # An elastic checkpoint has each group's state, and no hyper-parameters.
    step = rank.get("base_optimizer_state_step")
    return [AdamGroup({}, [moments_of(entry, step)]) for entry in inner]


def _scale(rank: Mapping[str, Any]) -> DynamicScale | float | None:
    if rank.get("loss_scaler") is None:
        return None
    saved = vars(rank["loss_scaler"])
    if "cur_iter" not in saved:
        return number("cur_scale", saved["cur_scale"])
    settings = {ours: saved[theirs] for theirs, ours in _SCALE_SETTINGS.items() if theirs in saved}
    return dynamic_scale("deepspeed", saved, settings)


def _trained(opt: Optimizer, in_model: dict[int, Named]) -> Iterator[tuple[int, Named]]:
    """Yields each of the optimizer's parameters as (group index, named parameter)."""
    for index, pairs in enumerate(opt._engine.names.of(opt.param_groups)):
        for name, param in pairs:
            plain = without_wrappers(name)
            # DDP's named_parameters() gives the prefix.
            own = Named(plain, param, "weight", [plain.removeprefix("module.")])
            yield index, in_model.get(id(param), own)


def _rest_of_model(
    module: Mapping[str, Any], tensors: Iterable[Named], run: Run
) -> list[tuple[Tensor, Tensor]]:
    saved = {without_wrappers(k): v for k, v in module.items() if not k.endswith(EXTRA_STATE)}
    copies, absent = [], []
    for named in tensors:
        found = [saved.pop(name) for name in (named.name, *named.aliases) if name in saved]
        if named.tensor in run.state:
            continue
        if not found:
            if named.kind == "buffer":
                raise CheckpointError(f"The checkpoint lacks the buffer '{named.name}'.")
            absent.append(named.name)
            continue
        _check_whole(named)
        check_dense(f"The saved '{named.name}'", found[0])
        if found[0].shape != named.tensor.shape:
            raise CheckpointError(
                f"'{named.name}' has shape {list(found[0].shape)} in the checkpoint, and "
                f"{list(named.tensor.shape)} in the model."
            )
        copies.append((named.tensor, found[0]))
    if saved:
        raise CheckpointError(f"The model lacks these of the checkpoint's tensors: {_some(saved)}.")
    if absent:
        _log.warning("The checkpoint was saved without the frozen weights %s.", _some(absent))
    return copies


def _check_whole(named: Named) -> None:
    if local_tensors.is_indirect(named.tensor):
        raise CheckpointError(
            f"'{named.name}' is split among ranks. Convert into the unsplit model, and move to "
            "this layout with halfstep.save and halfstep.load."
        )


def _some(names: Sequence[str] | Mapping[str, Any]) -> str:
    shown = ", ".join(f"'{printable(str(name))}'" for name in list(names)[:5]) or "none"
    return shown if len(names) <= 5 else f"{shown} and {len(names) - 5} more"

"""DeepSpeed's ZeRO-1/2: flat groups cut among the ranks, matched by name."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from halfstep import _params
from halfstep._params import Group, Models
from halfstep._torch import local_tensors
from halfstep._torch.module_tables import EXTRA_STATE
from halfstep._values import PathLike, fields, integer, number, optional, printable
from halfstep.convert._adam import AdamGroup, check_dense, moments_of, read_adam
from halfstep.convert._deepspeed import FlatGroup, decouples_decay, dynamic_scale
from halfstep.convert._files import as_path, read
from halfstep.convert._load import load_run
from halfstep.convert._run import DynamicScale, Run, Saved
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
_MODEL_FILE = "mp_rank_00_model_states.pt"
_LONGEST_TAG = 4096
_OTHER_KINDS = {
    "*zero_pp_rank_*_model_states.pt": "ZeRO stage 3",
    "mp_rank_01_model_states.pt": "a model-parallel run",
    "*_mp_rank_01_optim_states.pt": "a model-parallel run",
    "layer_*-model_*states.pt": "a pipeline-parallel run",
    "expp_rank_*_optim_states.pt": "an expert-parallel run",
}


def deepspeed_zero(
    folder: PathLike, opt: Optimizer, model: Models | None = None, tag: str | None = None
) -> None:
    """Loads a DeepSpeed ZeRO stage 1 or 2 checkpoint, written by any number of ranks.

    Args:
        folder: The folder that `save_checkpoint` was given, or the folder of one tag.
        opt: The optimizer to load into. Its parameters are matched by name.
        model: If given, it supplies the names, and its buffers and frozen weights are loaded too.
        tag: The checkpoint's tag. By default it is read from the file `latest`.
    """
    load_run(opt, lambda: _match(*_read_folder(as_path(folder), tag), opt, model))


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


def _read_folder(root: Path, tag: object) -> tuple[Mapping[str, Any], list[Mapping[str, Any]]]:
    """The model's file, and each data-parallel rank's optimizer state."""
    folder = _tagged(root, tag)
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder.")
    for pattern, kind in _OTHER_KINDS.items():
        if (sign := next(folder.glob(pattern), None)) is not None:
            _refuse(folder, kind, sign.name)
    if not (folder / _MODEL_FILE).is_file():
        raise CheckpointError(f"{folder} has no {_MODEL_FILE}. Is a tag or 'latest' missing?")
    model = read(folder / _MODEL_FILE)
    if model.get("mp_world_size", 1) != 1:
        _refuse(folder, "a model-parallel run", f"mp_world_size={model['mp_world_size']}")
    if model.get("param_shapes") is None:
        raise CheckpointError(
            f"{folder} has no 'param_shapes', so is not from ZeRO. For a run without ZeRO, give "
            f"its {_MODEL_FILE} to convert.deepspeed_fp16."
        )
    size = integer("dp_world_size", *fields(_MODEL_FILE, model, "dp_world_size"))
    prefix = "bf16_" if any(folder.glob("bf16_zero_pp_rank_*")) else ""
    ranks = []
    for rank in range(size):
        path = folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        if not path.is_file():
            raise CheckpointError(f"{folder} is from {size} ranks, and lacks {path.name}.")
        (saved,) = fields(path.name, read(path), "optimizer_state_dict")
        if "fp32_flat_groups" in saved:
            _refuse(folder, "ZeRO stage 3", "'fp32_flat_groups'")
        counts = saved.get("partition_count", size)
        if any(count != size for count in (counts if isinstance(counts, list) else [counts])):
            raise CheckpointError(
                f"{path.name} has its groups in {counts} parts, but the run had {size} ranks. "
                "It is from another save, or from an expert-parallel run."
            )
        ranks.append(saved)
    return model, ranks


def _tagged(root: Path, tag: object) -> Path:
    if tag is not None:
        return root / str(tag)
    if not (root / "latest").is_file():
        return root
    try:
        with (root / "latest").open(errors="surrogateescape") as file:
            name = file.read(_LONGEST_TAG).strip()
        folder = (root / name).resolve()
        if root.resolve() in folder.parents and folder.is_dir():
            return folder
    except (OSError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"{root / 'latest'} cannot be followed: {error}") from error
    raise CheckpointError(f"'latest' names {name[:200]!r}, which is not a folder inside {root}.")


def _refuse(folder: Path, kind: str, sign: str) -> None:
    raise CheckpointError(
        f"{folder} is from {kind} (it has {sign}). Only stages 1 and 2 of an unsplit model can "
        "be converted."
    )

"""Finds and reads the files of a DeepSpeed ZeRO-1/2 checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfstep._values import fields, integer
from halfstep.convert._files import read
from halfstep.errors import CheckpointError

_MODEL_FILE = "mp_rank_00_model_states.pt"
_LONGEST_TAG = 4096
_OTHER_KINDS = {
    "*zero_pp_rank_*_model_states.pt": "ZeRO stage 3",
    "mp_rank_01_model_states.pt": "a model-parallel run",
    "*_mp_rank_01_optim_states.pt": "a model-parallel run",
    "layer_*-model_*states.pt": "a pipeline-parallel run",
    "expp_rank_*_optim_states.pt": "an expert-parallel run",
}


def read_folder(root: Path, tag: object) -> tuple[Mapping[str, Any], list[Mapping[str, Any]]]:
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

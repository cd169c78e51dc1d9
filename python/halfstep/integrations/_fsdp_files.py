"""Loads the optimizer from the files that Accelerate writes under FSDP.

A float32 run's weights become the masters only if one call of torch.distributed.checkpoint reads
both them and the optimizer, and Accelerate keeps the two in separate folders.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate import utils
from accelerate.utils.constants import FSDP_MODEL_NAME, OPTIMIZER_NAME
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict

from halfstep.integrations import _common


def load_optimizer(
    plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    folder: str,
    index: int = 0,
    **keywords: Any,
) -> None:
    """Takes the place of Accelerate's `load_fsdp_optimizer`."""
    files = Path(folder, f"{OPTIMIZER_NAME}_{index}"), Path(folder, f"{FSDP_MODEL_NAME}_{index}")
    ours = _common.halfstep_ones([optimizer])
    is_ours = bool(ours) and accelerator.is_fsdp2 and all(path.is_dir() for path in files)
    if not (weights := _narrower_than_stored(model, files[1]) if is_ours else {}):
        utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, index, **keywords)
        return
    wanted = {"model": weights, "optimizer": state_dict.get_optimizer_state_dict(model, ours[0])}
    dcp.load(wanted, storage_reader=_TwoFolders(*files))  # type: ignore[attr-defined]
    state_dict.set_optimizer_state_dict(model, ours[0], wanted["optimizer"])


def _narrower_than_stored(model: nn.Module, folder: Path) -> dict[str, Tensor]:
    """The model's trained 16-bit weights that the files have in float32, by their names there."""
    stored: Any = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
    options = state_dict.StateDictOptions(ignore_frozen_params=True)
    # PEFT leaves the adapter's name out of the keys that it saves.
    adapter = f".{model.active_adapter}" if hasattr(model, "peft_config") else ""
    found = {}
    for name, weight in state_dict.get_model_state_dict(model, options=options).items():
        name = name if f"model.{name}" in stored else name.replace(adapter, "")
        dtype = getattr(getattr(stored.get(f"model.{name}"), "properties", None), "dtype", None)
        if dtype == torch.float32 and isinstance(weight, Tensor) and weight.itemsize == 2:
            found[name] = weight
    return found


class _TwoFolders(dcp.FileSystemReader):  # type: ignore[name-defined]
    """Reads the optimizer's folder, and the keys that begin with "model." from the model's."""

    def __init__(self, optimizer: Path, model: Path) -> None:
        super().__init__(optimizer)
        self._model = dcp.FileSystemReader(model)  # type: ignore[attr-defined]

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        own = super().read_metadata(*args, **kwargs)
        self._of_model = self._model.read_metadata(*args, **kwargs)
        return replace(
            own,
            state_dict_metadata=own.state_dict_metadata | self._of_model.state_dict_metadata,
            planner_data=own.planner_data | self._of_model.planner_data,
        )

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_reader(metadata, *args, **kwargs)
        self._model.set_up_storage_reader(self._of_model, *args, **kwargs)

    def read_data(self, plan: Any, planner: Any) -> Any:
        stored = self._of_model.state_dict_metadata
        weights = [item for item in plan.items if item.storage_index.fqn in stored]
        others = [item for item in plan.items if item.storage_index.fqn not in stored]
        self._model.read_data(replace(plan, items=weights), planner).wait()
        return super().read_data(replace(plan, items=others), planner)

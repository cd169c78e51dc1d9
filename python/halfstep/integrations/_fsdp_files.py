"""Loads the optimizer from the files that Accelerate writes under FSDP2.

A float32 run's weights become the masters only if one call of torch.distributed.checkpoint (DCP)
reads both them and the optimizer. Accelerate keeps the two in separate folders or files.
"""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import utils
from accelerate.utils.constants import FSDP_MODEL_NAME, OPTIMIZER_NAME
from torch import Tensor, nn
from torch.distributed.checkpoint import metadata, state_dict, state_dict_loader
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader

from halfstep import _native
from halfstep.distributed import communicator
from halfstep.integrations import _common
from halfstep.optim.wrap.wrapped import Wrapped


def load_optimizer(
    plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    folder: str,
    index: int = 0,
    regroup: Callable[[Any, dict[str, Any]], dict[str, Any]] | None = None,
    **keywords: Any,
) -> None:
    """Collective. Takes the place of Accelerate's `load_fsdp_optimizer`.

    `regroup` turns a loaded state dict into one with the optimizer's own groups.
    """
    ours = _common.halfstep_ones([optimizer])
    reader = _reader_of(Path(folder), index) if ours and accelerator.is_fsdp2 else None
    weights = {} if reader is None else _narrower_than_stored(model, reader)
    # Only Accelerate's way brings state that a wrapped optimizer does not have yet.
    if reader is None or (isinstance(ours[0], Wrapped) and not weights):
        utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, index, **keywords)
        return
    wanted = {"model": weights, "optimizer": state_dict.get_optimizer_state_dict(model, ours[0])}
    state_dict_loader.load(wanted, storage_reader=reader)
    loaded: Any = wanted["optimizer"]
    loaded = loaded if regroup is None else regroup(ours[0], loaded)
    state_dict.set_optimizer_state_dict(model, ours[0], loaded)


def _reader_of(folder: Path, index: int) -> FileSystemReader | None:
    """Collective. None unless all ranks see the files."""
    names, suffix = (OPTIMIZER_NAME, FSDP_MODEL_NAME), f"_{index}" if index else ""
    for kind, paths in [
        (_TwoFolders, [folder / f"{name}_{index}" for name in names]),
        (_TwoFiles, [folder / f"{name}{suffix}.bin" for name in names]),
    ]:
        is_here = all(path.exists() for path in paths)
        if all(_native.gather(communicator.connect(None), b"1" if is_here else b"")):
            reader: FileSystemReader = kind(*paths)
            return reader
    return None


def _narrower_than_stored(model: nn.Module, reader: FileSystemReader) -> dict[str, Tensor]:
    """The model's trained 16-bit weights that the files have in float32, by their names there."""
    stored = reader.read_metadata().state_dict_metadata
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


class _TwoFolders(FileSystemReader):
    """Reads the optimizer's folder, and the keys that begin with "model." from the model's."""

    def __init__(self, optimizer: Path, model: Path) -> None:
        super().__init__(optimizer)
        self._model = FileSystemReader(model)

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


class _TwoFiles(FileSystemReader):
    """Shows DCP two files of `torch.save`. They are mapped, so a rank reads only its shards."""

    def __init__(self, optimizer: Path, model: Path) -> None:
        super().__init__(optimizer.parent)
        files = {"optimizer": optimizer, "model": model}
        saved = {k: torch.load(v, "cpu", weights_only=True, mmap=True) for k, v in files.items()}
        self._flat = DefaultSavePlanner()
        self._flat.set_up_planner(saved, is_coordinator=True)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return metadata.BytesStorageMetadata()
            whole = metadata.ChunkStorageMetadata(torch.Size([0] * value.dim()), value.shape)
            properties = metadata.TensorProperties(dtype=value.dtype)
            return metadata.TensorStorageMetadata(properties, value.shape, [whole])

        stored = {key: described(value) for key, value in self._flat.state_dict.items()}
        return metadata.Metadata(stored, planner_data=self._flat.mappings)

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            value = self._flat.state_dict[item.storage_index.fqn]
            if isinstance(value, Tensor):
                spans = zip(item.storage_offsets, item.lengths, strict=True)
                piece = value[tuple(slice(start, start + length) for start, length in spans)]
                planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(piece))
            else:
                torch.save(value, pickled := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(pickled.getvalue()))
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

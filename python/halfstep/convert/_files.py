"""Reads other libraries' pickles without running or importing anything that they name."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch

from halfstep._values import PathLike, local_path
from halfstep.errors import CheckpointError

Source: TypeAlias = "PathLike | Mapping[str, Any]"

_LIBRARIES = ("deepspeed.", "megatron.", "internlm.", "transformer_engine.")
# Classes that trainers pickle beside the optimizer: arguments, random states and enums.
_HARMLESS = {
    "_io.BytesIO",
    "argparse.Namespace",
    "builtins.getattr",
    "datetime.timedelta",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
    "signal.Signals",
    "types.SimpleNamespace",
}


class _Inert:
    """Stands in for a class or a function. It keeps an object's attributes, and does nothing."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def as_path(path: PathLike) -> Path:
    return Path(os.fsdecode(local_path(path)))


def read(source: Source) -> Mapping[str, Any]:
    """The dict in a file, with its tensors mapped rather than read."""
    if isinstance(source, Mapping):
        return source
    path = str(as_path(source))
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        refused = sorted(n for n in named if not n.startswith(_LIBRARIES) and n not in _HARMLESS)
        if not refused:
            with torch.serialization.safe_globals([_stand_in(name) for name in named]):
                saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read as a torch.save file: {error}") from error
    if refused:
        raise CheckpointError(
            f"{path} pickles {', '.join(refused)}, and reading it would run code. If you trust "
            "the file, load it with torch.load(weights_only=False) and save it again without that."
        )
    if not isinstance(saved, Mapping):
        raise CheckpointError(f"{path} holds a {type(saved).__name__}, not a dict.")
    return saved


def optimizer_in(saved: Mapping[str, Any], what: str, *keys: str) -> Mapping[str, Any]:
    """The dict that has one of `keys`: `saved`, or its entry 'optimizer'."""
    nested = saved.get("optimizer")
    for candidate in (saved, nested):
        if isinstance(candidate, Mapping) and any(key in candidate for key in keys):
            return candidate
    inside = f", and its 'optimizer' {list(nested)[:12]}" if isinstance(nested, Mapping) else ""
    raise CheckpointError(
        f"This is not the state of {what}, which has {keys[0]!r}. It has the keys "
        f"{list(saved)[:12]}{inside}."
    )


def _stand_in(name: str) -> type:
    module, _, own = name.rpartition(".")
    return type(own, (_Inert,), {"__module__": module})

"""Modules' `get_extra_state` values, stored among a checkpoint's extra tensors.

The shared tensors hold every module's state, from the first rank that has the module. A rank whose
states are not rank 0's also stores its own, and gets them back on as many ranks.
"""

import hashlib
import io
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import _native
from halfstep.checkpoint import extra_values
from halfstep.checkpoint.extra_values import Stored
from halfstep.distributed.names import modules_with
from halfstep.distributed.parallel import raise_on_all_ranks
from halfstep.errors import CheckpointError

# The name of the tensor that holds the JSON, and the start of the other tensors' names.
_ROOT = "extra_state"


def _first_with_these(world: _native.Communicator, names: Sequence[str]) -> bool:
    """Collective. Whether this is the lowest rank with these names, and so sends for them."""
    digests = _native.gather(world, hashlib.sha256(json.dumps(names).encode()).digest())
    return digests.index(digests[world.rank]) == world.rank


def _encode(name: str, value: Any) -> dict[str, Any]:
    encoder = extra_values.Encoder(exact=True)
    text = json.dumps(encoder.encode(value, ascii(name)[1:-1]))
    return {
        "text": text,
        "on_device": [key for key, tensor in encoder.tensors.items() if not tensor.is_cpu],
        "tensors": {key: tensor.to("cpu", copy=True) for key, tensor in encoder.tensors.items()},
    }


def _as_stored(states: dict[str, dict[str, Any]], per_rank: bool) -> list[Stored]:
    index = {name: [s["text"], [*s["tensors"]], s["on_device"]] for name, s in states.items()}
    tensors = {f"{_ROOT}/{key}": t for s in states.values() for key, t in s["tensors"].items()}
    return [
        (name, t, per_rank)
        for name, t in (tensors | {_ROOT: extra_values.as_tensor(index)}).items()
    ]


def pack(world: _native.Communicator, model: Sequence[nn.Module]) -> list[Stored]:
    """Collective. The extra tensors that this rank is to save."""
    file = io.BytesIO()
    with raise_on_all_ranks(world):
        modules = modules_with("get_extra_state", model)
        own = {name: _encode(name, module.get_extra_state()) for name, module in modules.items()}
        if own and world.size > 1:
            torch.save(own, file)
    if world.size == 1:
        return _as_stored(own, False) if own else []
    digests = _native.gather(world, hashlib.sha256(file.getvalue()).digest() if own else b"")
    if not any(digests):
        return []
    told = file.getvalue() if _first_with_these(world, [*own]) else b""
    heard = _native.exchange(world, [told, *[b""] * (world.size - 1)])
    if world.rank != 0:
        return _as_stored(own, True) if own and digests[world.rank] != digests[0] else []
    shared: dict[str, dict[str, Any]] = {}
    for message in filter(None, reversed(heard)):
        shared |= torch.load(io.BytesIO(message), weights_only=True)
    return _as_stored(shared, False)


def is_module_state(name: str) -> bool:
    return name.partition("/")[0] == _ROOT


class ModuleStates:
    """Takes a checkpoint's states for a model, and sets them once the weights are loaded."""

    def __init__(self, world: _native.Communicator, model: Sequence[nn.Module] | None) -> None:
        """Collective. Finds the modules that have extra state, on any rank."""
        self._has_model = model is not None
        self._modules = modules_with("set_extra_state", model or ())
        self._givers = modules_with("get_extra_state", model or ())
        names = [*(self._givers | self._modules)]
        told = json.dumps(names).encode() if _first_with_these(world, names) else b""
        lists = map(json.loads, filter(None, _native.gather(world, told)))
        self._on_any_rank = {name for listed in lists for name in listed}
        self._values: dict[str, Any] = {}

    def read(self, shared: dict[str, Tensor], own: dict[str, Tensor]) -> str:
        """Decodes the saved states, changing no module. Returns sentences on any mismatches."""
        if not self._has_model or _ROOT not in shared:
            return ""
        saved: set[str] = set()
        try:
            for tensors in (shared, own) if _ROOT in own else (shared,):
                for name, entry in json.loads(extra_values.as_text(tensors[_ROOT])).items():
                    saved.add(name)
                    if name in self._modules:
                        self._values[name] = _decode(self._modules[name], tensors, *entry)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise CheckpointError(f"The modules' extra state cannot be read: {error!r}.") from None
        flaws = {
            "Missing from the checkpoint": (self._givers.keys() & self._modules.keys()) - saved,
            "Only in the checkpoint": saved - self._on_any_rank,
        }
        return " ".join(
            f"{title}: {', '.join(map(repr, sorted(names)))}."
            for title, names in flaws.items()
            if names
        )

    def install(self) -> None:
        for name, value in self._values.items():
            self._modules[name].set_extra_state(value)


def _decode(
    module: nn.Module, stored: dict[str, Tensor], text: str, keys: list[str], on_device: list[str]
) -> Any:
    tensors = {key: stored[f"{_ROOT}/{key}"] for key in keys}
    for key in on_device:
        tensors[key] = tensors[key].to(_device_of(module))
    return extra_values.decode(text, tensors, {})


def _device_of(module: nn.Module) -> torch.device:
    for tensor in (*module.parameters(), *module.buffers()):
        return tensor.device
    return torch.device("cuda" if torch.cuda.is_initialized() else "cpu")

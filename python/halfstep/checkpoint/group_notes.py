"""Encodes the keys that schedulers, wrapped optimizers and users add to a parameter group."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._params import Group
from halfstep._torch import local_tensors
from halfstep.checkpoint import extra_values
from halfstep.errors import ArgumentTypeError, CheckpointError
from halfstep.optim.groups import OWN_KEYS
from halfstep.optim.run_state import RUN_KEY


def encode(group: Group) -> str:
    """The group as JSON, without values that are arbitrary objects or hold parameters."""
    plain, with_tensors = [], []
    for key, given in group.items():
        if key in (*OWN_KEYS, RUN_KEY, "name"):
            continue
        value = given.item() if local_tensors.is_dtensor(given) and given.numel() == 1 else given
        encoder = extra_values.Encoder()
        try:
            pair = [encoder.encode(key, "A key"), encoder.encode(value, "value")]
        except ArgumentTypeError:
            continue
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            plain.append([pair[0], value.item()])  # For readers that know no tensors in groups.
        if not encoder.tensors:
            plain.append(pair)
        elif not _holds_parameters(value):
            tensors = {name: _describe(tensor) for name, tensor in encoder.tensors.items()}
            with_tensors.append([json.dumps(["list", *pair]), tensors])
    if with_tensors:
        plain.append([RUN_KEY, extra_values.Encoder().encode(with_tensors, "The group's tensors")])
    return json.dumps(["dict", *plain])


def _holds_parameters(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_holds_parameters, value))
    return isinstance(value, nn.Parameter)


def _describe(tensor: Tensor) -> list[Any]:
    return [tensor.dtype, [*tensor.shape], extra_values.as_text(tensor), not tensor.is_cpu]


def decode(text: str, device: torch.device) -> Group:
    """Inverts `encode`. Tensors that were not on the host come back on `device`."""
    notes = extra_values.decode(text, {}, {}) if text.startswith('["dict"') else {}
    try:
        for pair, described in notes.pop(RUN_KEY, ()):
            tensors = {name: _rebuild(device, *parts) for name, parts in described.items()}
            notes.update([extra_values.decode(pair, tensors, {})])
        is_sound = not any(key in notes for key in OWN_KEYS)
    except (ValueError, TypeError, AttributeError, RuntimeError):
        is_sound = False
    if not is_sound:
        raise CheckpointError("The checkpoint's notes on a parameter group cannot be read.")
    return dict(notes)


def _rebuild(
    device: torch.device, dtype: torch.dtype, shape: Sequence[int], data: bytes, on_device: bool
) -> Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape).to(device if on_device else "cpu", copy=True)


@torch.no_grad()
def install(pairs: Iterable[tuple[Group, Group]]) -> None:
    """Gives each live group its saved values, in place where it has a tensor that suits.

    A CUDA graph or a scheduler may hold that tensor.
    """
    written: set[int] = set()
    for group, saved in pairs:
        for key, value in saved.items():
            live = group.get(key)
            if not isinstance(live, Tensor) or not _suits(live, value):
                group[key] = value
                continue
            new = torch.as_tensor(value, dtype=live.dtype, device=live.device).expand(live.shape)
            # Groups share a tensor that is a default, and may have had different values in it.
            if id(live) in written and not torch.equal(live, new):
                group[key] = new.clone()
            else:
                written.add(id(live))
                live.detach().copy_(new)


def _suits(live: Tensor, value: Any) -> bool:
    if isinstance(value, Tensor):
        return (value.shape, value.dtype) == (live.shape, live.dtype)
    return isinstance(value, int | float)

"""Nested state as named tensors, such as `w/step` and `w/sums/0`, each with notes on its type."""

import json
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import quote

import torch
from torch import Tensor

from halfstep.checkpoint import extra_values
from halfstep.errors import ArgumentError, ArgumentTypeError

Notes: TypeAlias = dict[str, Any]

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
# A subclass comes back as the first of these that it is.
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


def name_of_key(key: Any) -> str:
    is_plain = isinstance(key, str) and key.isprintable() and not {*key} & {*"/%["} and key
    return key if is_plain else "%" + quote(repr(key), safe="")


def as_text(value: Any, where: str) -> str:
    """A value with no tensors in it, in the encoding of `extra`."""
    encoder = extra_values.Encoder()
    text = json.dumps(encoder.encode(value, where))
    if encoder.tensors:
        raise ArgumentTypeError(f"{where} has a tensor as a key or in a set.")
    return text


def from_text(text: str) -> Any:
    return extra_values.decode(text, {}, {})


def flatten(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Tensor, Notes]]:
    """Yields `value` itself first. A container's own tensor is its length."""
    if depth > extra_values.MOST_NESTING:
        raise ArgumentError(f"'{name:.200}' nests too deeply, or contains itself.")
    for tag, kind in (_SEQUENCES | _MAPPINGS).items():
        if isinstance(value, kind):
            keys = {"keys": as_text([*value], f"'{name}'")} if tag in _MAPPINGS else {}
            yield name, torch.tensor(len(value), device="cpu"), {"type": tag, **keys}
            for key, item in value.items() if keys else enumerate(value):
                yield from flatten(f"{name}/{name_of_key(key) if keys else key}", item, depth + 1)
            return
    encoder = extra_values.Encoder()
    plain = encoder.encode(value, f"'{name}'")
    if type(plain) in _NUMBERS and (type(plain) is not int or abs(plain) < 2**63):
        number = torch.tensor(plain, dtype=_NUMBERS[type(plain)], device="cpu")
        yield name, number, {"type": "number"}
    elif isinstance(plain, list) and plain[0] in ("tensor", "array"):
        tensor = encoder.tensors[plain[1]]
        yield name, tensor, {"type": plain[0]} | ({} if tensor.is_cpu else {"on_device": True})
    else:
        notes = {"type": "other", "value": as_text(value, f"'{name}'")}
        yield name, torch.empty(0, dtype=torch.uint8, device="cpu"), notes


def unflatten(name: str, found: Mapping[str, tuple[Tensor, Notes]], device: torch.device) -> Any:
    """Inverts `flatten`. Tensors that were not on the host come back on `device`."""
    tensor, notes = found[name]
    match tag := notes["type"]:
        case "number":
            return tensor.item()
        case "tensor":
            return tensor.to(device) if notes.get("on_device") else tensor
        case "array":
            return tensor.numpy()
        case "other":
            return from_text(notes["value"])
        case "list" | "tuple":
            items = (unflatten(f"{name}/{i}", found, device) for i in range(int(tensor)))
            return _SEQUENCES[tag](items)
    keys = from_text(notes["keys"])
    return _MAPPINGS[tag]({k: unflatten(f"{name}/{name_of_key(k)}", found, device) for k in keys})

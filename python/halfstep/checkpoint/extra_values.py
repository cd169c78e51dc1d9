"""Nested plain values and tensors, as JSON text and a table of tensors. Nothing is pickled."""

import base64
import io
import json
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halfstep._torch import local_tensors
from halfstep.errors import ArgumentError, ArgumentTypeError, CheckpointError

MOST_NESTING = 100

# A checkpoint's extra tensor: its name, its values, and whether it is this rank's own.
Stored: TypeAlias = tuple[str, Tensor, bool]

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# A subclass comes back as the first of these that it is.
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


@dataclass(frozen=True)
class PerRank:
    """Marks a value in a checkpoint's `extra` that differs between ranks, such as a random state.

    `load` gives each rank its own value back, unwrapped. If another number of ranks saved the
    checkpoint, the value is None. `load(..., per_rank="all")` gives all ranks' values instead.

    Attributes:
        value: anything that `extra` may hold.
    """

    value: Any


class Encoder:
    """Encodes values for JSON: JSON's own types as they are, and others as [tag, ...]."""

    def __init__(self, own: "Encoder | None" = None, exact: bool = False) -> None:
        """`exact` refuses a value that would come back as another type."""
        self._exact = exact
        self.tensors: dict[str, Tensor] = {}
        self.per_rank: dict[str, Any] = {}
        self._own = own

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        if depth > MOST_NESTING:
            raise ArgumentError(f"{where:.200} nests over {MOST_NESTING} deep, or contains itself.")
        if self._exact and not _keeps_its_type(value):
            raise ArgumentTypeError(
                f"{where} is a {torch.typename(type(value))}, which a checkpoint cannot give back "
                "as that type. Use None, numbers, texts, bytes, tensors, arrays, and plain lists, "
                "tuples, sets and dicts of them."
            )
        if self._exact and type(value) is torch.Size:
            return ["size", list(value)]
        if (numpy := sys.modules.get("numpy")) is not None:
            if isinstance(value, numpy.generic) and value.dtype.kind in "biufU":
                value = value.item()
            elif isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
                native = value.astype(value.dtype.newbyteorder("="), order="C")
                return ["array", self._keep(torch.from_numpy(native), where)]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, PerRank):
            inner = (self._own or self).encode(value.value, where, depth + 1)
            if self._own is None:
                return inner
            self._own.per_rank[where] = inner
            return ["per_rank", where]
        if isinstance(value, Tensor):
            return ["tensor", self._keep(value, where)]
        if isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, io.BytesIO):  # As Transformer Engine's modules give their state.
            return ["bytes_io", base64.b64encode(value.getvalue()).decode()]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        return self._container(value, where, depth + 1)

    def _container(self, value: Any, where: str, depth: int) -> list[Any]:
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return [tag, *(self.encode(v, f"{where}[{i}]", depth) for i, v in enumerate(value))]
        for tag, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                pairs = (
                    [self.encode(k, where, depth), self.encode(v, f"{where}[{k!r}]", depth)]
                    for k, v in value.items()
                )
                return [tag, *pairs]
        raise ArgumentTypeError(
            f"{where} is a {torch.typename(value)}. A checkpoint holds None, numbers, texts, "
            "bytes, tensors, arrays, and lists, tuples, sets and dicts of them. For an object, "
            "give its state_dict()."
        )

    def _keep(self, tensor: Tensor, where: str) -> str:
        if (
            local_tensors.is_dtensor(tensor)
            or tensor.layout != torch.strided
            or tensor.is_quantized
        ):
            raise ArgumentTypeError(f"{where} must be a plain dense tensor.")
        name = where[:1000]
        if name in self.tensors:
            name += f"#{len(self.tensors)}"
        self.tensors[name] = tensor.detach().resolve_conj().resolve_neg().contiguous()
        return name


def _keeps_its_type(value: Any) -> bool:
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    leaves = (bool, int, float, str, bytes, io.BytesIO, Tensor, array, torch.dtype, torch.Size)
    containers = (PerRank, *_SEQUENCES.values(), *_MAPPINGS.values())
    return value is None or type(value) in (*leaves, *containers)


def decode(text: str | bytes, tensors: Mapping[str, Tensor], own: Mapping[str, Any]) -> Any:
    """Inverts `Encoder`. `own` has this rank's decoded PerRank values, by their path."""

    def value_of(item: Any, depth: int) -> Any:
        if not isinstance(item, list | dict):
            return item
        if depth > MOST_NESTING + 2:
            raise ValueError("it nests too deeply")
        tag, rest = item[0], item[1:]
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](value_of(inner, depth + 1) for inner in rest)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]({value_of(k, depth + 1): value_of(v, depth + 1) for k, v in rest})
        (name,) = rest
        if tag == "dtype" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if tag == "size":
            return torch.Size(name)
        if tag == "per_rank":
            return own.get(name)
        if tag == "bytes":
            return base64.b64decode(name)
        if tag == "bytes_io":
            return io.BytesIO(base64.b64decode(name))
        if tag in ("tensor", "array"):
            return tensors[name] if tag == "tensor" else tensors[name].numpy()
        raise ValueError(f"{item!r:.200} is no known kind of value")

    try:
        return value_of(json.loads(text), 0)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise CheckpointError(f"The checkpoint's plain values cannot be read: {error}.") from None


def pack(extra: Any) -> list[Stored]:
    """`extra` as named tensors. Those named "json" hold the encoded text."""
    own = Encoder()
    shared = Encoder(own)
    shared.tensors["json"] = as_tensor(shared.encode(extra, "extra"))
    if own.per_rank:
        own.tensors["json"] = as_tensor(["dict", *own.per_rank.items()])
    return [
        (*pair, encoder is own) for encoder in (shared, own) for pair in encoder.tensors.items()
    ]


def unpack(
    shared: dict[str, Tensor], own: dict[str, Tensor] | list[dict[str, Tensor]]
) -> tuple[Any, bool]:
    """The saved `extra`, and whether any PerRank value in it is missing.

    `own` has one rank's tensors. If it lists those of all, each PerRank value is a list.
    """
    if "json" not in shared:
        return shared or None, False  # A C++ program saves bare tensors.
    if isinstance(own, list):
        ranks = [*map(_values_of_rank, own)]
        places = {place for values in ranks for place in values}
        asked = _Asked({place: [values.get(place) for values in ranks] for place in places})
    else:
        asked = _Asked(_values_of_rank(own))
    return decode(as_text(shared["json"]), shared, asked), asked.in_vain


def _values_of_rank(tensors: dict[str, Tensor]) -> dict[str, Any]:
    values = decode(as_text(tensors["json"]), tensors, {}) if "json" in tensors else {}
    if not isinstance(values, dict):
        raise CheckpointError("The checkpoint's PerRank values cannot be read.")
    return values


class _Asked(dict[str, Any]):
    in_vain = False

    def get(self, key: str, default: Any = None) -> Any:
        self.in_vain = self.in_vain or key not in self
        return super().get(key, default)


def as_tensor(tree: Any, step: int = 1) -> Tensor:
    """`tree` as JSON bytes, padded with spaces to a multiple of `step`."""
    text = json.dumps(tree).encode()
    return torch.frombuffer(bytearray(text + b" " * (-len(text) % step)), dtype=torch.uint8)


def as_text(tensor: Tensor) -> bytes:
    text = bytearray(tensor.nbytes)
    if text:
        torch.frombuffer(text, dtype=torch.uint8).copy_(tensor.reshape(-1).view(torch.uint8))
    return bytes(text)

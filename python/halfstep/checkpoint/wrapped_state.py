"""A wrapped optimizer's state in a checkpoint.

A tensor that is laid out like its parameter `w` is saved as `w/key`, and is cut anew at a load. All
else is JSON in `w//json`, with its tensors beside it, and stays whole. So does what belongs to no
parameter, under the name of the optimizer's place in the list.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep import _native, _params
from halfstep._torch import local_tensors
from halfstep.checkpoint import extra_values
from halfstep.checkpoint.contents import STORED_AS, Contents, Piece
from halfstep.errors import CheckpointError
from halfstep.optim.wrap import inner_dicts
from halfstep.optim.wrap.standins import Inner
from halfstep.optim.wrap.wrapped import Wrapped

_JSON = "/json"
_FLOATS = dict(zip(("F16", "BF16", "F32", "F64"), local_tensors.FLOATS, strict=True))
_DTYPES = _FLOATS | {name: dtype for dtype, name in STORED_AS.items()}
# Experts of one name are loaded by one description, so their texts get one length.
_TEXT_STEP = 256


def _held(opt: Wrapped, contents: Contents) -> list[tuple[Inner, Tensor, list[Piece]]]:
    pairs = [(inner, p) for inner in opt.optimizers for p in _params.listed(inner.param_groups)]
    return [
        (inner, param, pieces)
        for index, ((inner, param), pieces) in enumerate(zip(pairs, contents.pieces, strict=True))
        if opt._update.is_here(index) and pieces and param.numel() > 0
    ]


def _add(contents: Contents, piece: Piece, name: str, key: str, tensor: Tensor) -> None:
    _, placement, elements = piece
    whole = key.startswith("/")
    part = tensor if whole or elements is None else tensor[slice(*elements)]
    contents.add(f"{name}/{key}", part, "state", placement.renamed(f"{name}/{key}", whole))


def _name_of(position: int) -> str:
    return f"optimizers[{position}]"


def _is_cut_like(param: Any, value: Any) -> bool:
    if not torch.is_tensor(value) or value.dim() == 0:
        return False
    if local_tensors.is_dtensor(value):
        return local_tensors.is_sharded_like(value, param)
    return value.shape == local_tensors.weight_of(param).shape


def _encode(name: str, value: Any) -> dict[str, Tensor]:
    """`value` as a JSON tensor and the tensors that it refers to, by key."""
    encoder = extra_values.Encoder()
    try:
        encoded = encoder.encode(value, "state")
    except TypeError as error:
        raise type(error)(f"For '{name}', {error}") from None
    on_device = [key for key, tensor in encoder.tensors.items() if not tensor.is_cpu]
    text = extra_values.as_tensor(["list", ["list", *on_device], encoded], _TEXT_STEP)
    return {f"/{key}": tensor for key, tensor in encoder.tensors.items()} | {_JSON: text}


def _decode(tensors: dict[str, Tensor], device: torch.device) -> Any:
    text = extra_values.as_text(tensors[_JSON])
    whole = {key[1:]: value for key, value in tensors.items() if key.startswith("/")}
    on_device = extra_values.decode(text, whole, {})[0]
    whole |= {key: whole[key].to(device) for key in on_device}
    return extra_values.decode(text, whole, {})[1]


def add_for_save(opt: Wrapped, contents: Contents) -> None:
    """Adds the wrapped state. Collective if a state DTensor is sharded unlike its parameter."""
    opt._update.drop_pretended_state()
    for inner, param, pieces in _held(opt, contents):
        if not (entry := inner.state.get(param)):
            continue
        tensors = {
            key: local_tensors.weight_of(value)
            for key, value in entry.items()
            if isinstance(key, str) and "/" not in key and _is_cut_like(param, value)
        }
        rest = {
            key: value.full_tensor() if local_tensors.is_dtensor(value) else value
            for key, value in entry.items()
            if key not in tensors
        }
        # The optimizer works on this rank's shard with these, and expects no DTensors back.
        plain = [
            k for k, v in entry.items() if local_tensors.is_dtensor(param) and type(v) is Tensor
        ]
        spread = (key for key in rest if local_tensors.is_dtensor(entry[key]))
        dims = {key: local_tensors.shard_dims(entry[key]) for key in spread}
        tensors |= _encode(pieces[0][0].name, [rest, plain, dims])
        for piece in pieces:
            for key, tensor in tensors.items():
                _add(contents, piece, piece[0].name, key, tensor)
    for position, inner in enumerate(opt.optimizers):
        name, rest = _name_of(position), inner_dicts.read(inner)[1]
        for key, tensor in _encode(name, rest).items() if rest else ():
            contents.add(f"{name}/{key}", tensor, "state")


@dataclass
class _Arrival:
    inner: Inner
    param: Tensor
    names: list[str]
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Arrivals:
    """Buffers that a load fills with wrapped state, which is then handed to the optimizers."""

    def __init__(self, opt: Wrapped, contents: Contents, folder: bytes) -> None:
        opt._update.drop_pretended_state()
        self._opt = opt
        self._size = opt._world().size
        self._per_rank: list[str] = []
        saved: dict[str, dict[str, tuple[list[int], torch.dtype]]] = defaultdict(dict)
        for full, rank, shape, code in _native.saved_state(folder):
            full = re.sub(r"\[\d+ of \d+\]$", "", full)
            name, double, key = full.partition("//")
            name, key = (name, "/" + key) if double else full.rpartition("/")[::2]
            if key not in saved[name] or rank == opt._world().rank:
                saved[name][key] = (shape, _DTYPES[code])
            self._per_rank += [] if rank is None else [full]
        self._device = next(_params.listed(opt.param_groups), torch.empty(0)).device
        self._rests: list[tuple[Inner, dict[str, Tensor]]] = []
        for position, inner in enumerate(opt.optimizers):
            found = saved.get(_name_of(position), {})
            rooms = {key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in found.items()}
            for key, room in rooms.items():
                contents.add(f"{_name_of(position)}/{key}", room, "state")
            self._rests.append((inner, rooms))
        self._arrivals = []
        for inner, param, pieces in _held(opt, contents):
            arrival = _Arrival(inner, param, [piece[0].name for piece in pieces])
            self._arrivals.append(arrival)
            for piece in pieces:
                name = next((n for n in (piece[0].name, *piece[0].aliases) if n in saved), "")
                for key, (shape, dtype) in saved.get(name, {}).items():
                    if key.startswith("/") and key in arrival.tensors:
                        continue
                    if key not in arrival.tensors:
                        arrival.tensors[key] = self._room(arrival, key, shape, dtype)
                    arrival.names.append(f"{name}/{key}")
                    _add(contents, piece, name, key, arrival.tensors[key])

    @staticmethod
    def _room(arrival: _Arrival, key: str, shape: list[int], dtype: torch.dtype) -> Tensor:
        if key.startswith("/"):
            return torch.empty(shape, dtype=dtype)
        weight = local_tensors.weight_of(arrival.param)
        # A load writes only once all is verified, so what is there already can be used again.
        old = local_tensors.weight_of((arrival.inner.state.get(arrival.param) or {}).get(key))
        if torch.is_tensor(old) and (old.shape, old.dtype) == (weight.shape, dtype):
            return old
        return torch.zeros_like(weight, dtype=dtype, requires_grad=False)

    def check(self, ranks: int) -> None:
        if self._per_rank and ranks != self._size:
            raise CheckpointError(
                f"Each of the {ranks} ranks that saved had its own '{self._per_rank[0]}', which "
                f"cannot be split among {self._size}. To load without it, turn `moments` off."
            )

    def install(self, unmatched: str) -> None:
        for arrival in self._arrivals:
            if any(f"'{name}'" in unmatched for name in arrival.names):
                continue
            param, tensors = arrival.param, arrival.tensors
            arrival.inner.state.pop(param, None)
            if _JSON not in tensors:
                continue
            entry, plain, dims = _decode(tensors, param.device)
            for key, value in entry.items():
                if torch.is_tensor(value) and value.dim() > 0 and key not in plain:
                    entry[key] = local_tensors.spread_like(param, value, dims.get(key, ()))
            for key, value in tensors.items():
                if not key.startswith("/"):
                    entry[key] = value if key in plain else local_tensors.like(param, value)
            arrival.inner.state[param] = entry
        for inner, tensors in self._rests:
            inner_dicts.write_rest(inner, _decode(tensors, self._device) if tensors else {})
        self._opt._update.note_narrow_state()

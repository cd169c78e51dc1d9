"""A wrapped optimizer's state in a checkpoint.

The state `key` of a parameter `w` is the tensor `w/key`. If that is laid out like `w`, it is cut
anew at a load. All else stays whole. What belongs to no parameter is named after the optimizer's
place in the list.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep import _params
from halfstep._torch import local_tensors
from halfstep.checkpoint import extra_values, named_values
from halfstep.checkpoint.named_values import Notes
from halfstep.distributed.placement import Part
from halfstep.errors import CheckpointError
from halfstep.optim.contents import STORED_AS, Contents, Piece, typed
from halfstep.optim.wrap import inner_dicts
from halfstep.optim.wrap.standins import Inner
from halfstep.optim.wrap.wrapped import Wrapped

_FLOATS = dict(zip(("F16", "BF16", "F32", "F64"), local_tensors.FLOATS, strict=True))
_DTYPES = _FLOATS | {name: dtype for dtype, name in STORED_AS.items()}


def _held(opt: Wrapped, contents: Contents) -> list[tuple[Inner, Tensor, list[Piece]]]:
    pairs = [(inner, p) for inner in opt.optimizers for p in _params.listed(inner.param_groups)]
    return [
        (inner, param, pieces)
        for index, ((inner, param), pieces) in enumerate(zip(pairs, contents.pieces, strict=True))
        if opt._update.is_here(index) and pieces and param.numel() > 0
    ]


def _name_of(position: int) -> str:
    return f"optimizers[{position}]"


def _is_cut_like(param: Any, value: Any) -> bool:
    if param is None or not torch.is_tensor(value) or value.dim() == 0:
        return False
    if local_tensors.is_dtensor(value):
        return local_tensors.is_sharded_like(value, param)
    return value.shape == local_tensors.weight_of(param).shape


def _flatten(owner: str, param: Any, entry: dict[Any, Any]) -> Iterator[tuple[str, Tensor, Notes]]:
    """Yields the entry's tensors, named from the slash on. Only whole ones have a "type"."""
    for key, value in entry.items():
        name = named_values.name_of_key(key)
        notes: Notes = {} if name == key else {"key": named_values.as_text(key, f"'{owner}'")}
        # The optimizer works on this rank's shard with these, and expects no DTensors back.
        if local_tensors.is_dtensor(param) and type(value) is Tensor and value.dim() > 0:
            notes["local"] = True
        if _is_cut_like(param, value):
            yield f"/{name}", local_tensors.weight_of(value), notes
            continue
        if is_spread := local_tensors.is_dtensor(value):
            notes["shard_dims"] = local_tensors.shard_dims(value)
        whole = value.full_tensor() if is_spread else value
        for full, tensor, typed_as in named_values.flatten(f"{owner}/{name}", whole):
            yield full.removeprefix(owner), tensor, typed_as | notes
            notes = {}


def _add(contents: Contents, piece: Piece, name: str, tensor: Tensor, notes: Notes) -> None:
    _, placement, elements = piece
    whole = "type" in notes
    part = tensor if whole or elements is None else tensor[slice(*elements)]
    text = json.dumps(notes) if notes else ""
    contents.add(name, part, "state", placement.renamed(name, whole), notes=text)


def add_for_save(opt: Wrapped, contents: Contents) -> None:
    """Adds the wrapped state. Collective if a state DTensor is sharded unlike its parameter."""
    opt._update.drop_pretended_state()
    for inner, param, pieces in _held(opt, contents):
        for suffix, tensor, notes in _flatten(pieces[0][0].name, param, inner.state.get(param, {})):
            for piece in pieces:
                _add(contents, piece, piece[0].name + suffix, tensor, notes)
    for position, inner in enumerate(opt.optimizers):
        owner = _name_of(position)
        for suffix, tensor, notes in _flatten(owner, None, inner_dicts.read(inner)[1]):
            contents.add(owner + suffix, tensor, "state", notes=json.dumps(notes))


@dataclass
class _Arrival:
    """One parameter's saved state, or that of no parameter. Tensors are named from the slash on."""

    inner: Inner
    param: Tensor | None
    names: list[str]
    cut: dict[str, tuple[Tensor, Notes]] = field(default_factory=dict)
    asked: dict[str, tuple[str, int]] = field(default_factory=dict)
    entry: dict[Any, Any] = field(default_factory=dict)
    notes: dict[Any, Notes] = field(default_factory=dict)


class Arrivals:
    """Receives wrapped state from a load, and then hands it to the optimizers."""

    def __init__(self, opt: Wrapped, contents: Contents) -> None:
        opt._update.drop_pretended_state()
        self._opt = opt
        self._contents = contents
        self._size = opt._world().size
        self._device = next(_params.listed(opt.param_groups), torch.empty(0)).device
        self._version = 0
        self._per_rank: list[str] = []
        self._saved: dict[str, dict[str, tuple[str, Notes]]] = defaultdict(dict)
        self._arrivals: list[_Arrival] = []

    def expect(self, version: int, states: list[tuple[str, int | None, str, str]]) -> None:
        """Asks the load for those of the checkpoint's state tensors that are this rank's."""
        self._version = version
        owners = {_name_of(position) for position in range(len(self._opt.optimizers))}
        for pieces in self._contents.pieces:
            owners.update(name for named, _, _ in pieces for name in (named.name, *named.aliases))
        for listed, rank, dtype, notes in states:
            name = re.sub(r"\[\d+ of \d+\]$", "", listed)
            owner = name.rpartition("/")[0]
            if version == 1 and owner not in owners and "//" in name:
                heads = (name[: slashes.start()] for slashes in re.finditer("(?=//)", name))
                self._saved[next((h for h in heads if h in owners), "")][name] = (
                    dtype,
                    {"type": "tensor"},
                )
            else:
                self._saved[owner][name] = dtype, json.loads(notes or "{}")
            self._per_rank += [] if rank is None else [name]
        for position, inner in enumerate(self._opt.optimizers):
            self._arrivals.append(arrival := _Arrival(inner, None, []))
            for name, _, _ in self._below(owner := _name_of(position)):
                asked = self._contents.native.ask_for_state(Part().native(name))
                arrival.asked[name.removeprefix(owner)] = asked
        for inner, param, pieces in _held(self._opt, self._contents):
            self._arrivals.append(arrival := _Arrival(inner, param, [p[0].name for p in pieces]))
            for piece in pieces:
                self._expect_piece(arrival, param, piece)

    def _below(self, owner: str) -> Iterator[tuple[str, str, Notes]]:
        for name, (dtype, notes) in self._saved.get(owner, {}).items():
            yield name, dtype, notes
            yield from self._below(name) if "type" in notes else ()

    def _expect_piece(self, arrival: _Arrival, param: Tensor, piece: Piece) -> None:
        named, placement, _ = piece
        owner = next((n for n in (named.name, *named.aliases) if n in self._saved), named.name)
        for name, dtype, notes in self._below(owner):
            suffix = name.removeprefix(owner)
            arrival.names.append(name)
            if "type" not in notes:
                if suffix not in arrival.cut:
                    arrival.cut[suffix] = _room(arrival.inner, param, suffix, dtype), notes
                _add(self._contents, piece, name, arrival.cut[suffix][0], {})
            elif suffix not in arrival.asked:
                whole = placement.renamed(name, True)
                arrival.asked[suffix] = self._contents.native.ask_for_state(whole)

    def accept(self, ranks: int, states: list[tuple[str, int, Tensor, str, str]]) -> None:
        """Decodes the whole tensors, and changes nothing."""
        if self._per_rank and ranks != self._size:
            raise CheckpointError(
                f"Each of the {ranks} ranks that saved had its own '{self._per_rank[0]}', which "
                f"cannot be split among {self._size}. To load without it, turn `moments` off."
            )
        given = {(name, i): (typed(t, code), notes) for name, i, t, code, notes in states}
        for arrival in self._arrivals:
            device = self._device if arrival.param is None else arrival.param.device
            try:
                whole = {
                    suffix: (given[asked][0], json.loads(given[asked][1] or "{}"))
                    for suffix, asked in arrival.asked.items()
                    if asked in given
                }
                (_decode_version_1 if self._version == 1 else _decode)(arrival, whole, device)
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                raise CheckpointError(f"The wrapped state cannot be read: {error!r}.") from None

    def install(self, unmatched: str) -> None:
        for arrival in self._arrivals:
            if (param := arrival.param) is None:
                continue
            if unmatched and any(f"'{name}'" in unmatched for name in arrival.names):
                continue
            arrival.inner.state.pop(param, None)
            for key, value in arrival.entry.items():
                notes = arrival.notes[key]
                if not torch.is_tensor(value) or notes.get("local"):
                    continue
                if "type" not in notes:
                    arrival.entry[key] = local_tensors.like(param, value)
                elif value.dim() > 0:
                    dims = notes.get("shard_dims", ())
                    arrival.entry[key] = local_tensors.spread_like(param, value, dims)
            if arrival.entry:
                arrival.inner.state[param] = arrival.entry
        for arrival in self._arrivals:
            if arrival.param is None:
                inner_dicts.write_rest(arrival.inner, arrival.entry)
        self._opt._update.note_narrow_state()


def _room(inner: Inner, param: Tensor, suffix: str, stored_as: str) -> Tensor:
    weight, dtype = local_tensors.weight_of(param), _DTYPES[stored_as]
    # A load writes only once all is verified, so what is there already can be used again.
    old = local_tensors.weight_of((inner.state.get(param) or {}).get(suffix[1:]))
    if torch.is_tensor(old) and (old.shape, old.dtype) == (weight.shape, dtype):
        return old
    return torch.zeros_like(weight, dtype=dtype, requires_grad=False)


def _decode(
    arrival: _Arrival, whole: dict[str, tuple[Tensor, Notes]], device: torch.device
) -> None:
    for suffix, (tensor, notes) in (whole | arrival.cut).items():
        if suffix.count("/") == 1:
            key = named_values.from_text(notes["key"]) if "key" in notes else suffix[1:]
            is_cut = suffix in arrival.cut
            arrival.entry[key] = tensor if is_cut else named_values.unflatten(suffix, whole, device)
            arrival.notes[key] = notes


def _decode_version_1(
    arrival: _Arrival, whole: dict[str, tuple[Tensor, Notes]], device: torch.device
) -> None:
    """All but the cut tensors is one JSON text, `w//json`, with its tensors as `w//<name>`."""
    tensors = {suffix[2:]: tensor for suffix, (tensor, _) in whole.items()}
    if "json" not in tensors:
        return
    text = extra_values.as_text(tensors["json"])
    on_device = extra_values.decode(text, tensors, {})[0]
    tensors |= {key: tensors[key].to(device) for key in on_device}
    value = extra_values.decode(text, tensors, {})[1]
    arrival.entry, local, dims = (value, (), {}) if arrival.param is None else value
    for key in arrival.entry:
        arrival.notes[key] = {"type": "", "local": key in local, "shard_dims": dims.get(key, ())}
    for suffix, (tensor, _) in arrival.cut.items():
        arrival.entry[suffix[1:]] = tensor
        arrival.notes[suffix[1:]] = {"local": suffix[1:] in local}

"""The parts of an EMA that need PyTorch: averaging buffers, and lending averages to the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep._params import Group
from halfstep._torch import fsdp, local_tensors
from halfstep._torch.module_tables import buffers_of
from halfstep.distributed.names import model_tensors
from halfstep.errors import ArgumentError
from halfstep.optim.engine import Engine, State


class Averages:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self.of_buffers: dict[str, Tensor] = {}
        """By name. A buffer that has none yet is its own average."""
        # Where each buffer is kept, since modules replace them.
        self._slots: dict[str, tuple[dict[str, Any], str]] = {}
        self._generation: int | None = None
        # The averages view flat tensors, so that a step takes a few calls however many there are.
        self._packs: list[tuple[list[str], Tensor]] = []
        self._packed: object = None

    def check_is_on(self) -> None:
        if not self._is_on:
            raise ArgumentError(
                "This optimizer keeps no average. Build it with ema=, as in ema=0.999."
            )

    def buffers(self, engine: Engine) -> dict[str, Tensor]:
        """The floating-point buffers that the model's state dict has."""
        # A copy of the optimizer has no modules, and keeps the slots that were copied with it.
        if (
            self._is_on
            and self._generation != engine.generation
            and (modules := engine.names.modules())
        ):
            named = model_tensors(modules)
            self._slots = {
                named[id(buffer)].name: (table, key)
                for root in modules
                for table in map(buffers_of, root.modules())
                for key, buffer in table.items()
                if id(buffer) in named
            }
            self._generation = engine.generation
        found = ((name, table.get(key)) for name, (table, key) in self._slots.items())
        return {n: b for n, b in found if b is not None and b.dtype in local_tensors.FLOATS}

    def by_buffer(self, engine: Engine) -> dict[int, Tensor]:
        """Each average in its buffer's type, by that buffer's id."""
        pairs = ((b, self.of_buffers.get(name)) for name, b in self.buffers(engine).items())
        return {id(b): _cast_like(b, average) for b, average in pairs if _fits(average, b)}

    @torch.no_grad()
    def follow_step(self, engine: Engine) -> None:
        """Moves the buffers' averages as far as the step has moved the masters'."""
        if not self._is_on or not (found := self.buffers(engine)):
            return
        buffers = {name: local_tensors.weight_of(buffer) for name, buffer in found.items()}
        if (kinds := [(n, b.shape, b.dtype, b.device) for n, b in buffers.items()]) != self._packed:
            self._pack(buffers)
            self._packed = kinds
        live_rate = engine.native.ema_rate()
        for names, flat in self._packs:
            now = torch.cat([buffers[name].reshape(-1) for name in names]).to(flat.dtype)
            rate = live_rate.to(flat)
            moved = flat + (now - flat) * rate  # Unfused, so that all devices round alike.
            # The infinities of a mask stay as they are.
            flat.copy_(torch.where(rate > 0, torch.where(moved.isfinite(), moved, now), flat))

    def _pack(self, buffers: Mapping[str, Tensor]) -> None:
        by_kind = defaultdict(list)
        for name, buffer in buffers.items():
            by_kind[buffer.device, torch.promote_types(buffer.dtype, torch.float32)].append(name)
        old, self.of_buffers, self._packs = self.of_buffers, {}, []
        for kind, names in by_kind.items():
            starts = [old[n] if _fits(old.get(n), buffers[n]) else buffers[n] for n in names]
            flat = torch.cat([start.to(*kind).reshape(-1) for start in starts])
            self._packs.append((names, flat))
            for name, part in zip(names, flat.split([s.numel() for s in starts]), strict=True):
                self.of_buffers[name] = part.view(buffers[name].shape)

    def saved(self, engine: Engine, for_dcp: bool) -> dict[str, Tensor]:
        """DCP loads only the keys that it finds, so it gets NaNs for an average yet to start."""
        if not for_dcp:
            return dict(self.of_buffers)
        buffers = {name: local_tensors.weight_of(b) for name, b in self.buffers(engine).items()}
        return {
            name: self.of_buffers[name]
            if _fits(self.of_buffers.get(name), b)
            else torch.full_like(b, torch.nan, dtype=torch.promote_types(b.dtype, torch.float32))
            for name, b in buffers.items()
        }

    def load(self, saved: Mapping[str, Tensor]) -> None:
        given = saved.items() if self._is_on else ()
        self.of_buffers = {n: t.detach().clone() for n, t in given if not t.isnan().all()}
        self._packed = None

    @contextmanager
    def lent(self, engine: Engine, groups: list[Group], state: State) -> Iterator[None]:
        """The model has the averages meanwhile. Its own values wait on the host."""
        modules, params = engine.names.modules(), engine.params
        fsdp.reshard(params, modules)
        with ExitStack() as undo:
            undo.callback(torch.clear_autocast_cache)
            for index, param in enumerate(params):
                engine.bind_weight(index, groups, state)
                if (average := engine.native.average(index)) is not None:
                    undo.callback(_fill, param, _copy_of(param))
                    _fill(param, _cast_like(param, average))
            averages = self.by_buffer(engine)
            for table, key in self._slots.values():
                if (buffer := table.get(key)) is not None:
                    _lend_buffer(table, key, averages.get(id(buffer)), undo)
            torch.clear_autocast_cache()
            undo.callback(fsdp.reshard, params, modules)
            undo.callback(setattr, engine, "is_lent", False)
            engine.is_lent = True
            yield

    def __getstate__(self) -> dict[str, Any]:
        return vars(Averages(self._is_on)) | {"of_buffers": self.of_buffers, "_slots": self._slots}


def _copy_of(tensor: Tensor) -> Tensor:
    return local_tensors.weight_of(tensor).detach().to("cpu", copy=True)


@torch.no_grad()
def _fill(tensor: Tensor, values: Tensor) -> None:
    local_tensors.weight_of(tensor).copy_(values)


def _lend_buffer(table: dict[str, Any], key: str, average: Tensor | None, undo: ExitStack) -> None:
    """Whatever a forward does to the buffer meanwhile is undone, and so is its replacement."""
    buffer = table[key]
    undo.callback(lambda: table.update({key: buffer.to(getattr(table[key], "device", None))}))
    if 0 in local_tensors.weight_of(buffer).stride():  # An expanded tensor cannot be written.
        table[key] = buffer if average is None else local_tensors.like(buffer, average.clone())
        return
    undo.callback(_fill, buffer, _copy_of(buffer))
    if average is not None:
        _fill(buffer, average)


def _fits(average: Tensor | None, buffer: Tensor) -> bool:
    return average is not None and average.shape == local_tensors.weight_of(buffer).shape


def _cast_like(tensor: Tensor, average: Any) -> Tensor:
    """A finite average gives a finite value, as a master does."""
    local = local_tensors.weight_of(tensor)
    if local.dtype == torch.float16:
        largest = torch.finfo(local.dtype).max
        average = torch.where(average.isinf(), average, average.clamp(-largest, largest))
    cast: Tensor = average.to(local)
    return cast

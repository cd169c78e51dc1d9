"""Loads torch.distributed.checkpoint (DCP) files that hold the state in another form.

These are a torch optimizer's files, with no masters and no loss scale, and halfstep's own from
another layout. DCP's planner knows only equal keys and shapes, and the host that calls DCP picks
it. So a key of the state dict extends that one planner object, for that one load.
"""

import logging
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from halfstep._native import CODES_PER_SCALE
from halfstep._torch import local_tensors
from halfstep._torch.dcp_tensors import (
    Bits,
    Box,
    Layout,
    PartialTensor,
    own_elements,
    remainder_as,
)
from halfstep.errors import CheckpointError
from halfstep.optim import dcp_codes
from halfstep.optim.dcp import REMAINDER
from halfstep.optim.engine import Engine
from halfstep.optim.run_state import BUFFERS_KEY, RUN_KEY
from halfstep.optim.state_entries import AVERAGE, MASTERS, MOMENTS, bfloat16_of, master_bits

_METHODS = ("set_up_planner", "create_local_plan", "finish_plan", "resolve_tensor", "commit_tensor")

Address: TypeAlias = tuple[torch.device, int] | None


class _Weight(NamedTuple):
    name: str
    address: Address


class Live:
    """Tells a load which of its tensors are an optimizer's. The keys are the caller's choice."""

    def __init__(self, engine: Engine, entries: Iterable[dict[str, Any]]) -> None:
        self.weights: dict[Address, _Weight] = {}
        """By the address of the master or step count. A rank may have none of the master."""
        self.scales: dict[Address, weakref.ref[Tensor]] = {}
        """By the address of their codes."""
        for index, (param, entry) in enumerate(zip(engine.params, entries, strict=True)):
            weight = _Weight(engine.native.name(index), _address(local_tensors.weight_of(param)))
            for key in (*MASTERS, "step"):
                if address := _address(entry.get(key)):
                    self.weights[address] = weight
            for _, codes, scales in dcp_codes.coded(entry):
                if address := _address(codes):
                    self.scales[address] = weakref.ref(scales)


def extend(planner: Any, live: Live) -> None:
    """Call while DCP sets up `planner`, which then reads the files for `live` too."""
    extension = getattr(planner.create_local_plan, "__self__", None)
    if not isinstance(extension, _Extension):
        extension = _Extension(planner)
    extension.lives.add(live)


class _Extension:
    """Takes the place of some of a planner's methods, until what it has planned is read."""

    def __init__(self, planner: Any) -> None:
        self.lives: set[Live] = set()
        self._planner, self._plan, self._lock = planner, _Plan(), threading.Lock()
        self._unread: Counter[str] = Counter()
        self._base = {name: getattr(planner, name) for name in _METHODS}
        # A reader that batches would resolve all temporary tensors at once.
        new = {name: getattr(self, name) for name in _METHODS} | {"supports_batched_resolve": False}
        self._shadowed = {name: vars(planner)[name] for name in new if name in vars(planner)}
        self._names = list(new)
        vars(planner).update(new)

    def _remove(self) -> None:
        for name in self._names:
            vars(self._planner).pop(name, None)
        vars(self._planner).update(self._shadowed)

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        """The planner is used again after a load that failed."""
        self._remove()
        self._base["set_up_planner"](*args, **kwargs)

    def create_local_plan(self) -> Any:
        return self._plan.make(self._planner, self.lives, self._base["create_local_plan"])

    def finish_plan(self, central: Any) -> Any:
        """All ranks have accepted the files by now, so the state may change."""
        final, plan = self._base["finish_plan"](central), self._plan
        for action in plan.before_reading:
            action()
        keys = (item.dest_index.fqn for item in final.items)
        self._unread.update(key for key in keys if key in plan.casts or key in plan.joins)
        if not self._unread:
            self._remove()
        return final

    def resolve_tensor(self, item: Any) -> Any:
        if (cast := self._plan.casts.get(item.dest_index.fqn)) is None:
            return self._base["resolve_tensor"](item)
        return torch.empty(item.lengths, dtype=cast.dtype, device="cpu")

    @torch.no_grad()
    def commit_tensor(self, item: Any, tensor: Tensor) -> None:
        key = item.dest_index.fqn
        if (cast := self._plan.casts.get(key)) is not None:
            target = self._base["resolve_tensor"](item).detach()
            tensor = target.copy_(cast.convert(tensor, target.dtype))
        self._base["commit_tensor"](item, tensor)
        with self._lock:  # A reader may have several threads.
            if key not in self._unread:
                return
            self._unread[key] -= 1
            if not self._unread[key]:
                del self._unread[key]
            join = self._plan.joins.get(key)
            if join is not None and self._unread.keys().isdisjoint(join.keys):
                join.finish()
            if not self._unread:
                self._remove()


class _Cast(NamedTuple):
    """Each piece is read as `dtype`, and converted to the type of its target."""

    dtype: torch.dtype
    convert: Callable[[Tensor, torch.dtype], Tensor]


class _Join(NamedTuple):
    """`finish` runs when all pieces of all `keys` have been read."""

    keys: tuple[str, ...]
    finish: Callable[[], None]


class _Plan:
    """What one load does beyond copying each key's tensor."""

    def __init__(self) -> None:
        self.before_reading: list[Callable[[], object]] = []
        self.casts: dict[str, _Cast] = {}
        self.joins: dict[str, _Join] = {}

    def make(self, planner: Any, lives: set[Live], make_base: Callable[[], Any]) -> Any:
        """DCP's plan. `planner.state_dict` is flat and this load's own, so it may be edited."""
        self._planner, self._wanted = planner, planner.state_dict
        self._stored = planner.metadata.state_dict_metadata
        self._weights = {at: weight for live in lives for at, weight in live.weights.items()}
        self._scales = {at: scales for live in lives for at, scales in live.scales.items()}
        runs = (key for key in self._wanted if key.endswith(f".{RUN_KEY}.format_version"))
        masters: dict[str, dict[str, Any]] = {}
        for prefix in sorted({key.rpartition("param_groups.")[0] for key in runs}):
            for key in _under(f"{prefix}state.", self._wanted):
                if key.endswith(f".{REMAINDER}"):
                    self._plan_remainder(key)
                elif key.endswith("_codes") and _last(key).removesuffix("_codes") in MOMENTS:
                    self._plan_codes(key.removesuffix("_codes"))
            self._leave_out_new_averages(prefix)
            groups = _under(f"{prefix}param_groups.", self._stored)
            if groups and not any(RUN_KEY in key[len(prefix) :].split(".") for key in groups):
                masters[prefix] = self._leave_out_own_keys(prefix)
        plan = make_base()
        reads = [read for item in masters.items() for read in self._read_masters(*item)]
        return replace(plan, items=[*plan.items, *reads]) if reads else plan

    def _leave_out_new_averages(self, prefix: str) -> None:
        """Files of a run that had no EMA say so in their counters, and it then starts afresh."""
        own = [
            key
            for key in _under(prefix, self._wanted)
            if _last(key) == AVERAGE or f".{RUN_KEY}.{BUFFERS_KEY}." in key
        ]
        if (
            own
            and self._stored.keys().isdisjoint(own)
            and not any(_last(key) == AVERAGE for key in _under(f"{prefix}state.", self._stored))
        ):
            for key in own:
                del self._wanted[key]

    def _plan_remainder(self, key: str) -> None:
        if key in self._stored:
            dtype = self._stored[key].properties.dtype
            if dtype != self._wanted[key].dtype:
                self.casts[key] = _Cast(dtype, remainder_as)

    def _plan_codes(self, key: str) -> None:
        """Plans an 8-bit moment, for which the files may have other scales, or plain values."""
        wanted, stored, moment = self._wanted, self._stored, _last(key)
        codes_key, scales_key = keys = f"{key}_codes", f"{key}_scales"
        if scales_key not in wanted:
            return
        codes, scales = wanted[codes_key], wanted[scales_key]
        own, is_per_element = own_elements(codes), scales.shape == codes.shape
        live = found() if (found := self._scales.get(_address(codes))) else None

        def keep(new_codes: Tensor, new_scales: Tensor) -> None:
            own.copy_(new_codes)
            shown = dcp_codes.per_element(new_scales, own) if is_per_element else new_scales
            own_elements(scales).copy_(shown)
            if is_per_element and live is not None:
                live.copy_(new_scales)  # Some callers rely on DCP's loading in place.

        def encode() -> None:
            keep(*dcp_codes.encoded(moment, own_elements(wanted.pop(key))))

        def regroup() -> None:
            read = wanted.pop(scales_key)
            each = own_elements(read)
            if read.shape != codes.shape:
                groups = dcp_codes.positions(codes) // CODES_PER_SCALE
                each = each[groups - groups[0]].view(own.shape)
            if is_per_element and live is None:
                own_elements(scales).copy_(each)
            else:
                keep(*dcp_codes.regrouped(moment, own, each))

        if codes_key not in stored and key in stored:
            del wanted[codes_key], wanted[scales_key]
            wanted[key] = _host_like(codes, torch.float32)
            self.joins[key] = _Join((key,), encode)
            return
        size = getattr(stored.get(scales_key), "size", None)
        if size == codes.shape:
            wanted[scales_key] = scales if is_per_element else _host_like(codes, scales.dtype)
        elif is_per_element and size == (dcp_codes.scale_count(codes.numel()),):
            wanted[scales_key] = _covering_scales(codes)
        else:
            return
        self.joins |= dict.fromkeys(keys, _Join(keys, regroup))

    # A torch optimizer's files.

    def _leave_out_own_keys(self, prefix: str) -> dict[str, Any]:
        """Takes what only halfstep stores out of the load. Returns the masters among it."""
        wanted, stored = self._wanted, self._stored
        for key in _under(f"{prefix}state.", stored):
            # A loaded setting such as `amsgrad` would otherwise start its moment afresh.
            if _last(key) in MOMENTS and key not in wanted and _beside(key, "step") in wanted:
                raise CheckpointError(
                    f"The files have '{key}', which this optimizer would not load. Build it with "
                    "the settings of the run that saved them."
                )
        for key in _under(f"{prefix}param_groups.", wanted):
            if key in stored or _last(key) in ("params", "lr"):
                continue
            value = wanted.pop(key)
            if key.endswith(f".{RUN_KEY}.steps") and isinstance(value, list):
                # `wrap` has tagged the state as a placeholder, which it is no longer.
                run = reduce(
                    getitem, self._planner.mappings[key][:-1], self._planner.original_state_dict
                )
                self.before_reading.append(partial(run.update, steps=value[0]))
        lacking = (key for key in _under(f"{prefix}state.", wanted) if key not in stored)
        return {key: wanted.pop(key) for key in lacking if _last(key) in MASTERS}

    def _read_masters(self, prefix: str, masters: dict[str, Any]) -> list[Any]:
        """Plans to read each master from its weight's place in the files."""
        from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

        keys_at: dict[Address, list[str]] = defaultdict(list)
        for key, value in self._wanted.items():
            if key in self._stored and (address := _address(value)):
                keys_at[address].append(key)
        sources, names = {}, {}
        for key, master in masters.items():
            held = master, self._wanted.get(_beside(key, "step"))
            weight = next(filter(None, (self._weights.get(_address(t)) for t in held)), None)
            if weight is not None and (keys := keys_at.get(weight.address)):
                sources[key] = keys[0]
                if _last(key) == REMAINDER:
                    self.casts |= dict.fromkeys(keys, _Cast(torch.float32, _weight_of))
                    self.casts[key] = _Cast(torch.float32, _remainder_of)
            elif weight is None or weight.address:  # Otherwise this rank has no element.
                name = key.removeprefix(f"{prefix}state.").rpartition(".")[0]
                names[key] = weight.name if weight and name.isdigit() else name
        for key, source in self._find_weights(names, masters).items():
            sources[key] = source
            if _last(key) == REMAINDER:
                self.casts[key] = _Cast(torch.float32, _remainder_of_cast)
        self._wanted |= masters
        metadata = self._planner.metadata
        return [
            replace(read, dest_index=replace(read.dest_index, fqn=key))
            for key, source in sources.items()
            for read in create_default_local_load_plan({source: masters[key]}, metadata).items
        ]

    def _find_weights(self, names: dict[str, str], masters: dict[str, Any]) -> dict[str, str]:
        """The stored weight of each master in `names`, whose live weight this load lacks."""
        if not names:
            return {}
        one, name = next(iter(names.items()))
        models = [
            model
            for model in (k[: -len(name)] for k in self._stored if f".{k}".endswith(f".{name}"))
            if all(
                getattr(self._stored.get(model + name), "size", None) == masters[key].size()
                for key, name in names.items()
            )
        ]
        if len(models) > 1:
            raise CheckpointError(
                f"The files lack '{one}', and its weight could be any of "
                f"{[model + name for model in models]}. Load the model in the same call, with no "
                "cpu_offload."
            )
        if models:
            logging.getLogger("halfstep").warning(
                "This load has no model, so the masters' low bits come from '%s' and the like.",
                models[0] + name,
            )
            return {key: models[0] + name for key, name in names.items()}
        logging.getLogger("halfstep").warning(
            "The files have neither masters nor weights, so the model's weights stand in for them."
        )
        self.before_reading += [partial(_clear, masters[key]) for key in names]
        return {}


def _under(prefix: str, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.startswith(prefix)]


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _beside(key: str, name: str) -> str:
    return f"{key.rpartition('.')[0]}.{name}"


def _address(value: Any) -> Address:
    """Where this rank's elements of a tensor begin. None if it has none, or is no such tensor."""
    local = own_elements(value)
    if type(local) not in (Tensor, nn.Parameter, Bits) or local.layout != torch.strided:
        return None
    return (local.device, local.data_ptr()) if local.numel() else None


def _clear(master: Any) -> None:
    """A master of zeros means that the weight is the master."""
    shards = master.local_shards() if hasattr(master, "local_shards") else None  # Under FSDP1.
    for local in [own_elements(master)] if shards is None else [shard.tensor for shard in shards]:
        local.zero_()


def _host_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    local = torch.empty(own_elements(tensor).shape, dtype=dtype, device="cpu")
    if isinstance(tensor, PartialTensor):
        return tensor.holding(local)
    return local_tensors.like(tensor, local)


def _covering_scales(codes: Tensor) -> Tensor:
    """Room for the range of the whole tensor's scales that this rank's codes need."""
    groups = dcp_codes.positions(codes) // CODES_PER_SCALE
    first, count = (int(groups[0]), int(groups[-1] - groups[0]) + 1) if len(groups) else (0, 0)
    boxes = (Box((first,), (count,)),) if count else ()
    layout = Layout((dcp_codes.scale_count(codes.numel()),), boxes, (0,))
    return PartialTensor(torch.empty(count, dtype=torch.bfloat16, device="cpu"), layout, False)


def _weight_of(master: Tensor, dtype: torch.dtype) -> Tensor:
    return bfloat16_of(master)


def _remainder_of(master: Tensor, dtype: torch.dtype) -> Tensor:
    return remainder_as(master_bits(master).to(torch.int16), dtype)


def _remainder_of_cast(master: Tensor, dtype: torch.dtype) -> Tensor:
    """The remainder for a weight that torch casts. A tie that rounds down would need 2^15."""
    bits = master_bits(master)
    return remainder_as((bits - (bits & 0x1FFFF == 0x8000).int()).to(torch.int16), dtype)

"""Broadcasts buffers and untrained weights from the first rank of each data group."""

import hashlib
import json
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep import _native, _params
from halfstep._params import Group
from halfstep._torch import ddp_internals, fsdp, local_tensors, owners, tensor_internals
from halfstep._torch.module_tables import buffers_of, non_persistent_names, parameters_of
from halfstep.distributed import communicator, param_attributes, torch_sharding
from halfstep.distributed.names import without_wrappers
from halfstep.distributed.parallel import Parallel, is_sharded, raise_on_all_ranks
from halfstep.distributed.placement import placed
from halfstep.errors import ArgumentError

# A data group. None for tensors that are this rank's own.
Home: TypeAlias = "dist.ProcessGroup | None"
Shared: TypeAlias = "dict[dist.ProcessGroup, dict[str, _Item]]"

# The most bytes packed into one message. A larger tensor is sent alone and in place.
_MESSAGE_BYTES = 32 << 20


class _Item(NamedTuple):
    """A buffer or weight. Its key is a text with its name, dtype and shape."""

    parts: list[Tensor]
    persistent: bool
    """Whether all ranks of the data group must have this tensor."""


class _Member(NamedTuple):
    """A module, and the ranks that have the same one."""

    module: "weakref.ref[nn.Module]"
    prefix: str
    home: "dist.ProcessGroup"
    ignored: Container[str]


class Broadcast:
    """Broadcasts as DDP would, for an optimizer that averages the gradients itself."""

    def __init__(self, with_buffers: bool, under_zero: bool) -> None:
        self._with_buffers = with_buffers
        self._under_zero = under_zero
        self._is_first = True
        self._had_buffers = False  # Whether any rank had some at set-up. A step resets it.

    def place(
        self, parallel: Parallel, groups: Sequence[Group], modules: Sequence[nn.Module]
    ) -> None:
        """Collective. The first call broadcasts all but the optimizer's own parameters."""
        if not communicator.several_ranks():
            return
        world = communicator.connect(parallel.group)
        self._read_homes(parallel, groups)
        self._tensor_group = parallel.tensor and communicator.as_group(parallel.tensor)
        roots = modules
        if self._data_groups and not modules:
            roots = owners.modules_around(_params.listed(groups), self._has_rest)
        self._roots = [weakref.ref(root) for root in roots]
        self._members: list[_Member] = []
        self._holders: list[int] = []  # The ids of the modules that had buffers at the last step.
        self._left_to_others: set[int] | None = None
        self._sending: set[dist.ProcessGroup] = set()
        self._differing: dict[dist.ProcessGroup, set[str]] = {}
        has_buffers = any(buffers_of(module) for root in roots for module in root.modules())
        own = bytes(
            [self._with_buffers, bool(self._data_groups), bool(self._data_groups and has_buffers)]
        )
        told = _native.gather(world, own)
        if len({flags[0] for flags in told}) > 1:
            raise ArgumentError("All ranks need the same broadcast_buffers.")
        self._had_buffers = self._with_buffers and any(flags[2] for flags in told)
        if self._is_first and any(flags[1] for flags in told):
            shared = self._at_start(roots, is_given=bool(modules))
            with raise_on_all_ranks(world):
                if objection := self._compare(shared):
                    raise ArgumentError(objection)
            self._send(shared)
        self._is_first = False

    def after_step(self, wrappers: Callable[[], list[DistributedDataParallel]]) -> str | None:
        """Collective in each data group that has buffers. Broadcasts those buffers.

        Returns the reason, if any, to refuse the next step. The ranks cannot compare before an
        update, since one may be waiting for a mean gradient.
        """
        if self._is_first or not (self._with_buffers and self._data_groups):
            return None
        roots = [root for ref in self._roots if (root := ref()) is not None]
        holders = [id(module) for module in owners.modules_in(roots) if buffers_of(module)]
        if holders != self._holders or any(member.module() is None for member in self._members):
            self._holders = holders
            self._members = self._members_for_steps(roots, [] if self._under_zero else wrappers())
        if self._had_buffers:
            self._had_buffers = False
            for home in self._data_groups:
                own = b"1" if any(member.home is home for member in self._members) else b""
                if any(_native.gather(communicator.connect(home), own)):
                    self._sending.add(home)
        shared = self._tensors(self._members, ())
        # A later buffer that is not persistent may be one rank's cache, so it starts no collective.
        self._sending.update(
            home for home in shared if any(item.persistent for item in shared[home].values())
        )
        shared = {home: items for home, items in shared.items() if home in self._sending}
        # A graph replays the shapes that it captured, and cannot wait for the ranks' answers.
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        objection = None if is_captured else self._compare(shared)
        self._send(shared)
        return objection

    def _read_homes(self, parallel: Parallel, groups: Sequence[Group]) -> None:
        data = parallel.group if parallel.data is None else parallel.data
        averages = self._under_zero or parallel.data is not None
        self._default: Home = communicator.as_group(data) if averages else None
        self._homes: dict[int, Home] = {}
        named = [self._default]
        for group in groups:
            given = group.get("data_group")
            named.append(own := None if given is None else communicator.as_group(given))
            for param in group["params"]:
                self._homes[id(param)] = own or (
                    None if param_attributes.is_expert(param) else self._default
                )
        self._data_groups = [home for home in dict.fromkeys(named) if home and home.size() > 1]

    def _has_rest(self, module: nn.Module) -> bool:
        return any(buffers_of(inner) for inner in module.modules()) or any(
            not param.requires_grad and id(param) not in self._homes
            for param in module.parameters()
        )

    def _foreign(self, roots: Sequence[nn.Module]) -> set[int]:
        """The ids of the trainable parameters that the optimizer lacks."""
        params = owners.parameters_in(roots)
        return {id(p) for p in params if p is not None and p.requires_grad} - self._homes.keys()

    def _at_start(self, roots: Sequence[nn.Module], is_given: bool) -> Shared:
        """The buffers, and the weights that the optimizer lacks, as DDP would send them."""
        params = [param for param in owners.parameters_in(roots) if param is not None]
        sharded = {id(param) for param in params if is_sharded(param)}
        foreign = self._foreign(roots)
        weights = set(map(id, params))
        if is_given:
            # Another optimizer, built before or after this one, may have other groups for these.
            foreign = set() if self._under_zero else foreign & sharded
        else:
            # A module that was not given may also hold other models, with layouts of their own.
            cores = [owners.innermost_around(self._homes, root) for root in roots]
            weights -= sharded - set(map(id, owners.parameters_in(cores)))
        return self._tensors(self._members_of(roots, foreign), weights - foreign)

    def _members_for_steps(
        self, roots: Sequence[nn.Module], wrappers: Sequence[DistributedDataParallel]
    ) -> list[_Member]:
        """The modules whose buffers each step broadcasts: not DDP's or another optimizer's."""
        if self._left_to_others is None:
            self._left_to_others = owners.held_by_optimizers(self._foreign(roots))
        holders = set(self._holders) - set(map(id, owners.modules_in(wrappers)))
        members = self._members_of(roots, self._left_to_others)
        return [member for member in members if id(member.module()) in holders]

    def _members_of(self, roots: Sequence[nn.Module], foreign: Container[int]) -> list[_Member]:
        members = []
        for root in roots:
            ignored = ddp_internals.ignored_names(root)
            for module, prefix, home in _walk(root, "", self._default, self._homes, foreign):
                if home is not None and home in self._data_groups:
                    members.append(_Member(weakref.ref(module), prefix, home, ignored))
        return members

    def _tensors(self, members: Sequence[_Member], weights: Container[int]) -> Shared:
        """The modules' present buffers, and those of their parameters with these ids."""
        shared: Shared = {home: {} for home in self._data_groups}
        uses: Counter[tuple[Home, str]] = Counter()  # Several roots may have the same names.
        seen = {id(None), *self._homes}
        for ref, prefix, home, ignored in members:
            if (module := ref()) is None:
                continue
            own = list(buffers_of(module).items()) if self._with_buffers else []
            if weights:
                own += [pair for pair in parameters_of(module).items() if id(pair[1]) in weights]
            for key, tensor in own:
                if tensor is None or id(tensor) in seen or prefix + key in ignored:
                    continue
                seen.add(id(tensor))
                if not param_attributes.is_expert(tensor) and (
                    parts := list(_plain_tensors(tensor))
                ):
                    name = without_wrappers(prefix + key)
                    forms = ", ".join(
                        f"{t.dtype} {list(t.shape)} on {t.device.type}" for t in parts
                    )
                    uses[home, name] += 1
                    number = f" number {uses[home, name]}" if uses[home, name] > 1 else ""
                    # Ranks that hold other parts of a sharded tensor each keep their own.
                    part = self._part_of(name, tensor)
                    persistent = not part and key not in non_persistent_names(module)
                    shared[home][f"'{name}'{number} ({forms}){part}"] = _Item(parts, persistent)
        return shared

    def _part_of(self, name: str, tensor: Tensor) -> str:
        """A key that is equal only on ranks with the same shard. Empty for a whole tensor."""
        if local_tensors.is_dtensor(tensor):
            return str(torch_sharding.dtensor_part(name, tensor))
        if (placement := placed(tensor)) != (None, None):
            return str(placement)
        is_flat_shard = fsdp.is_fsdp1(tensor) or local_tensors.is_indirect(tensor)
        if is_flat_shard or param_attributes.is_split(tensor):
            return str(dist.get_rank(None if is_flat_shard else self._tensor_group))
        return ""

    def _send(self, shared: Shared) -> None:
        with torch.inference_mode():  # A buffer may have been made in that mode.
            for home, items in shared.items():
                common = sorted(items.keys() - self._differing.get(home, set()))
                for tensors in _messages([part for key in common for part in items[key].parts]):
                    _broadcast(tensors, home)

    def _compare(self, shared: Shared) -> str | None:
        """Collective. Notes what `_send` must leave out, as unequal sizes would abort the process.

        Returns an objection if that is more than caches.
        """
        objection = None
        for home, items in shared.items():
            ranks = communicator.connect(home)
            own = json.dumps({key: item.persistent for key, item in items.items()}).encode()
            self._differing[home] = differing = set()
            if len(set(_native.gather(ranks, hashlib.sha256(own).digest()))) == 1:
                continue
            told = [json.loads(answer) for answer in _native.gather(ranks, own)]
            for rank, theirs in enumerate(told):
                for key, persistent in theirs.items():
                    lacking = [other for other, keys in enumerate(told) if key not in keys]
                    if lacking:
                        differing.add(key)
                    if lacking and persistent and objection is None:
                        objection = (
                            "Ranks that average gradients must have the same buffers and frozen "
                            f"weights, but rank {rank} of a data group has {key} and its rank "
                            f"{lacking[0]} does not. Register a cache with persistent=False, pass "
                            "model= to say which module is trained, or pass zero=halfstep.Zero("
                            "stage, broadcast_buffers=False) to let each rank keep its own buffers."
                        )
        return objection


def _walk(
    module: nn.Module, prefix: str, home: Home, homes: Mapping[int, Home], foreign: Container[int]
) -> Iterator[tuple[nn.Module, str, Home]]:
    """Yields each module with its data group: that of its trained parameters, if they agree."""
    ids = list(map(id, owners.parameters_in([module])))
    inside = {homes[key] for key in ids if key in homes}
    is_foreign = not inside and any(key in foreign for key in ids)
    if is_foreign or isinstance(module, DistributedDataParallel):
        return
    if len(inside) == 1:
        home = inside.pop()
    yield module, prefix, home
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", home, homes, foreign)


def _plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Dense views of the memory of `tensor`. Writing them invalidates no graph that saved it."""
    if nn.parameter.is_lazy(tensor):
        return
    tensor = local_tensors.weight_of(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout == torch.sparse_coo:
        parts = [tensor_internals.coo_indices(tensor), tensor_internals.coo_values(tensor)]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        if not tensor.is_meta:
            plain = tensor.data
            for dim, stride in enumerate(plain.stride()):
                if stride == 0 and plain.shape[dim] > 1:  # An expanded tensor cannot be written.
                    plain = plain.narrow(dim, 0, 1)
            yield plain
        return
    for part in parts:
        if isinstance(part, Tensor):
            yield from _plain_tensors(part)


def _messages(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Splits `tensors` into messages, widest dtype first so that each tensor is aligned."""
    ordered = sorted(filter(Tensor.numel, tensors), key=lambda t: (t.device.type, -t.itemsize))
    for _, alike in groupby(ordered, lambda tensor: tensor.device.type):
        message: list[Tensor] = []
        size = 0
        for tensor in alike:
            if message and size + tensor.nbytes > _MESSAGE_BYTES:
                yield message
                message, size = [], 0
            message.append(tensor)
            size += tensor.nbytes
        yield message


def _broadcast(tensors: list[Tensor], home: "dist.ProcessGroup") -> None:
    if len(tensors) == 1 and tensors[0].nbytes > _MESSAGE_BYTES:
        communicator.broadcast(tensors[0], home)
        return
    sizes = [tensor.nbytes for tensor in tensors]
    flat = torch.empty(sum(sizes), dtype=torch.uint8, device=tensors[0].device)
    pairs = zip(flat.split(sizes), tensors, strict=True)
    views = [part.view(tensor.dtype).view(tensor.shape) for part, tensor in pairs]
    if home.rank() == 0:
        for view, tensor in zip(views, tensors, strict=True):
            view.copy_(tensor)
    communicator.broadcast(flat, home)
    if home.rank() != 0:
        for view, tensor in zip(views, tensors, strict=True):
            tensor.copy_(view)

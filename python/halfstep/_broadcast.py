"""Gives all ranks of a data group the buffers of its first, and weights that nothing trains."""

import hashlib
import struct
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep import _groups, _local, _marks, _native, _torch_comm
from halfstep._groups import Group
from halfstep._names import without_wrappers
from halfstep._torch import owners
from halfstep.errors import ArgumentError, Error
from halfstep.parallel import Parallel, together

# A data group. None for tensors that are this rank's own.
Home: TypeAlias = "dist.ProcessGroup | None"
Shared: TypeAlias = "dict[dist.ProcessGroup, list[tuple[str, Tensor]]]"

# The most that is copied into one message. A larger tensor goes alone and in place.
_MESSAGE_BYTES = 32 << 20
# A data group's ranks and its tensors, each as a hash.
_OUTLINE = struct.Struct("q16s")


class _Member(NamedTuple):
    """A module, and the ranks that have the same one."""

    module: "weakref.ref[nn.Module]"
    prefix: str
    home: "dist.ProcessGroup"
    ignored: Container[str]


class Broadcast:
    """For an optimizer that averages the gradients itself, what DDP does besides."""

    def __init__(self, with_buffers: bool, under_zero: bool) -> None:
        self._with_buffers = with_buffers
        self._under_zero = under_zero
        self._is_first = True
        self._has_buffers = False
        self.averages = under_zero

    def place(
        self, parallel: Parallel, groups: Sequence[Group], modules: Sequence[nn.Module]
    ) -> None:
        """Collective. The first call broadcasts all but the optimizer's own parameters."""
        if not _torch_comm.several_ranks():
            return
        world = _torch_comm.connect(parallel.group)
        self._world = world
        self._read_homes(parallel, groups)
        roots = modules
        if self._ranks and not modules:
            roots = owners.modules_around(_groups.listed(groups), self._has_rest)
        self._roots = [weakref.ref(root) for root in roots]
        self._members: list[_Member] | None = None
        # Another optimizer, built before or after this one, may have other groups for its weights.
        takes_all = self._under_zero and bool(modules)
        foreign = set() if takes_all else self._foreign(roots)
        members = self._members_of(roots, foreign)
        has_buffers = any(module._buffers for root in roots for module in root.modules())
        own = bytes([self._with_buffers, bool(self._ranks), bool(self._ranks and has_buffers)])
        told = _native.gather(world, own)
        if len({flags[0] for flags in told}) > 1:
            raise ArgumentError("All ranks need the same broadcast_buffers.")
        self._has_buffers = self._with_buffers and any(flags[2] for flags in told)
        if self._is_first and any(flags[1] for flags in told):
            # A module that was not given may be a container that also holds unrelated models.
            cores = modules or [owners.innermost_around(self._homes, root) for root in roots]
            weights = set(map(id, owners.parameters_in(cores))) - foreign - self._homes.keys()
            self._send(self._tensors(members, weights))
        self._is_first = False

    def after_step(self) -> None:
        """Collective, unless no rank has a buffer."""
        if not self._has_buffers:
            return
        if self._members is None:
            self._members = self._members_for_steps()
            any_here = any(
                module._buffers for m in self._members if (module := m.module()) is not None
            )
            self._has_buffers = any(_native.gather(self._world, b"1" if any_here else b""))
        try:
            self._send(self._tensors(self._members, ()))
        except ArgumentError as error:
            raise Error(f"The step was taken, but no buffer was broadcast. {error}") from None

    def _read_homes(self, parallel: Parallel, groups: Sequence[Group]) -> None:
        data = parallel.group if parallel.data is None else parallel.data
        averages = self._under_zero or parallel.data is not None
        self._default: Home = _torch_comm.as_group(data) if averages else None
        self._homes: dict[int, Home] = {}
        named = [self._default]
        for group in groups:
            given = group.get("data_group")
            named.append(own := None if given is None else _torch_comm.as_group(given))
            for param in group["params"]:
                self._homes[id(param)] = own or (None if _marks.is_expert(param) else self._default)
        self.averages = any(home is not None for home in named)
        self._ranks = {
            home: hash(tuple(dist.get_process_group_ranks(home)))
            for home in named
            if home is not None and home.size() > 1
        }

    def _has_rest(self, module: nn.Module) -> bool:
        return any(inner._buffers for inner in module.modules()) or any(
            not param.requires_grad and id(param) not in self._homes
            for param in module.parameters()
        )

    def _foreign(self, roots: Sequence[nn.Module]) -> set[int]:
        """The ids of the trainable parameters that the optimizer lacks."""
        params = owners.parameters_in(roots)
        return {id(p) for p in params if p is not None and p.requires_grad} - self._homes.keys()

    def _members_for_steps(self) -> list[_Member]:
        """By the first step, any DDP wrapper and any other optimizer exist."""
        roots = [root for ref in self._roots if (root := ref()) is not None]
        if lacking := self._foreign(roots):

            def stepped(optimizer: torch.optim.Optimizer) -> set[int]:
                return lacking & set(
                    map(id, _groups.listed(vars(optimizer).get("param_groups", ())))
                )

            others = owners.living(torch.optim.Optimizer, lambda other: bool(stepped(other)))
            lacking = set().union(*map(stepped, others))
        params = (param for root in roots for param in root.parameters())
        wrappers = [] if self._under_zero else owners.ddp_around(params, roots)
        wrapped = {id(inner) for ddp in wrappers for inner in ddp.modules()}
        return [m for m in self._members_of(roots, lacking) if id(m.module()) not in wrapped]

    def _members_of(self, roots: Sequence[nn.Module], foreign: Container[int]) -> list[_Member]:
        members = []
        for root in roots:
            ignored = set(getattr(root, "_ddp_params_and_buffers_to_ignore", ()))
            for module, prefix, home in _walk(root, "", self._default, self._homes, foreign):
                if home is not None and home in self._ranks:
                    members.append(_Member(weakref.ref(module), prefix, home, ignored))
        return members

    def _tensors(self, members: Sequence[_Member], weights: Container[int]) -> Shared:
        """The modules' present buffers, and those of their parameters with these ids."""
        shared: Shared = {home: [] for home in self._ranks}
        seen = {id(None), *self._homes}
        for ref, prefix, home, ignored in members:
            if (module := ref()) is None:
                continue
            own = list(module._buffers.items()) if self._with_buffers else []
            if weights:
                own += [pair for pair in module._parameters.items() if id(pair[1]) in weights]
            for key, tensor in own:
                if tensor is None or id(tensor) in seen or prefix + key in ignored:
                    continue
                seen.add(id(tensor))
                if not _marks.is_expert(tensor):
                    name = without_wrappers(prefix + key)
                    shared[home] += ((name, plain) for plain in _plain_tensors(tensor))
        return shared

    def _send(self, shared: Shared) -> None:
        # A graph replays the shapes that it captured, and cannot wait for the ranks' answers.
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self._check_alike(shared)
        with torch.inference_mode():  # A buffer may have been made in that mode.
            for home, named in shared.items():
                for tensors in _messages([tensor for _, tensor in named]):
                    _broadcast(tensors, home)

    def _check_alike(self, shared: Shared) -> None:
        """Collective. A broadcast between tensors of different sizes would abort the process."""
        outlines = {
            home: [f"'{name}' ({t.dtype} {list(t.shape)} on {t.device.type})" for name, t in named]
            for home, named in shared.items()
        }
        hashes: dict[int, bytes] = {}  # Two process groups may have the same ranks.
        for home, items in outlines.items():
            text = repr((hashes.get(self._ranks[home]), items))
            hashes[self._ranks[home]] = hashlib.sha256(text.encode()).digest()
        own = b"".join(_OUTLINE.pack(*pair) for pair in hashes.items())
        told = set(_native.gather(self._world, own))
        pairs = {pair for answer in told for pair in _OUTLINE.iter_unpack(answer)}
        if len(pairs) == len(dict(pairs)):
            return
        with together(self._world):
            found = [
                _native.first_difference(_torch_comm.connect(home), items)
                for home, items in outlines.items()
            ]
            for first, rank, other in filter(None, found):
                raise ArgumentError(
                    "Ranks that average gradients must have the same buffers and frozen weights, "
                    f"but rank 0 of a data group has {first} where its rank {rank} has {other}. "
                    "Pass model= to say which module is trained, or zero=halfstep.Zero(stage, "
                    "broadcast_buffers=False) to let each rank keep its own buffers."
                )


def _walk(
    module: nn.Module, prefix: str, home: Home, homes: Mapping[int, Home], foreign: Container[int]
) -> Iterator[tuple[nn.Module, str, Home]]:
    """A module whose trained parameters all have one data group, as experts do, belongs there."""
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
    """Dense tensors on its memory. Writing them does not invalidate a graph that saved it."""
    if nn.parameter.is_lazy(tensor):
        return
    tensor = _local.weight_of(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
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
    """The widest types come first, so that each tensor is aligned in its message."""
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
        _torch_comm.broadcast(tensors[0], home)
        return
    sizes = [tensor.nbytes for tensor in tensors]
    flat = torch.empty(sum(sizes), dtype=torch.uint8, device=tensors[0].device)
    pairs = zip(flat.split(sizes), tensors, strict=True)
    views = [part.view(tensor.dtype).view(tensor.shape) for part, tensor in pairs]
    if home.rank() == 0:
        for view, tensor in zip(views, tensors, strict=True):
            view.copy_(tensor)
    _torch_comm.broadcast(flat, home)
    if home.rank() != 0:
        for view, tensor in zip(views, tensors, strict=True):
            tensor.copy_(view)

"""The private parts of process groups: stores, timeouts, counters, copies and dispatch."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# torch's types leave out much of what this module uses.
_c10d: Any = dist.distributed_c10d


def store_of(group: "dist.ProcessGroup") -> Any:
    """The key-value store of `group`, which reaches other ranks without their taking part."""
    return _c10d._get_process_group_store(group)


def _options_of(group: Any) -> Iterator[Any]:
    """The options of each of the group's back ends that has any."""
    for device in group._device_types:
        backend = group._get_backend(device)
        try:
            options = getattr(backend, "wrapped_pg", backend).options
        except (AttributeError, RuntimeError):  # The base class raises, as for MPI.
            continue
        if options:
            yield options


def timeout_of(group: Any) -> timedelta:
    """The current timeout of `group`, which may have changed since the group was made."""
    return next((options._timeout for options in _options_of(group)), dist.default_pg_timeout)


def set_timeout(group: Any, timeout: timedelta) -> None:
    for device in group._device_types:
        backend = group._get_backend(device)
        if setter := getattr(backend, "_set_default_timeout", None):
            setter(timeout)


def duplicate(parent: "dist.ProcessGroup", name: str) -> "dist.ProcessGroup":
    """Collective over `parent` alone. A new group with its ranks, back ends and timeout.

    `dist.new_group` needs every rank of the world, or else that all have made as many groups.
    """
    kinds = dict(pair.split(":") for pair in dist.get_backend_config(parent).split(","))
    rank, size, timeout = parent.rank(), parent.size(), timeout_of(parent)
    if not set(kinds.values()) <= {"gloo", "nccl"}:
        ranks, backend = dist.get_process_group_ranks(parent), dist.get_backend(parent)
        other: dist.ProcessGroup = _c10d.new_group(
            ranks, timeout, backend, use_local_synchronization=True
        )
        return other
    store = _c10d.PrefixStore(name, store_of(parent))
    group: Any = dist.ProcessGroup(store, rank, size)  # type: ignore[call-arg,unused-ignore]
    backends = {
        kind: _backend(kind, _c10d.PrefixStore(kind, store), parent, timeout)
        for kind in sorted(set(kinds.values()))
    }
    for device, kind in kinds.items():
        backend_type = getattr(dist.ProcessGroup.BackendType, kind.upper())
        group._set_default_backend(backend_type)
        group._register_backend(torch.device(device), backend_type, backends[kind])
    return group  # type: ignore[no-any-return]


def _gloo_devices(group: Any) -> list[Any]:
    listed = (getattr(options, "_devices", None) for options in _options_of(group))
    return list(next(filter(None, listed), ()))


def _backend(kind: str, store: Any, parent: "dist.ProcessGroup", timeout: timedelta) -> Any:
    rank, size = parent.rank(), parent.size()
    if kind == "gloo":
        if not (devices := _gloo_devices(parent)):
            return dist.ProcessGroupGloo(store, rank, size, timeout)
        # gloo connects two ranks once for each device listed, and a tag picks among the links.
        gloo: Any = dist.ProcessGroupGloo
        links = gloo._Options()
        links._devices, links._timeout = devices * 2 if len(devices) == 1 else devices, timeout
        return gloo(store, rank, size, links)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.global_ranks_in_group = dist.get_process_group_ranks(parent)
    # The newer class serves one GPU, and would guess it from the rank within the group.
    is_bound = dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)
    device = [parent.bound_device_id] if is_bound else []
    return dist.ProcessGroupNCCL(store, rank, size, options, *device)


def collectives_so_far() -> int:
    """How many collectives this rank has started in the registered groups."""
    groups = _c10d._world.pg_map
    counted = (group for group in groups if dist.get_backend(group) != "mpi")
    return sum(group._get_sequence_number_for_group() for group in counted)


class CollectiveCalledError(Exception):
    pass


class NoCollectives(TorchDispatchMode):
    """Inside, a collective or a send raises CollectiveCalledError before it starts."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise CollectiveCalledError(str(op))
        return op(*args, **(kwargs or {}))

"""Finds the modules and DDP wrappers around parameters, which have no way back to them."""

import gc
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """All in this process, and perhaps some garbage. It takes tens of milliseconds."""
    everything = gc.get_objects()
    if gc.get_freeze_count() and id(kind) not in map(id, everything):
        gc.unfreeze()  # The program's gc.freeze() hides what it froze.
        everything = gc.get_objects()
        gc.freeze()
    kinds, queue = set(), [kind]
    while queue:
        kinds.add(id(queue[-1]))
        queue += type.__subclasses__(queue.pop())
    return list(compress(everything, map(kinds.__contains__, map(id, map(type, everything)))))


def living(kind: type[T], wanted: Callable[[T], bool]) -> list[T]:
    """Without garbage, which each rank collects at a time of its own."""
    found = [weakref.ref(item) for item in instances(kind) if wanted(item)]
    if found:
        gc.collect()
    return [item for ref in found if (item := ref()) is not None]


def values_of(table: Any) -> Iterable[Any]:
    """Of a module's `_parameters` or `_modules`, without waiting for weights on their way."""
    return dict.values(table) if isinstance(table, dict) else table.values()


def parameters_in(modules: Iterable[nn.Module]) -> list[Tensor | None]:
    """Faster than `parameters()`, in any order, and with repeats and empty slots."""
    found: list[Tensor | None] = []
    queue, seen = list(modules), {id(None)}
    for module in queue:
        if id(module) not in seen:
            seen.add(id(module))
            # A module whose constructor failed may have no tables.
            own = vars(module)
            found += values_of(own.get("_parameters", {}))
            queue += values_of(own.get("_modules", {}))
    return found


def averaged_by(ddp: DistributedDataParallel) -> Iterator[tuple[str, Tensor]]:
    """The named parameters of its module, but for those that it was told to ignore."""
    if "reducer" in vars(ddp) or vars(ddp).get("_delay_all_reduce_all_params"):
        delayed = set(map(id, getattr(ddp, "_delay_all_reduce_params", ())))
        for name, param in ddp.module.named_parameters():
            if name not in ddp.parameters_to_ignore or id(param) in delayed:
                yield name, param


def ddp_around(
    params: Iterable[Tensor], modules: Sequence[nn.Module] = ()
) -> list[DistributedDataParallel]:
    """The DDP wrappers that average any of `params`, in the order of those.

    If `modules` have none, it searches the process, which is too slow for every step.
    """
    position = {id(param): index for index, param in enumerate(params)}

    def first(ddp: DistributedDataParallel) -> int:
        return min((position.get(id(p), len(position)) for _, p in averaged_by(ddp)), default=-1)

    def wraps(module: nn.Module) -> bool:
        return isinstance(module, DistributedDataParallel) and 0 <= first(module) < len(position)

    shown: list[Any] = [inner for module in modules for inner in module.modules() if wraps(inner)]
    return sorted(shown or living(DistributedDataParallel, wraps), key=first)


def modules_around(
    params: Iterable[Tensor], wanted: Callable[[nn.Module], bool]
) -> list[nn.Module]:
    """The outermost modules that hold any of `params` and are wanted, in the order of those."""
    position = {id(param): index for index, param in enumerate(params)}

    def first(module: nn.Module) -> int:
        held = (position.get(id(param), len(position)) for param in parameters_in([module]))
        return min(held, default=len(position))

    found = living(nn.Module, lambda module: first(module) < len(position) and wanted(module))
    inner = {id(child) for module in found for child in module.children()}
    outermost = (module for module in found if id(module) not in inner)
    return sorted(outermost, key=lambda module: (first(module), type(module).__name__))


def innermost_around(params: Container[int], module: nn.Module) -> nn.Module:
    """The smallest part of `module` that has all those of its parameters with these ids."""

    def held(part: nn.Module) -> set[int]:
        return {id(param) for param in parameters_in([part]) if id(param) in params}

    whole = held(module)
    child = next((child for child in module.children() if held(child) == whole), None)
    return module if child is None else innermost_around(params, child)

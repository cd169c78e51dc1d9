"""Finds the modules and DDP wrappers around parameters, which have no way back to them."""

import gc
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

T = TypeVar("T")

# Up to so many classes, asking what refers to them is faster than listing all objects.
_FEW_KINDS = 8


def instances(kind: type[T]) -> list[T]:
    """All instances of `kind` in this process, garbage included. Takes tens of milliseconds."""
    kinds = [kind]
    for known in kinds:
        kinds += type.__subclasses__(known)
    is_few = len(kinds) <= _FEW_KINDS and not gc.get_freeze_count()
    candidates = gc.get_referrers(*kinds) if is_few else gc.get_objects()
    if gc.get_freeze_count() and id(kind) not in map(id, candidates):
        gc.unfreeze()  # The program's gc.freeze() hides what it froze.
        candidates = gc.get_objects()
        gc.freeze()
    ids = set(map(id, kinds))
    return list(compress(candidates, map(ids.__contains__, map(id, map(type, candidates)))))


def living(kind: type[T], wanted: Callable[[T], bool]) -> list[T]:
    """The wanted instances of `kind`, without garbage, which ranks collect at different times."""
    found = [weakref.ref(item) for item in instances(kind) if wanted(item)]
    if found:
        gc.collect()
    return [item for ref in found if (item := ref()) is not None]


def values_of(table: Any) -> Iterable[Any]:
    """The values of a module's parameter or child dict, without waiting for ZeRO's gather."""
    return dict.values(table) if isinstance(table, dict) else table.values()


def held_by_optimizers(params: set[int]) -> set[int]:
    """The ids in `params` whose parameters belong to a live optimizer."""

    def held(optimizer: Optimizer) -> set[int]:
        groups = vars(optimizer).get("param_groups", ())
        return params & {id(param) for group in groups for param in group["params"]}

    found = living(Optimizer, lambda optimizer: bool(held(optimizer))) if params else []
    return {key for optimizer in found for key in held(optimizer)}


def modules_in(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """All submodules of `modules`, in any order. Faster than `modules()`."""
    found = []
    queue, seen = list(modules), {id(None)}
    for module in queue:
        if id(module) not in seen:
            seen.add(id(module))
            found.append(module)
            # A module whose constructor failed may have no tables.
            queue += values_of(vars(module).get("_modules", {}))
    return found


def parameters_in(modules: Iterable[nn.Module]) -> list[Tensor | None]:
    """All parameters of `modules` in any order, with repeats and Nones. Beats `parameters()`."""
    found: list[Tensor | None] = []
    for module in modules_in(modules):
        found += values_of(vars(module).get("_parameters", {}))
    return found


def averaged_by(ddp: DistributedDataParallel) -> Iterator[tuple[str, Tensor]]:
    """The named parameters whose gradients `ddp` averages: all but those that it ignores."""
    if "reducer" in vars(ddp) or vars(ddp).get("_delay_all_reduce_all_params"):
        delayed = set(map(id, getattr(ddp, "_delay_all_reduce_params", ())))
        for name, param in ddp.module.named_parameters():
            if name not in ddp.parameters_to_ignore or id(param) in delayed:
                yield name, param


def ddp_around(
    params: Iterable[Tensor], modules: Sequence[nn.Module] = ()
) -> list[DistributedDataParallel]:
    """The DDP wrappers that average any of `params`, in the order of `params`.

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
    """The outermost wanted modules that hold any of `params`, in the order of `params`."""
    position = {id(param): index for index, param in enumerate(params)}

    def first(module: nn.Module) -> int:
        held = (position.get(id(param), len(position)) for param in parameters_in([module]))
        return min(held, default=len(position))

    found = living(nn.Module, lambda module: first(module) < len(position) and wanted(module))
    inner = {id(child) for module in found for child in module.children()}
    outermost = (module for module in found if id(module) not in inner)
    return sorted(outermost, key=lambda module: (first(module), type(module).__name__))


def innermost_around(params: Container[int], module: nn.Module) -> nn.Module:
    """The smallest submodule that holds all parameters of `module` whose ids are in `params`."""

    def held(part: nn.Module) -> set[int]:
        return {id(param) for param in parameters_in([part]) if id(param) in params}

    whole = held(module)
    child = next((child for child in module.children() if held(child) == whole), None)
    return module if child is None else innermost_around(params, child)

"""Modules, parameters and groups, in the forms that users give them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from halfstep.errors import ArgumentError, ArgumentTypeError

Group: TypeAlias = dict[str, Any]
Models: TypeAlias = nn.Module | Iterable[nn.Module]
Params: TypeAlias = Models | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


def as_modules(model: Models | None) -> list[nn.Module]:
    if model is None:
        return []
    modules = [model] if isinstance(model, nn.Module) else as_list("model", model)
    if not all(isinstance(module, nn.Module) for module in modules):
        raise ArgumentTypeError("model must be a module or a list of modules.")
    return modules


def listed(groups: Iterable[Any]) -> Iterator[Any]:
    """Yields the parameters of groups that may not have been validated yet."""
    for group in groups:
        items = group.get("params", ()) if isinstance(group, dict) else ()
        for item in (
            [items] if isinstance(items, Tensor) or not isinstance(items, Iterable) else items
        ):
            yield item[-1] if isinstance(item, tuple) and item else item


def check_norm_type(norm_type: float, tensors: Iterable[Tensor]) -> None:
    """The kernels see real and imaginary parts, which give the right 2-norm and no other."""
    if norm_type != 2 and any(tensor.is_complex() for tensor in tensors):
        raise ArgumentError(f"With complex tensors, norm_type must be 2, not {norm_type}.")


def as_list(what: str, items: Any) -> list[Any]:
    if isinstance(items, set | frozenset):
        raise ArgumentTypeError(f"{what} must be in an ordered collection, not a set. Use a list.")
    if isinstance(items, Tensor | str | Mapping) or not isinstance(items, Iterable):
        raise ArgumentTypeError(
            f"{what} must be a module, or an iterable of modules, tensors or dicts, "
            f"not {torch.typename(items)}."
        )
    return list(items)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's or Lightning's wrapper, which may pose as its class."""
    while True:
        inside = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer"))
        if not isinstance(inside, torch.optim.Optimizer):
            return optimizer
        optimizer = inside

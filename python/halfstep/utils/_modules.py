"""Looking through the wrappers around a model."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

from torch import nn

from halfstep._torch.module_tables import WRAPPED, children_of, parameters_of
from halfstep.errors import ArgumentError, ArgumentTypeError

_NO_DEFAULT = object()


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the wrappers from the outside in, then the model. Wrappers forward `getattr`."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"Expected a module, not {type(model).__name__}.")
    inner: nn.Module | None = model
    while inner is not None:
        yield inner
        children = children_of(inner)
        # A model that has other parts beside its `module` is no wrapper.
        names = WRAPPED if len(children) > 1 or parameters_of(inner) else (*WRAPPED, "module")
        inner = next((children[name] for name in names if name in children), None)


@overload
def unwrap(model: nn.Module) -> nn.Module: ...
@overload
def unwrap(model: Sequence[nn.Module]) -> list[nn.Module]: ...
def unwrap(model: Any) -> nn.Module | list[nn.Module]:
    """The model inside DDP, FSDP, `torch.compile`, and any module whose only child is `.module`.

    A list of models gives a list.
    """
    if isinstance(model, list | tuple):
        return [unwrap(chunk) for chunk in model]
    return list(_layers(model))[-1]


def find_attribute(model: nn.Module, name: str, default: Any = _NO_DEFAULT) -> Any:
    """The attribute `name` of the outermost wrapper that has it, or else of the model inside.

    If none has it, the call returns `default`, or raises `ArgumentError` if you gave none.
    """
    layers = list(_layers(model))
    for layer in layers:
        if hasattr(layer, name):
            return getattr(layer, name)
    if default is _NO_DEFAULT:
        tried = ", ".join(type(layer).__name__ for layer in layers)
        raise ArgumentError(f"There is no attribute {name!r} on any of {tried}.")
    return default

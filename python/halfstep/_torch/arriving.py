"""Makes a tensor wait for its new values before it is used, through any reference to it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._torch import local_tensors
from halfstep._torch.compiler import never_compiled

_WAIT = "_halfstep_wait"
_ORIGINAL = "_halfstep_original"  # On a swapped class, the class that the tensor had.
# Attributes and methods that neither read nor write a tensor's elements.
_HARMLESS_NAMES = """
    grad _grad grad_dtype grad_fn requires_grad requires_grad_ retains_grad is_leaf shape size
    stride dim ndim numel nelement nbytes itemsize element_size dtype device layout is_cpu is_cuda
    is_meta is_sparse is_complex is_floating_point is_contiguous is_conj is_neg _version __len__
    __hash__ register_hook register_post_accumulate_grad_hook _backward_hooks
    _post_accumulate_grad_hooks
"""
_HARMLESS = frozenset(_HARMLESS_NAMES.split())


def can_guard(tensor: Tensor, *aliases: Tensor) -> bool:
    """Whether these are plain, and the only tensors with their storage.

    A DTensor needs an alias, which shows that it is FSDP2's: compiled code never sees those.
    """
    is_sharded = bool(aliases) and type(tensor).__name__ == "DTensor"
    plain = [local_tensors.local_of(tensor) if is_sharded else tensor, *aliases]
    if any(type(one) not in (Tensor, nn.Parameter) for one in plain):
        return False
    holders = {held._cdata for one in plain for held in (one, one._base) if held is not None}
    storage = plain[0].untyped_storage()  # It counts as one more.
    return bool(torch._C._storage_Use_Count(storage._cdata) <= len(holders) + 1)


def guard(tensors: Iterable[Tensor], wait: Callable[[], None]) -> None:
    """Makes the next use of each call `wait`. Until then or `release`, its class is swapped."""
    for tensor in tensors:
        if not hasattr(type(tensor), _ORIGINAL):
            vars(tensor)[_WAIT] = wait
            tensor.__class__ = _arriving(type(tensor))


def release(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if original := getattr(type(tensor), _ORIGINAL, None):
            tensor.__class__ = original
            vars(tensor).pop(_WAIT, None)


def _arriving_in(value: Any) -> Iterator[Tensor]:
    if hasattr(type(value), _ORIGINAL):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arriving_in(item)


def _arrive(tensor: Any) -> None:
    if wait := vars(tensor).get(_WAIT):
        wait()
    release([tensor])


@never_compiled
def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")
    if name in _HARMLESS:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    found = list(_arriving_in((args, kwargs)))
    for tensor in found:
        _arrive(tensor)
    if found:
        return function(*args, **kwargs)  # The other arguments may be subclasses too.
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _torch_function(_: type, function: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
    return _call(function, args, kwargs or {})


def _after_arrival(method: str) -> Callable[..., Any]:
    def call(tensor: Tensor, *args: Any) -> Any:
        _arrive(tensor)
        return getattr(tensor, method)(*args)

    return call


def _get_local(dtensor: Any) -> Any:
    _arrive(dtensor)
    return dtensor._local_tensor


def _set_local(dtensor: Any, local: Tensor) -> None:
    _arrive(dtensor)
    dtensor._local_tensor = local


@cache
def _arriving(kind: type[Tensor]) -> type[Tensor]:
    members: dict[str, Any] = {
        "__slots__": (),
        _ORIGINAL: kind,
        "__torch_function__": classmethod(_torch_function),
        # The default methods would copy the class or the attributes before they read an element.
        "__deepcopy__": _after_arrival("__deepcopy__"),
        "__reduce_ex__": _after_arrival("__reduce_ex__"),
    }
    if hasattr(kind, "_local_tensor"):  # DTensor's own methods read it with no torch function.
        members["_local_tensor"] = property(_get_local, _set_local)
    # With `kind` as its only base it has the same layout, which a swap of classes needs.
    return type(f"Arriving{kind.__name__}", (kind,), members)

"""Makes a parameter wait for its new values before it is used, through any reference to it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._torch.compiler import never_compiled

_WAIT = "_halfstep_wait"
# Attributes and methods that neither read nor write a tensor's elements.
_HARMLESS_NAMES = """
    grad _grad grad_dtype grad_fn requires_grad requires_grad_ retains_grad is_leaf shape size
    stride dim ndim numel nelement nbytes itemsize element_size dtype device layout is_cpu is_cuda
    is_meta is_sparse is_complex is_floating_point is_contiguous is_conj is_neg _version __len__
    __hash__ register_hook register_post_accumulate_grad_hook _backward_hooks
    _post_accumulate_grad_hooks
"""
_HARMLESS = frozenset(_HARMLESS_NAMES.split())


def can_guard(param: Tensor) -> bool:
    """Whether `param` is a plain Parameter whose storage no other tensor shares."""
    if type(param) is not nn.Parameter:
        return False
    storage = param.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2)  # `param` and `storage`.


def guard(param: Tensor, wait: Callable[[Tensor], None]) -> None:
    """Makes the next use of `param` call `wait`. Until then or `release`, its class is swapped."""
    vars(param)[_WAIT] = wait
    param.__class__ = _Arriving


def release(param: Tensor) -> None:
    if type(param) is _Arriving:
        param.__class__ = nn.Parameter  # type: ignore[assignment]
        vars(param).pop(_WAIT, None)


def _arriving_in(value: Any) -> Iterator[Tensor]:
    if type(value) is _Arriving:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arriving_in(item)


def _arrive(param: Tensor) -> None:
    if wait := vars(param).get(_WAIT):
        wait(param)
    release(param)


@never_compiled
def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")
    if name in _HARMLESS:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    found = list(_arriving_in((args, kwargs)))
    for param in found:
        _arrive(param)
    if found:
        return function(*args, **kwargs)  # The other arguments may be subclasses too.
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


class _Arriving(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function, args, kwargs or {})

    # The default methods would copy the class or the attributes before they read an element.

    def __deepcopy__(self, memo: Any) -> Any:
        _arrive(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _arrive(self)
        return self.__reduce_ex__(protocol)

"""The private torch calls that a tensor subclass with no storage needs."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as _of_optimizers
from torch.utils._foreach_utils import _foreach_supported_types as _of_clipping
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

T = TypeVar("T", bound=Tensor)

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
# The private operators that clipping, `zero_grad`, `Module.to` and GradScaler run on gradients.
foreach_norm, foreach_zero_ = torch.ops.aten._foreach_norm, torch.ops.aten._foreach_zero_
foreach_mul_, foreach_div_ = torch.ops.aten._foreach_mul_, torch.ops.aten._foreach_div_
to_copy = torch.ops.aten._to_copy
amp_unscale_ = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_


def make_wrapper(kind: type[T], like: Tensor, dtype: torch.dtype, device: torch.device) -> T:
    wrapper: T = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
    )
    # An extension that asks for its memory gets an error, and no null pointer.
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def make_subclass(kind: type[T], memory: Tensor) -> T:
    with torch._C._DisableTorchDispatch():
        made: T = Tensor._make_subclass(kind, memory)
    return made


def without_dispatch(op: Any, *args: Any, **kwargs: Any) -> None:
    with torch._C._DisableTorchDispatch():
        op(*args, **kwargs)


def support_foreach(kind: type[Tensor]) -> None:
    """Makes torch's clipping and optimizers pass tensors of `kind` to foreach operators."""
    _of_clipping.append(kind)
    _of_optimizers.append(kind)


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to."""
    if op.namespace == "c10d":  # Collectives' schemas do not declare writes.
        return [] if op is torch.ops.c10d.send.default else tree_leaves(args[0])
    given = (
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    return tree_leaves(list(given))


def wait_for(work: Any) -> None:
    """Orders the stream after the collective of a c10d operator, which may have done so itself."""
    if work is not None and (unboxed := torch.distributed.Work.unbox(work)) is not None:
        unboxed.wait()

"""The plain tensors that this rank holds of a parameter and of its gradient."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# Megatron's own FSDP keeps a rank's flat piece beside the parameter.
SHARD = "fully_shard_param_local_shard"
SHARD_RANGE = "fully_shard_param_local_index"

# In the order of the core's DType.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# Set on a `main_grad` that halfstep owns, to tell it from the caller's, also after pickling.
IS_SUM = "_halfstep_sum"


def is_dtensor(tensor: object) -> bool:
    # Importing the module takes a second, and nobody has a DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def is_indirect(param: Tensor) -> bool:
    """Whether the local weight is another tensor than `param`. Otherwise C++ reads it directly."""
    return is_dtensor(param) or hasattr(param, SHARD)


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def weight_of(param: Any) -> Tensor:
    weight: Tensor = param._local_tensor if is_dtensor(param) else getattr(param, SHARD, param)
    return weight


def gradient_of(param: Tensor) -> Tensor | None:
    shard = getattr(param, SHARD, None)
    gradient = None if shard is None else _attached(shard)
    if gradient is None:
        gradient = _attached(param)
    if is_dtensor(gradient):
        return weight_of(gradient)
    if gradient is not None and shard is not None and gradient.shape != shard.shape:
        whole = gradient.numel() != shard.numel()
        gradient = gradient.reshape(-1)[
            slice(*getattr(param, SHARD_RANGE)) if whole else slice(None)
        ]
    return gradient


def grad_dtype(param: Tensor) -> torch.dtype:
    """The dtype that autograd gives the gradient of `param`."""
    return (param.is_leaf and getattr(param, "grad_dtype", None)) or param.dtype


def foreign_main_grad(holder: object) -> Tensor | None:
    """The `main_grad` of `holder`, unless a halfstep optimizer owns it."""
    main: Tensor | None = getattr(holder, "main_grad", None)
    return None if hasattr(main, IS_SUM) else main


def zero_other_gradients(param: Tensor, set_to_none: bool) -> None:
    """Clears the gradients outside `param.grad`. The caller's `main_grad` is zeroed in place."""
    shard = getattr(param, SHARD, None)
    for holder in (param,) if shard is None else (param, shard):
        if (main := foreign_main_grad(holder)) is not None:
            main.detach().zero_()
    if shard is not None and shard.grad is not None:
        shard.grad = None if set_to_none else shard.grad.detach().zero_()


def release_gradient(param: Tensor) -> None:
    param.grad = None
    zero_other_gradients(param, True)


def sum_partial_gradients(params: Iterable[Any]) -> None:
    """Collective. Lays out each DTensor gradient like its parameter, summing a Partial one."""
    for param in params:
        gradients: dict[str, Any] = {"grad": param.grad, "main_grad": foreign_main_grad(param)}
        for attribute, gradient in gradients.items():
            if (
                is_dtensor(gradient)
                and is_dtensor(param)
                and gradient.placements != param.placements
                and type(weight_of(gradient)) is Tensor
            ):
                setattr(
                    param, attribute, gradient.detach().redistribute(placements=param.placements)
                )


def like(param: Any, local: Tensor, placements: Any = None) -> Tensor:
    """`local` as a DTensor if the parameter is one, by default with its placements."""
    if not is_dtensor(param):
        return local
    # As FSDP does it: `from_local` would move offloaded state to the mesh's device.
    meta = param._spec.tensor_meta._replace(dtype=local.dtype)
    spec = type(param._spec)(param.device_mesh, placements or param.placements, tensor_meta=meta)
    made: Tensor = sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)
    return made


def shard_dims(tensor: Any) -> list[int | None]:
    """The dimension that each axis of a DTensor's mesh shards, or None."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def spread_like(param: Any, whole: Tensor, dims: Sequence[int | None]) -> Tensor:
    """`whole` as a DTensor on the parameter's mesh, if any, sharded along `dims` if they fit."""
    if not is_dtensor(param):
        return whole
    module = sys.modules["torch.distributed.tensor"]
    made = module.DTensor.from_local(whole, param.device_mesh)
    if len(dims) == param.device_mesh.ndim:
        cuts = [module.Replicate() if dim is None else module.Shard(dim) for dim in dims]
        made = made.redistribute(placements=cuts)
    spread: Tensor = made
    return spread


def is_sharded_like(dtensor: Any, param: Any) -> bool:
    """Whether `param` is a DTensor with the shape, placements and mesh of `dtensor`."""
    pair = (dtensor, param) if is_dtensor(param) else ()
    layouts = [(t.shape, t.placements, t.device_mesh.mesh.tolist()) for t in pair]
    return bool(layouts) and layouts[0] == layouts[1]


def _attached(tensor: Tensor) -> Tensor | None:
    main: Tensor | None = getattr(tensor, "main_grad", None)
    return tensor.grad if main is None else main


def current_stream(index: int | None) -> int:
    """The address of a GPU's current stream. 0 for the host, whose index is None or negative."""
    return 0 if index is None or index < 0 else int(torch.cuda.current_stream(index).cuda_stream)

"""The plain tensors that this rank holds of a parameter and of its gradient."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor

# Megatron's own FSDP keeps a rank's flat piece beside the parameter.
SHARD = "fully_shard_param_local_shard"
SHARD_RANGE = "fully_shard_param_local_index"


def is_dtensor(tensor: object) -> bool:
    # Importing the module takes a second, and nobody has a DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def is_indirect(param: Tensor) -> bool:
    """Whether the functions below are needed. For the rest, C++ reads the attributes itself."""
    return is_dtensor(param) or hasattr(param, SHARD)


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


def settle_gradients(params: Iterable[Any]) -> None:
    """Collective. Lays out each DTensor gradient like its parameter, summing a Partial one."""
    for param in params:
        for attribute in ("grad", "main_grad"):
            gradient: Any = getattr(param, attribute, None)
            if (
                is_dtensor(gradient)
                and is_dtensor(param)
                and gradient.placements != param.placements
            ):
                setattr(
                    param, attribute, gradient.detach().redistribute(placements=param.placements)
                )


def like(param: Any, local: Tensor) -> Tensor:
    """`local` as a DTensor if the parameter is one."""
    if not is_dtensor(param):
        return local
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


def _attached(tensor: Tensor) -> Tensor | None:
    main: Tensor | None = getattr(tensor, "main_grad", None)
    return tensor.grad if main is None else main

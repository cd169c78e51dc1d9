"""Initial values that are the same in every layout."""

import math
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from halfstep import _native
from halfstep._torch import fsdp, local_tensors
from halfstep._values import checked_seed, integer, number
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.layout import Member, placements
from halfstep.distributed.names import without_wrappers
from halfstep.distributed.parallel import Parallel
from halfstep.distributed.placement import Part, placed
from halfstep.errors import ArgumentError
from halfstep.ops.launching import listed, note_change, ops_on

Param = TypeVar("Param", bound=Tensor)


def normal_(
    param: Param,
    sigma: float,
    *,
    name: str | None = None,
    seed: int = 0,
    tensor_group: "dist.ProcessGroup | None" = None,
) -> Param:
    """Fills this rank's part of `param` with normal values of mean 0, and returns `param`.

    A value depends only on `sigma`, `seed`, the name, and its position in the unsplit tensor. The
    layout, the device, the thread count and torch's generator play no part. Values are drawn in
    float32, by the Box-Muller transform of SplitMix64. Fill a model before DDP or FSDP1 wraps it.

    Args:
        sigma: the standard deviation.
        name: the parameter's name in the unsplit model. It is required unless `halfstep.place`
            gave one, which takes precedence. Experts must be named with `place`.
        tensor_group: the process group that Megatron-style tensor-parallel attributes refer to.
            For a parameter that has them, all ranks of that group must make the call. For any
            other, the call does not communicate.
    """
    (weight,) = listed([local_tensors.weight_of(param)])
    if not weight.is_floating_point():
        raise ArgumentError(f"normal_ fills real floating tensors, not one of {weight.dtype}.")
    placement = _placement(param, name, tensor_group)
    ops_on(weight).fill_normal([weight], placement, number("sigma", sigma), checked_seed(seed))
    note_change([param, weight])
    return param


def scaled_normal_(
    param: Param,
    sigma: float,
    layers: int,
    *,
    multiplier: float = 2.0,
    name: str | None = None,
    seed: int = 0,
    tensor_group: "dist.ProcessGroup | None" = None,
) -> Param:
    """`normal_` with a standard deviation of `sigma / sqrt(multiplier * layers)`.

    Use it for the weights whose output is added to the residual stream.
    """
    depth = number("multiplier", multiplier) * integer("layers", layers)
    if not (layers > 0 and 0 < depth < math.inf):
        raise ArgumentError(
            f"layers and multiplier must be positive, not {layers} and {multiplier}."
        )
    scaled = number("sigma", sigma) / math.sqrt(depth)
    return normal_(param, scaled, name=name, seed=seed, tensor_group=tensor_group)


def _placement(
    param: Tensor, given: str | None, group: "dist.ProcessGroup | None"
) -> _native.Placement:
    name, part = placed(param)
    if name is None and param_attributes.is_expert(param):
        raise ArgumentError(
            "Other ranks' experts have this one's name, and would get its values. Give each its "
            "own with halfstep.place()."
        )
    if name is None and not (isinstance(given, str) and given):
        raise ArgumentError(
            f"normal_ needs the parameter's name, not {given!r}: tensors with one name and seed "
            "get the same values. Pass name=, or use halfstep.place()."
        )
    name = name or without_wrappers(str(given))
    if fsdp.is_fsdp1(param):
        raise ArgumentError(f"Initialise '{name}' before FSDP1 wraps it, or in its param_init_fn.")
    if part is None and not (local_tensors.is_indirect(param) or param_attributes.is_split(param)):
        return Part().native(name)
    if part is not None or local_tensors.is_dtensor(param) or not param_attributes.is_split(param):
        group = None
    elif group is None and communicator.several_ranks():
        raise ArgumentError(f"'{name}' is marked as tensor-parallel. Pass its tensor_group.")
    communicator.note_device([param])
    world = _native.Alone() if group is None else communicator.connect(group)
    return placements(world, Parallel(group, tensor=group), [Member(name, param)], [])[0]

"""Reads a parameter's placement from the attributes that Megatron, DeepSpeed or InternEvo set."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from halfstep._torch.local_tensors import SHARD, SHARD_RANGE
from halfstep._torch.swapping import keep_across_swaps
from halfstep.distributed import communicator
from halfstep.distributed.placement import Part, strided
from halfstep.errors import ArgumentError

_SPLIT = ("tensor_model_parallel", "model_parallel", "is_tensor_parallel")
_COPY = ("shared", "ds_pipe_replicated")
_OTHER = ("allreduce", "partition_dim", "partition_stride", "pipeline_shared_module_pg")


class Slice(NamedTuple):
    """The part of a parameter that one rank of a tensor-parallel group holds."""

    shape: list[int]
    instance: int


def is_split(param: Tensor) -> bool:
    return any(getattr(param, name, False) for name in _SPLIT)


def is_expert(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def has_attributes(param: Tensor) -> bool:
    return (
        is_split(param)
        or is_expert(param)
        or hasattr(param, SHARD)
        or any(getattr(param, name, False) for name in _COPY)
        or getattr(param, "pipeline_shared_module_pg", None) is not None
    )


def is_copy(param: Tensor) -> bool:
    tied = getattr(param, "pipeline_shared_module_pg", None)
    return any(getattr(param, name, False) for name in _COPY) or (
        tied is not None and dist.get_rank(tied) != 0
    )


def own_slice(param: Tensor, data_group: "dist.ProcessGroup | None") -> Slice:
    """This rank's slice. An expert is identified by the lowest global rank that holds it."""
    group = None if data_group is None else communicator.as_group(data_group)
    keep_across_swaps(_SPLIT + _COPY + _OTHER)  # A checkpoint reads them again.
    instance = 0
    if is_expert(param) and dist.is_initialized():
        instance = dist.get_rank() if group is None else min(dist.get_process_group_ranks(group))
    return Slice(list(getattr(param, "fsdp_shard_orig_param", param).shape), instance)


def described_part(
    name: str, param: Any, slices: list[Slice | None], rank: int, has_data_group: bool
) -> Part:
    """The part that the attributes describe. `slices` is indexed by tensor-parallel `rank`."""
    present = [piece for piece in slices if piece is not None]
    shape = (slices[rank] or present[0]).shape
    part = Part.whole(shape)
    guessed = is_expert(param) and not has_data_group
    if is_split(param) and len(slices) > 1:
        part = _split(name, param, part, slices, rank)
    if hasattr(param, SHARD):
        start, end = getattr(param, SHARD_RANGE)
        # The piece itself may be the parameter, and then only the other pieces tell the size.
        if getattr(param, SHARD).shape == param.shape and part.shape == list(param.shape):
            part = Part([-1])
        part = replace(part, flat=(start, end) if end > start else (0, 0))
    # Without a data group, nothing says that unsplit experts of two ranks are the same ones.
    shared = present if is_split(param) or not guessed else [slices[rank] or present[0]]
    instance = min(piece.instance for piece in shared)
    return replace(part, instance=instance, instance_guessed=guessed)


def _split(name: str, param: Any, part: Part, slices: list[Slice | None], rank: int) -> Part:
    shapes = [piece.shape for piece in slices if piece is not None]
    if len(shapes) < len(slices):
        raise ArgumentError(
            f"Parameter '{name}' is marked as split, but not all ranks of the tensor-parallel "
            "group have one of that name."
        )
    dim = getattr(param, "partition_dim", None)
    if dim is None or dim < 0:  # Megatron's -1 means that it is not set.
        return part.stacked(rank, len(slices))
    if any(dim >= len(shape) for shape in shapes):
        raise ArgumentError(f"Parameter '{name}' has partition_dim {dim} but shapes {shapes}.")
    sizes = [shape[dim] for shape in shapes]
    pieces = getattr(param, "partition_stride", 1)
    start = sum(sizes[:rank]) // max(pieces, 1)
    return part.split(dim, sum(sizes), strided(start, sizes[rank], sum(sizes), pieces))

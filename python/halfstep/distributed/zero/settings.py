"""The settings of ZeRO."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import nn

from halfstep import _native
from halfstep._values import integer, optional
from halfstep.distributed import communicator
from halfstep.distributed.parallel import find_ddp
from halfstep.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True)
class Zero:
    """ZeRO's settings, for an optimizer's `zero=`. `zero=2` is short for `zero=Zero(2)`.

    ZeRO replaces DDP, and shards the optimizer over the data-parallel ranks.

    Args:
        stage: 1 shards the optimizer state, 2 shards the gradients too, and 0 turns ZeRO off. To
            shard the weights as well, use FSDP2.
        group_size: shard within sets of this many consecutive ranks, such as a node's, and
            replicate across the sets. It must divide the size of the data-parallel group. For a
            parameter group's own "data_group", the greatest common divisor of the two is used.
        overlap_gather: let the updated weights arrive during the next forward. The optimizer then
            needs the modules, as its first argument or as `model=`.
        reduce_scatter: use the process group's own reduce-scatter and all-gather. They sum in the
            gradients' dtype, so they send less across nodes, but results agree only to rounding.
            It cannot be combined with a `group_size` that splits the group.
        bucket_bytes: the size of a gradient bucket, from 1024 to 2**30. The default is 8 MiB on
            the CPU and 128 MiB on a GPU.
        broadcast_buffers: after each step, broadcast the model's buffers from the first rank of
            the data-parallel group. With stage 0 it applies to `Parallel(data=group)`.
        node: a string or number that is equal on the ranks of one node, by default the host name.
            Those ranks sum their gradients before sending them to other nodes.
    """

    stage: int
    group_size: int | None = None
    overlap_gather: bool = False
    _: KW_ONLY
    reduce_scatter: bool = False
    bucket_bytes: int | None = None
    broadcast_buffers: bool = True
    node: str | int | None = None

    def native(self, order: Sequence[int] = ()) -> _native.Zero:
        if not isinstance(self.node, str | int | None):
            raise ArgumentTypeError(f"node must be a name or a number, not {self.node!r}.")
        return _native.Zero(
            integer("The ZeRO stage", self.stage),
            optional(integer, "group_size", self.group_size),
            bool(self.overlap_gather),
            bool(self.reduce_scatter),
            optional(integer, "bucket_bytes", self.bucket_bytes),
            order,
            None if self.node is None else os.fsencode(str(self.node)),
        )


def choose_zero(choice: "int | Zero | None", modules: Sequence[nn.Module]) -> Zero | None:
    """The validated ZeRO settings. None if ZeRO is off."""
    zero = choice if isinstance(choice, Zero) else Zero(0 if choice is None else choice)
    zero.native()
    if zero.stage == 0:
        return None
    if not communicator.is_running() and os.environ.get("WORLD_SIZE", "1") != "1":
        raise ArgumentError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the ranks are not connected. Call "
            "torch.distributed.init_process_group() before building an optimizer with zero."
        )
    if find_ddp(modules) is not None:
        raise ArgumentError("zero takes the place of DDP. Pass the model without that wrapper.")
    if zero.overlap_gather and not modules:
        raise ArgumentError("overlap_gather needs the modules that use the weights. Pass model=.")
    return zero

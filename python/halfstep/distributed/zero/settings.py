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
    """Shards the optimizer over the data-parallel ranks, in place of DDP.

    Args:
        stage: 1 shards the state, and 2 the gradients too.
        group_size: shard within sets of this many consecutive ranks, and replicate across them.
        overlap_gather: let the updated weights arrive during the next forward.
        reduce_scatter: use the engine's own reduce-scatter and all-gather. It then sums in the
            gradients' dtype and in an order of its own.
        bucket_bytes: the most gradients that travel together: by default 8 MiB, and on a GPU
            128 MiB.
        broadcast_buffers: as in DDP, buffers follow those of the data group's first rank. With
            stage 0 it applies to `Parallel(data=group)`.
        node: the name of this rank's node, by default the host name. Ranks with one name sum their
            gradients before these cross to other nodes.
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

"""ZeRO's part of an optimizer: its set-up, its hooks and the shard tag of its state dict."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _native
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Parallel
from halfstep.distributed.zero.forward_hooks import ForwardHooks
from halfstep.distributed.zero.overlap import Overlap
from halfstep.distributed.zero.settings import Zero
from halfstep.distributed.zero.ties import find_ties


class Shards:
    def __init__(self, zero: Zero, engine: _native.Engine) -> None:
        self.stage = zero.stage
        self.tied: set[int] = set()
        """The indices of tied parameters, whose gradients must wait for the step."""
        self.forward: ForwardHooks | None = None
        self._zero = zero
        self._engine = engine
        self._rank, self._size = 0, 1

    def plan(self, parallel: Parallel, modules: Sequence[nn.Module]) -> _native.Zero:
        """Collective. The settings with which the engine is to partition the state."""
        self.wait()
        world = communicator.connect(parallel.group)
        self._rank, self._size = world.rank, world.size
        self.tied = ties = find_ties(world, parallel, self._engine)
        # Backward goes through the order from its end, and a tie would hold up all after it.
        order = sorted(_forward_order(self._engine, modules), key=lambda index: index not in ties)
        return self._zero.native(order)

    def hook(self, modules: Sequence[nn.Module]) -> None:
        """Installs the forward hooks. Call it once the engine has partitioned the state."""
        sharded = (self._engine.shard(index) is not None for index in range(self._engine.size()))
        if self._zero.overlap_gather and any(sharded):
            self.forward = ForwardHooks(self._engine, modules)

    def overlap(self, parallel: Parallel) -> Overlap:
        return Overlap(needs_one_order(self._engine, parallel), frees=self.stage == 2)

    def wait(self) -> None:
        if self.forward is not None:
            self.forward.wait()

    def mark(self) -> dict[str, Any] | None:
        """The tag that says whose shard a state dict is. None if the state is not sharded."""
        signature = self._engine.shard_signature()
        if signature is None:
            return None
        return {"rank": self._rank, "size": self._size, "partition": f"{signature:016x}"}


def needs_one_order(engine: _native.Engine, parallel: Parallel) -> bool:
    if engine.cuda_index() is None or not communicator.is_running():
        return False
    return "nccl" in dist.get_backend_config(communicator.as_group(parallel.group))


def _forward_order(engine: _native.Engine, modules: Sequence[nn.Module]) -> list[int]:
    """Parameter indices in the modules' order, which the groups often do not follow."""
    listed: list[Tensor] = [param for module in modules for param in module.parameters()]
    known = dict.fromkeys(i for p in listed if (i := engine.index_of(p)) is not None)
    return [*(i for i in range(len(engine.params())) if i not in known), *known]

"""ZeRO's part of an optimizer: its set-up, and the shard tag of its state dict."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _native
from halfstep._torch import local_tensors
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.placement import placed
from halfstep.distributed.zero.overlap import Overlap
from halfstep.distributed.zero.settings import Zero


class Shards:
    def __init__(self, zero: Zero, engine: _native.Engine) -> None:
        self.stage = zero.stage
        self.tied: set[int] = set()
        """The indices of tied parameters, whose gradients must wait for the step."""
        self._zero = zero
        self._engine = engine
        self._rank, self._size = 0, 1

    def plan(self, parallel: Parallel, modules: Sequence[nn.Module]) -> _native.Zero:
        """Collective. The settings with which the engine is to partition the state."""
        world = communicator.connect(parallel.group)
        self._rank, self._size = world.rank, world.size
        self.tied = ties = _find_ties(world, parallel, self._engine)
        # Backward goes through the order from its end, and a tie would hold up all after it.
        order = sorted(_forward_order(self._engine, modules), key=lambda index: index not in ties)
        return self._zero.native(order)

    def gathers_late(self) -> bool:
        """Whether weights arrive after the step. Call it once the state is partitioned."""
        sharded = (self._engine.shard(index) is not None for index in range(self._engine.size()))
        return self._zero.overlap_gather and any(sharded)

    def overlap(self, parallel: Parallel) -> Overlap:
        return Overlap(needs_one_order(self._engine, parallel), frees=self.stage == 2)

    def tag(self) -> dict[str, Any] | None:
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


def _find_ties(world: _native.Communicator, parallel: Parallel, engine: _native.Engine) -> set[int]:
    """Collective. The indices of the weights that pipeline stages share, or may.

    The user sums their gradients after backward, so those must stay in `grad` until the step.
    Stage 2 would have freed them, and at stage 1 an all-reduce leaves no trace on a tensor that
    would get it sent again.
    """
    params = engine.params()
    with raise_on_all_ranks(world):
        tensor = 0 if parallel.tensor is None else communicator.as_group(parallel.tensor).rank()
        keys = [_key(engine.name(index), param, tensor) for index, param in enumerate(params)]
        # One rank reports for each data group, so that the lists add up to one model.
        speaks = parallel.data is not None and communicator.as_group(parallel.data).rank() == 0
        own = _describe(params, keys) if speaks else []
    told = [json.loads(text) for text in _native.gather(world, json.dumps(own).encode())]
    items = [item for items in told for item in items]
    holders = Counter(key for key, _, _ in items)
    named = {key for key, has_name, _ in items if has_name and holders[key] > 1}
    # Megatron and DeepSpeed flag only the copy, so the original is found by its shape.
    shapes = {shape for _, _, shape in items if shape is not None}
    return {i for i, p in enumerate(params) if keys[i] in named or str(p.shape) in shapes}


def _key(name: str, param: Tensor, tensor_rank: int) -> str:
    mesh = getattr(param, "device_mesh", None) if local_tensors.is_dtensor(param) else None
    return repr(
        (name, placed(param)[1], tensor_rank, None if mesh is None else mesh.get_coordinate())
    )


def _describe(params: Sequence[Tensor], keys: list[str]) -> list[tuple[str, bool, str | None]]:
    named = (placed(param)[0] is not None for param in params)
    shapes = (str(param.shape) if param_attributes.is_copy(param) else None for param in params)
    return list(zip(keys, named, shapes, strict=True))

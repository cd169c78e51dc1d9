"""Uneven data under torch's `Join`, where a rank that has run out takes no more steps."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel

from halfstep import _native
from halfstep._torch import ddp_internals, owners
from halfstep._torch.subclasses import tree_map_only
from halfstep.distributed import communicator
from halfstep.distributed.parallel import raise_on_all_ranks

COLLECTIVE_STEP = (
    "This optimizer's step needs all ranks, and under Join a rank that has run out of data would "
    "leave the others waiting. Give all ranks as many batches. Or, with zero or "
    "Parallel(data=group) in place of DDP and Join, have that rank go on calling step() with no "
    "backward. The step is local under plain DDP, without accumulate_in_fp32, "
    "check_replicas_every or a Parallel. Muon's replicas share its work unless parallel=False."
)


def lets_ranks_leave(config: Any) -> bool:
    """Whether a `Join` with this config lets a rank stop stepping before the others."""
    return bool(config.enable and not config.throw_on_early_termination)


def open_joins(ddp: DistributedDataParallel) -> "weakref.WeakSet[Join]":
    """The live `Join`s that include `ddp`, whose join config stays set after they end."""
    return weakref.WeakSet(owners.living(Join, lambda join: ddp_internals.is_in_join(ddp, join)))


class CatchUp(JoinHook):
    """When all have joined, gives each rank the state of one that took every step."""

    def __init__(self, optimizer: torch.optim.Optimizer, group: "dist.ProcessGroup") -> None:
        self._optimizer = optimizer
        self._group = group

    def post_hook(self, is_last_joiner: bool) -> None:
        ranks = communicator.connect(self._group)
        last = _native.gather(ranks, b"1" if is_last_joiner else b"")
        if all(last):
            return
        source = last.index(b"1")
        with raise_on_all_ranks(ranks):
            saved = self._optimizer.state_dict() if ranks.rank == source else None
        saved = _from_rank(dist.get_global_rank(self._group, source), saved, self._group)
        with raise_on_all_ranks(ranks):
            # The source loads too, since a load resets what a state dict leaves out.
            self._optimizer.load_state_dict(saved)


def _from_rank(source: int, saved: Any, group: "dist.ProcessGroup") -> Any:
    """Collective. Broadcasts a state dict tensor by tensor, as a pickle would copy it twice."""
    is_source = dist.get_rank() == source
    device = communicator.staging_device(group)

    def send(tensor: Tensor) -> Tensor:
        if is_source:
            values = tensor.detach().to(device).contiguous()
        else:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if values.numel():
            dist.broadcast(values.view(-1).view(torch.uint8), source, group=group)
        return tensor if is_source else values.cpu()

    outline = [tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), saved)]
    with communicator.reaching(group):
        dist.broadcast_object_list(outline, source, group=group)
        return tree_map_only(Tensor, send, saved if is_source else outline[0])

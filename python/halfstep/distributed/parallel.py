"""Which ranks step together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep import _native
from halfstep._torch import fsdp, local_tensors
from halfstep._torch.owners import ddp_around
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.placement import placed
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError

IN_DOUBT = (
    "There are several ranks, but halfstep sees neither DDP over all of them nor sharding, so it "
    "cannot tell whose gradients count in the norm and the check for overflow. If this rank has "
    "all of them, because it has the whole model, pass parallel=False. For a model that is split "
    "over ranks, such as a pipeline, pass parallel=halfstep.Parallel()."
)
HOW_TO_AVERAGE = (
    "With accumulate_in_fp32 on several ranks, halfstep must average the sums. Pass the DDP module "
    "as model=, or use zero or Parallel(data=group) in place of DDP."
)


@dataclass(frozen=True)
class Parallel:
    """The process groups of a parallel run, for an optimizer's `parallel=`.

    A pipeline needs `Parallel()`. DDP, FSDP and DTensors need none. Each argument takes a process
    group or a one-dimensional `DeviceMesh`.

    Args:
        group: all ranks that take the step together, by default the world. Reports number the
            ranks within it.
        tensor: the tensor-parallel group that Megatron-style parameter attributes refer to.
        data: the ranks over which halfstep averages gradients in place of DDP, and over which
            `zero` shards. With `zero` it defaults to `group`, whose ranks must then all hold the
            same parts of the model. A parameter group may name its own as "data_group".
    """

    group: "dist.ProcessGroup | None" = None
    tensor: "dist.ProcessGroup | None" = None
    data: "dist.ProcessGroup | None" = None

    def __deepcopy__(self, memo: object) -> "Parallel":
        return self  # Process groups cannot be copied.


Choice: TypeAlias = Parallel | Literal[False] | None


def choose(choice: Choice, params: Iterable[object], groups: Iterable[Any] = ()) -> Parallel | None:
    """Resolves the `parallel` argument. None means no communication."""
    if choice is False:
        return None
    if isinstance(choice, Parallel):
        return choice
    if choice is not None:
        raise ArgumentTypeError(f"parallel must be a Parallel, None or False, not {choice!r}.")
    has_data_group = any(isinstance(g, dict) and g.get("data_group") is not None for g in groups)
    sharded = has_data_group or any(isinstance(p, Tensor) and is_sharded(p) for p in params)
    return Parallel() if sharded else None


def is_sharded(param: Tensor) -> bool:
    return (
        local_tensors.is_dtensor(param)
        or fsdp.is_fsdp1(param)
        or param_attributes.has_attributes(param)
        or placed(param) != (None, None)
    )


def find_ddp(modules: Iterable[nn.Module]) -> DistributedDataParallel | None:
    inner = (inner for module in modules for inner in module.modules())
    return next((module for module in inner if isinstance(module, DistributedDataParallel)), None)


def span_the_world(wrappers: Sequence[DistributedDataParallel]) -> bool:
    """Whether `wrappers` span all ranks. DDP over fewer may wrap one stage of a pipeline."""
    return {ddp.process_group.size() for ddp in wrappers} == {dist.get_world_size()}


def refuse_if_in_doubt(params: Iterable[Tensor], modules: Sequence[nn.Module]) -> None:
    """Raises unless a local norm is known to be right, as under DDP but not in a pipeline."""
    if communicator.several_ranks() and not span_the_world(ddp_around(params, modules)):
        raise ArgumentError(IN_DOUBT)


@contextmanager
def raise_on_all_ranks(group: _native.Communicator) -> Iterator[None]:
    """Collective. If the block fails on any rank, it fails on all."""
    try:
        yield
    except CommunicationError:
        raise
    except Exception as error:
        if group.size == 1:
            raise
        try:
            _native.agree(group, str(error))
        except ArgumentError:
            raise error from None
    _native.agree(group, None)


def check_same(world: _native.Communicator, options: list[str]) -> None:
    """Collective. Raises if the ranks differ in `options`, which are texts such as "zero 2"."""
    if found := _native.first_difference(world, options):
        raise ArgumentError(
            "All ranks need the same options, but rank 0 has {} and rank {} has {}.".format(*found)
        )


def ranks_for_sums(
    choice: Choice, chosen: Parallel | None, ddp: DistributedDataParallel | None
) -> Parallel | None:
    """The ranks over which the step averages the float32 sums, which DDP never sees."""
    if ddp is not None and (chosen is None or chosen.data is None):
        if ddp.parameters_to_ignore & dict(ddp.module.named_parameters()).keys():
            raise ArgumentError(
                "With accumulate_in_fp32, halfstep would also average the parameters that DDP "
                "ignores. Pass Parallel(data=group), and give those a group with a data_group."
            )
        return replace(chosen or Parallel(ddp.process_group), data=ddp.process_group)
    if chosen is None and choice is None and communicator.several_ranks():
        raise ArgumentError(
            f"{HOW_TO_AVERAGE} If FSDP is yet to shard the model, as in Accelerate, pass "
            "parallel=halfstep.Parallel(). If each rank trains alone, pass parallel=False."
        )
    return chosen

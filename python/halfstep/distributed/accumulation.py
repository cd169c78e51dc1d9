"""Which ranks average the float32 sums of `accumulate_in_fp32`."""

from dataclasses import replace

from torch.nn.parallel import DistributedDataParallel

from halfstep.distributed import communicator
from halfstep.distributed.parallel import Choice, Parallel
from halfstep.errors import ArgumentError

HOW_TO_AVERAGE = (
    "With accumulate_in_fp32 on several ranks, halfstep must average the sums. Pass the DDP module "
    "as model=, or use zero or Parallel(data=group) in place of DDP."
)


def ranks_for(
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
        raise ArgumentError(f"{HOW_TO_AVERAGE} If each rank trains alone, pass parallel=False.")
    return chosen

"""The way in for a torch optimizer's files from torch.distributed.checkpoint."""

from typing import TYPE_CHECKING

from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.wrap.wrapped import Wrapped

if TYPE_CHECKING:
    from torch.distributed.checkpoint.planner import LoadPlanner


def dcp_planner(*optimizers: Optimizer) -> "LoadPlanner":
    """The `planner` with which `torch.distributed.checkpoint.load` reads a torch optimizer's files.

    The stored weights become the masters, so load the model in the same call. Files that halfstep's
    optimizers wrote load as with no planner.
    """
    for opt in optimizers:
        if not isinstance(opt, Optimizer):
            raise ArgumentTypeError(
                f"dcp_planner() takes halfstep's optimizers, not {type(opt).__name__}."
            )
        if isinstance(opt, Wrapped):
            raise ArgumentError(
                "dcp_planner() cannot fill a wrapped optimizer's masters. Use a built-in rule."
            )
    # Importing torch.distributed.checkpoint takes a second.
    from halfstep.convert._dcp_planner import Planner

    return Planner(optimizers)

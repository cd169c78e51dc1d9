"""One line in the log, where every rank would write the same."""

import logging
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from halfstep._values import integer
from halfstep.distributed import communicator
from halfstep.errors import ArgumentError


def log_on_rank(
    logger: logging.Logger,
    level: int,
    message: object,
    *args: object,
    rank: int = 0,
    group: "dist.ProcessGroup | None" = None,
    **keywords: Any,
) -> None:
    """`logger.log` on one rank of `group`, by default the world. -1 is the last.

    A process with no process group is alone, and logs whichever rank is asked for.
    """
    rank = integer("rank", rank)
    if communicator.is_running():
        ranks = communicator.as_group(group)
        if not -ranks.size() <= rank < ranks.size():
            raise ArgumentError(f"There is no rank {rank} among {ranks.size()}.")
        if ranks.rank() != rank % ranks.size():
            return
    logger.log(level, message, *args, stacklevel=keywords.pop("stacklevel", 1) + 1, **keywords)


def log_per_stage(
    logger: logging.Logger,
    level: int,
    message: object,
    *args: object,
    groups: "Iterable[dist.ProcessGroup | None]",
    **keywords: Any,
) -> None:
    """`logger.log` once in each pipeline stage: on the rank that is first in all of `groups`.

    They are the groups that divide a stage, such as the tensor- and the data-parallel one. None
    stands for a kind of parallelism that is not in use.
    """
    if all(group is None or communicator.as_group(group).rank() == 0 for group in groups):
        logger.log(level, message, *args, stacklevel=keywords.pop("stacklevel", 1) + 1, **keywords)

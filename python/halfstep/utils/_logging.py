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
    """Calls `logger.log` on one rank only. Without a process group, it always logs.

    Args:
        rank: the rank of `group` that logs. -1 is the last.
        group: a process group, by default the world.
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
    """Calls `logger.log` once in each pipeline stage, on the rank that is first in all `groups`.

    Args:
        groups: the process groups that divide a stage, such as the tensor-parallel and the
            data-parallel one. None stands for a kind of parallelism that is not in use.
    """
    if all(group is None or communicator.as_group(group).rank() == 0 for group in groups):
        logger.log(level, message, *args, stacklevel=keywords.pop("stacklevel", 1) + 1, **keywords)

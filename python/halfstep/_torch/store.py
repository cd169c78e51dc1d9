"""A process group's key-value store, which reaches other ranks without their taking part."""

from typing import Any

import torch.distributed as dist


def store_of(group: "dist.ProcessGroup") -> Any:
    return dist.distributed_c10d._get_process_group_store(group)

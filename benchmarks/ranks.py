"""Runs a function on several gloo ranks of this machine."""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn


def run_on_ranks(job: Callable[[], object], ranks: int, threads: int = 1) -> None:
    """`job` must pickle. What it raises on any rank is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        spawn(_run, (f"{folder}/store", ranks, threads, job), nprocs=ranks)


def _run(rank: int, store: str, ranks: int, threads: int, job: Callable[[], object]) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(threads)
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    job()
    dist.barrier()
    dist.destroy_process_group()


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def say(text: str) -> None:
    if own_rank() == 0:
        print(text, flush=True)


def largest(value: float) -> float:
    """Of all ranks' values."""
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()

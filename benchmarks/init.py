"""Filling a model with normal values, beside torch.nn.init.normal_."""

import statistics

import torch

import halfstep

from .timing import time_interleaved
from .workloads import Workload


def time_init(workload: Workload, device: str, rounds: int) -> None:
    print(f"\nNormal initial values for {workload.title}, ms")
    for dtype in (torch.float32, torch.bfloat16):
        ours, theirs = _medians(workload, dtype, device, rounds)
        print(
            f"  {dtype}: halfstep.nn.normal_ {ours:.1f}, "
            f"torch.nn.init.normal_ {theirs:.1f} ({theirs / ours:.1f}x)"
        )


def _medians(workload: Workload, dtype: torch.dtype, device: str, rounds: int) -> list[float]:
    tensors = [torch.zeros(shape, dtype=dtype, device=device) for shape in workload.shapes]
    calls = {
        "ours": lambda: [halfstep.nn.normal_(t, 0.02, name=str(i)) for i, t in enumerate(tensors)],
        "theirs": lambda: [torch.nn.init.normal_(t, std=0.02) for t in tensors],
    }
    seconds = time_interleaved(calls, rounds, device, warmup=1)
    return [1e3 * statistics.median(values) for values in seconds.values()]

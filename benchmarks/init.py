"""Filling a model with normal values, beside torch.nn.init.normal_."""

import statistics

import torch

import halfstep

from .timing import ratios_to, time_interleaved
from .workloads import Workload


def time_init(workload: Workload, device: str, rounds: int) -> None:
    print(f"\nNormal initial values for {workload.title}, ms")
    for dtype in (torch.float32, torch.bfloat16):
        seconds = _time(workload, dtype, device, rounds)
        ours, theirs = (1e3 * statistics.median(values) for values in seconds.values())
        print(
            f"  {dtype}: halfstep.nn.normal_ {ours:.1f}, "
            f"torch.nn.init.normal_ {theirs:.1f} ({ratios_to('ours', seconds)['theirs']:.1f}x)"
        )


def _time(
    workload: Workload, dtype: torch.dtype, device: str, rounds: int
) -> dict[str, list[float]]:
    tensors = [torch.zeros(shape, dtype=dtype, device=device) for shape in workload.shapes]
    calls = {
        "ours": lambda: [halfstep.nn.normal_(t, 0.02, name=str(i)) for i, t in enumerate(tensors)],
        "theirs": lambda: [torch.nn.init.normal_(t, std=0.02) for t in tensors],
    }
    return time_interleaved(calls, rounds, device, warmup=1)

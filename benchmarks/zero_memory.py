"""Each rank's peak memory under ZeRO, as the kernel counts it."""

import gc
from pathlib import Path

import torch
import torch.distributed as dist

from halfstep import Zero

from .machine import find_in_file
from .ranks import largest, say
from .workloads import WORKLOADS, Workload
from .zero_contenders import HalfstepZero
from .zero_model import Model

# Makes malloc give freed tensors back, so that resident memory is memory in use.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(64 << 10)}
LAYOUT = "  {:>5}{:>7}{:>10}{:>18}{:>12}"
HEADER = LAYOUT.format("ranks", "stage", "peak", "of which buffers", "formula")


def _status_bytes(field: str) -> int:
    kibibytes = find_in_file("/proc/self/status", rf"{field}:\s*(\d+)")
    if kibibytes is None:
        raise RuntimeError(f"/proc/self/status has no {field}")
    return 1024 * int(kibibytes)


def _measure(workload: Workload, zero: Zero) -> tuple[int, int]:
    """The peak over the optimizer's set-up and three iterations, and its buffers."""

    def gradient(_: int, index: int) -> torch.Tensor:
        return torch.full(workload.shapes[index], 0.01, dtype=torch.bfloat16)

    gc.collect()
    before = _status_bytes("VmRSS")
    model = Model(workload, gradient)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    contender = HalfstepZero(model, zero)
    for _ in range(3):
        contender.iterate()
    return _status_bytes("VmHWM") - before, contender.optimizer.memory()["buffers"]


def measure_memory(workload: Workload, bucket_bytes: int) -> None:
    ranks = dist.get_world_size()
    _measure(WORKLOADS["tiny"], Zero(2))  # Loads the code, which is not to be counted.
    for stage, whole in ((1, 4), (2, 2)):
        measured = _measure(workload, Zero(stage, bucket_bytes=bucket_bytes))
        peak, buffers = (f"{largest(size) / workload.size:.2f}" for size in measured)
        say(LAYOUT.format(ranks, stage, peak, buffers, f"{whole + 14 / ranks:.2f}"))

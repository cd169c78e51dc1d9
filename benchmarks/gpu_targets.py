"""What a step on a GPU is held against: the card's copy bandwidth, and PyTorch's recipe."""

import statistics

import torch

from .timing import time_interleaved

COPY_BYTES = 2**31  # Far more than any cache.
COPIES = 8  # In one timing, so that the launch and the wait count for little.
TARGET_SHARE = 0.9
TARGET_SPEEDUP = 2.0


def copy_bandwidth(rounds: int) -> float:
    """Bytes a second, read and written, in a copy from the GPU's memory to itself."""
    source = torch.randn(COPY_BYTES // 4, device="cuda")
    target = torch.empty_like(source)

    def copy() -> None:
        for _ in range(COPIES):
            target.copy_(source)

    seconds = time_interleaved({"copy": copy}, rounds, "cuda")["copy"]
    return 2 * COPY_BYTES * COPIES / statistics.median(seconds)


def describe_targets(
    moved_bytes: int, step_seconds: float, recipe_seconds: float, copy_bandwidth: float
) -> str:
    bandwidth = moved_bytes / step_seconds
    share, speedup = bandwidth / copy_bandwidth, recipe_seconds / step_seconds

    def verdict(value: float, target: float) -> str:
        return "met" if value >= target else "MISSED"

    return (
        f"  halfstep moves {bandwidth / 1e9:.0f} GB/s and a copy {copy_bandwidth / 1e9:.0f} GB/s: "
        f"{share:.1%}. Target {TARGET_SHARE:.0%}: {verdict(share, TARGET_SHARE)}\n"
        f"  halfstep is {speedup:.2f}x as fast as the usual recipe. "
        f"Target {TARGET_SPEEDUP:.0f}x: {verdict(speedup, TARGET_SPEEDUP)}"
    )

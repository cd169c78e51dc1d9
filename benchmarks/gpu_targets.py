"""What a step on a GPU is held against: the card's copy bandwidth, and PyTorch's recipe."""

import statistics
from collections.abc import Callable

import torch

from .timing import ratios_to

COPY_BYTES = 2**31  # Far more than any cache.
COPIES = 8  # In one timing, so that the launch and the wait count for little.
COPIED_BYTES = 2 * COPY_BYTES * COPIES  # Read and written.
TARGET_SHARE = 0.9
TARGET_SPEEDUP = 2.0


def make_copy() -> Callable[[], None]:
    """A call that copies from the GPU's memory to itself, to be timed in the same rounds."""
    source = torch.randn(COPY_BYTES // 4, device="cuda")
    target = torch.empty_like(source)

    def copy() -> None:
        for _ in range(COPIES):
            target.copy_(source)

    return copy


def describe_targets(
    moved_bytes: int, step: list[float], recipe: list[float], copy: list[float]
) -> str:
    """Takes the seconds in each round."""
    bandwidth = moved_bytes / statistics.median(step)
    copy_bandwidth = COPIED_BYTES / statistics.median(copy)
    ratios = ratios_to("step", {"step": step, "recipe": recipe, "copy": copy})
    share, speedup = ratios["copy"] * moved_bytes / COPIED_BYTES, ratios["recipe"]

    def verdict(value: float, target: float) -> str:
        return "met" if value >= target else "MISSED"

    return (
        f"  halfstep moves {bandwidth / 1e9:.0f} GB/s and a copy {copy_bandwidth / 1e9:.0f} GB/s: "
        f"{share:.1%}. Target {TARGET_SHARE:.0%}: {verdict(share, TARGET_SHARE)}\n"
        f"  halfstep is {speedup:.2f}x as fast as the usual recipe. "
        f"Target {TARGET_SPEEDUP:.0f}x: {verdict(speedup, TARGET_SPEEDUP)}"
    )

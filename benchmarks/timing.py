"""Interleaved timing, so that a noisy neighbour or a hot processor slows all contenders alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key")
Result = TypeVar("Result")


def wait_for(device: str) -> None:
    if device != "cpu":
        torch.get_device_module(device).synchronize()


def time_interleaved(
    calls: Mapping[Key, Callable[[], object]], rounds: int, device: str, warmup: int = 2
) -> dict[Key, list[float]]:
    """Return each call's seconds in each round. The order changes from round to round."""
    seconds: dict[Key, list[float]] = {key: [] for key in calls}
    shuffler = random.Random(0)
    for _ in range(warmup + rounds):
        for key in shuffler.sample(list(calls), len(calls)):
            wait_for(device)
            start = time.perf_counter()
            calls[key]()
            wait_for(device)
            seconds[key].append(time.perf_counter() - start)
    return {key: values[warmup:] for key, values in seconds.items()}


def ratios_to(reference: Key, seconds: Mapping[Key, list[float]]) -> dict[Key, float]:
    """The median of each round's ratio. On a host that flips between a fast and a slow spell, two
    medians can fall in different spells, and their ratio would mean nothing."""
    return {
        key: statistics.median(a / b for a, b in zip(values, seconds[reference], strict=True))
        for key, values in seconds.items()
    }


def fastest(calls: list[Callable[[], Result]], device: str) -> Callable[[], Result]:
    """Of several ways to do one thing, the quickest on this machine."""
    seconds = time_interleaved(dict(enumerate(calls)), rounds=3, device=device, warmup=1)
    return calls[min(seconds, key=lambda index: statistics.median(seconds[index]))]

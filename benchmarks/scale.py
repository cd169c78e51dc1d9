"""How time and memory grow with the model. Each size gets a fresh process."""

import multiprocessing
import statistics
import time
from typing import NamedTuple

import torch

import halfstep

from . import machine
from .contenders import Halfstep
from .stream import Stream
from .timing import ratios_to
from .workloads import WORKLOADS, Workload, gpt2_shapes

BYTES_EACH = 14  # A bf16 weight, its gradient, the master's remainder and two moments.
# The host's speed drifts from one process to the next, so each also times the same stream.
STREAMED = 30_000_000
SIZES = [
    Workload("GPT 12M", gpt2_shapes(6, 256, vocabulary=28000, context=512)),
    WORKLOADS["gpt2"],
    Workload("GPT 400M", gpt2_shapes(28, 1024, vocabulary=50257, context=1024)),
    Workload("GPT 1.2B", gpt2_shapes(22, 2048, vocabulary=50257, context=1024)),
    *(Workload(f"{n:,} x 1,000", [(1000,)] * n) for n in (2000, 6000, 20000)),
    # Too short a tensor, and the time is all overhead.
    *(Workload(f"{n:,} x 16", [(16,)] * n) for n in (2000, 20000)),
]


class Figures(NamedTuple):
    start_seconds: float
    touch_seconds: float
    step_seconds: float
    to_stream: float
    peak_bytes: int


def _build(workload: Workload) -> tuple[Halfstep, float]:
    def filled(shape: tuple[int, ...], name: str) -> torch.Tensor:
        return halfstep.nn.normal_(torch.empty(shape, dtype=torch.bfloat16), 0.02, name=name)

    parameters = [filled(shape, "weight").requires_grad_() for shape in workload.shapes]
    for parameter in parameters:
        parameter.grad = filled(parameter.shape, "gradient")
    start = time.perf_counter()
    ours = Halfstep(parameters)
    ours.step()
    return ours, time.perf_counter() - start


def _measure(workload: Workload, rounds: int, threads: int) -> Figures:
    torch.set_num_threads(threads)
    _build(WORKLOADS["tiny"])  # Pages the libraries in, which is no cost of the model's.
    before = machine.process_bytes("VmRSS")
    ours, start_seconds = _build(workload)
    ours.step()
    peak = machine.process_bytes("VmHWM") - before
    start = time.perf_counter()
    stream = Stream(4 * STREAMED, 12 * STREAMED)  # It also empties the caches.
    # What the system takes to supply as much fresh memory as the state has.
    touch_seconds = (time.perf_counter() - start) * ours.state_bytes() / (16 * STREAMED)
    seconds: dict[str, list[float]] = {"step": [], "stream": []}
    # Not time_interleaved, which shuffles: each step must follow a stream.
    for _ in range(max(rounds, min(101, 4 * 10**9 // workload.size))):
        for call, times in zip((ours.step, stream.step), seconds.values(), strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    ours.checked_report()
    to_stream = ratios_to("stream", seconds)["step"] * STREAMED / workload.size
    return Figures(
        start_seconds, touch_seconds, statistics.median(seconds["step"]), to_stream, peak
    )


def time_sizes(rounds: int, threads: int, sizes: list[Workload] = SIZES) -> None:
    layout = "  {:<16}{:>10}{:>10}{:>10}{:>11}{:>21}{:>11}{:>16}"
    print("\nThe step in bf16 as the model grows")
    print(
        layout.format(
            "",
            "step, ms",
            "ns/param",
            "/ stream",
            "us/tensor",
            "build + 1st step, s",
            "paging, s",
            "peak / 14 B",
        )
    )
    for workload in sizes:
        arithmetic = BYTES_EACH * workload.size
        if arithmetic + 2e9 > machine.available_bytes("cpu"):
            print(f"  {workload.title} is left out: it takes {arithmetic / 1e9:.1f} GB.")
            continue
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            start, touch, step, to_stream, peak = pool.apply(_measure, (workload, rounds, threads))
        cells = (
            f"{1e3 * step:.2f}",
            f"{1e9 * step / workload.size:.3f}",
            f"{to_stream:.2f}",
            f"{1e6 * step / len(workload.shapes):.2f}",
            f"{start:.2f}",
            f"{touch:.2f}",
            f"{peak / arithmetic:.3f}",
        )
        print(layout.format(workload.title, *cells), flush=True)

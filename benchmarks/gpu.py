"""Time the step on a GPU beside a copy and PyTorch's recipes, and an iteration with offload."""

import argparse
import gc
import json
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import machine
from .compare import USUAL
from .contenders import Halfstep, TorchWithMasters
from .gpu_targets import COPY, EXACT, describe, judge
from .low_precision import FORMATS
from .offload import time_iterations
from .timing import ratios_to, wait_for
from .workloads import WORKLOADS, Workload, copy_parameters, random_parameters

CALLS = 3  # Between two events.
WARMUP_ROUNDS = 1


@dataclass(frozen=True)
class Contender:
    call: Callable[[], object]
    moved_bytes: int | None = None  # Read and written in a call.
    ours: Halfstep | None = None


class HostEvent:
    """Stands for a CUDA event in a rehearsal on the CPU."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1e3 * (end.seconds - self.seconds)


def record_event(device: str) -> Any:
    if device == "cpu":
        return HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def time_queued(
    calls: Mapping[str, Callable[[], object]], rounds: int, device: str
) -> dict[str, list[float]]:
    """Each call's seconds on the device in each round. Nothing here waits before the last."""
    events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(WARMUP_ROUNDS + rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            calls[name]()  # While the device works on this call, the host queues the timed ones.
            start = record_event(device)
            for _ in range(CALLS):
                calls[name]()
            events[name].append((start, record_event(device)))
    wait_for(device)
    return {
        name: [start.elapsed_time(end) / 1e3 / CALLS for start, end in pairs[WARMUP_ROUNDS:]]
        for name, pairs in events.items()
    }


def host_seconds(call: Callable[[], object], device: str) -> float:
    """How long the host takes to queue a call. Near the device's time, the host sets the pace."""
    samples = []
    for _ in range(3):
        wait_for(device)
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def figures_of(
    seconds: Mapping[str, list[float]], moved_bytes: Mapping[str, int | None]
) -> dict[str, dict[str, Any]]:
    """Each contender's figures. Every ratio is taken within a round."""
    rows: dict[str, dict[str, Any]] = {}
    for name, ratio in ratios_to(EXACT, seconds).items():
        median = statistics.median(seconds[name])
        row = rows[name] = {"ms": 1e3 * median, "rounds_ms": [1e3 * s for s in seconds[name]]}
        row.update(time_over_exact=ratio, speed_over_exact=ratios_to(name, seconds)[EXACT])
        if moved := moved_bytes[name]:
            row["gb_per_s"] = moved / median / 1e9
            if copied := moved_bytes.get(COPY):
                row["share_of_copy"] = ratios_to(name, seconds)[COPY] * moved / copied
    return rows


def of_halfstep(parameters: list[torch.Tensor], **keywords: Any) -> Contender:
    ours = Halfstep(parameters, **keywords)
    ours.step()  # The first step makes the state.
    read, rewritten = ours.traffic()
    return Contender(ours.step, read + 2 * rewritten, ours)


def recipes(parameters: list[torch.Tensor]) -> dict[str, Contender]:
    pytorch = TorchWithMasters(copy_parameters(parameters))
    source = torch.randn(sum(p.numel() for p in parameters), device=parameters[0].device)
    target = torch.empty_like(source)
    return {
        COPY: Contender(lambda: target.copy_(source), 2 * source.nbytes),
        USUAL: Contender(pytorch.usual_step),
        "PyTorch, tuned": Contender(pytorch.best_step),
    }


def formats(parameters: list[torch.Tensor]) -> dict[str, Contender]:
    return {
        name: of_halfstep(copy_parameters(parameters), **keywords)
        for name, keywords in FORMATS.items()
        if name != EXACT
    }


def fp16(parameters: list[torch.Tensor]) -> dict[str, Contender]:
    shapes, device = [tuple(p.shape) for p in parameters], parameters[0].device.type
    return {"fp16": of_halfstep(random_parameters(shapes, torch.float16, device))}


def compare(contenders: Mapping[str, Contender], rounds: int, device: str) -> dict[str, Any]:
    seconds = time_queued({name: each.call for name, each in contenders.items()}, rounds, device)
    rows = figures_of(seconds, {name: each.moved_bytes for name, each in contenders.items()})
    for name, each in contenders.items():
        rows[name]["host_ms"] = 1e3 * host_seconds(each.call, device)
        if each.ours is not None:
            phases = each.ours.phase_seconds(3)  # It also fails if any step was skipped.
            rows[name]["phases_ms"] = {phase: 1e3 * value for phase, value in phases.items()}
    return rows


def print_rows(rows: Mapping[str, Mapping[str, Any]]) -> None:
    layout = "  {:<26}{:>10}{:>20}{:>12}{:>8}{:>10}"
    print(layout.format("", "median ms", "range, ms", "/ halfstep", "GB/s", "host ms"))
    for name, row in rows.items():
        spread = f"{min(row['rounds_ms']):.2f} to {max(row['rounds_ms']):.2f}"
        bandwidth = f"{row['gb_per_s']:.0f}" if "gb_per_s" in row else "-"
        ratio, host = f"{row['time_over_exact']:.2f}x", f"{row['host_ms']:.2f}"
        print(layout.format(name, f"{row['ms']:.2f}", spread, ratio, bandwidth, host), flush=True)


def run(workload: Workload, device: str, rounds: int, path: Path | None) -> None:
    title = f"{workload.title} in bf16, {workload.size:,} parameters, on {machine.describe(device)}"
    print(title, flush=True)
    figures: dict[str, Any] = {"title": title, "device": device, "comparisons": {}, "targets": {}}
    parameters = random_parameters(workload.shapes, torch.bfloat16, device)
    exact = of_halfstep(parameters)
    for make in (recipes, formats, fp16):  # Together they would not fit in 80 GB.
        rows = compare({EXACT: exact, **make(parameters)}, rounds, device)
        print_rows(rows)
        figures["comparisons"][make.__name__] = rows
        if device == "cuda":
            figures["targets"].update(judge(rows))
        if path is not None:  # Saved each time, since a later kernel may fault.
            path.write_text(json.dumps(figures, indent=1))
        gc.collect()  # Optimizers hold reference cycles, and with them gigabytes.
        torch.cuda.empty_cache()
    if device == "cuda":
        print(f"The targets, which are set for an H100 at 1B:\n{describe(figures['targets'])}")
    if workload.gpt is not None:
        del exact, parameters
        gc.collect()
        figures["iteration_ms"] = time_iterations(workload.gpt, device, min(rounds, 5))
        if path is not None:
            path.write_text(json.dumps(figures, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="1b", help="default: 1b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--rounds", type=int, default=11, help="default: 11")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures there")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    torch.manual_seed(0)
    run(WORKLOADS[args.workload], args.device, args.rounds, args.json)


if __name__ == "__main__":
    main()

"""The whole step, timed for each contender in one interleaved run."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from .contenders import BareFusedAdamW, Halfstep, TorchWithMasters
from .flat import FlatDeepSpeed, FlatTorch, find_cpu_adam
from .stream import Stream
from .timing import ratios_to, time_interleaved
from .workloads import Workload, copy_parameters, random_parameters

USUAL = "PyTorch, usual recipe"


@dataclass(frozen=True)
class Row:
    step: Callable[[], None]
    state_bytes: Callable[[], int] | None = None


def peak_bytes(workload: Workload, device: str, brief: bool) -> int:
    """Weights, gradients and state of all contenders at once, in fp16, which takes the most."""
    ours, with_masters, bare, flat, stream, offloaded = 16, 20, 16, 18, 18, 4
    if brief:
        return workload.size * (ours + with_masters)
    if device == "cpu":
        return workload.size * (ours + with_masters + bare + 2 * flat + stream)
    return workload.size * (ours + with_masters + bare + offloaded)


def bandwidth_stream(ours: Halfstep) -> Stream:
    ours.step()  # The state may not exist before the first step.
    return Stream(*ours.traffic())


def make_rows(ours: Halfstep, device: str, brief: bool, deepspeed: bool) -> dict[str, Row]:
    pytorch = TorchWithMasters(copy_parameters(ours.parameters))
    rows = {
        "halfstep": Row(ours.step, ours.state_bytes),
        USUAL: Row(pytorch.usual_step, pytorch.state_bytes),
    }
    if pytorch.scale == 1 and not brief:
        # With no loss scale that pass only looks for overflow, and some trainers leave it out.
        unchecked_step = partial(pytorch.usual_step, unscale=False)
        rows["PyTorch, usual less the unscale"] = Row(unchecked_step, pytorch.state_bytes)
    rows["PyTorch, tuned"] = Row(pytorch.best_step, pytorch.state_bytes)
    if brief:
        return rows
    bare = BareFusedAdamW(ours.parameters)
    rows["PyTorch, bare AdamW on fp32"] = Row(bare.step, bare.state_bytes)
    if deepspeed and (adam := find_cpu_adam()) is not None:
        theirs = FlatDeepSpeed(adam, ours.parameters)
        rows["DeepSpeed, full step"] = Row(theirs.full_step, theirs.state_bytes)
        rows["DeepSpeed, bare Adam on fp32"] = Row(theirs.bare_step, theirs.moment_bytes)
    if device == "cpu":
        flat = FlatTorch(ours.parameters)
        rows["PyTorch, tuned, on flat buffers"] = Row(flat.full_step, flat.state_bytes)
        rows["in-place stream (memory bandwidth)"] = Row(bandwidth_stream(ours).step)
    else:
        offloaded = Halfstep(copy_parameters(ours.parameters), offload=True)
        rows["halfstep, state on the host"] = Row(offloaded.step, offloaded.state_bytes)
    return rows


def print_table(rows: dict[str, Row], seconds: dict[str, list[float]], size: int) -> None:
    layout = "  {:<32}{:>10}{:>19}{:>13}{:>15}"
    print(layout.format("", "median ms", "middle half, ms", "/ halfstep", "state B/param"))
    ratios = ratios_to("halfstep", seconds)
    for name, row in rows.items():
        low, median, high = statistics.quantiles(seconds[name], n=4, method="inclusive")
        spread = f"{1e3 * low:.2f} to {1e3 * high:.2f}"
        state = f"{row.state_bytes() / size:.1f}" if row.state_bytes else "-"
        print(layout.format(name, f"{1e3 * median:.2f}", spread, f"{ratios[name]:.2f}x", state))


def compare(
    workload: Workload, dtype: torch.dtype, device: str, rounds: int, brief: bool, deepspeed: bool
) -> dict[str, list[float]]:
    """Prints the table, and returns each contender's seconds in each round."""
    ours = Halfstep(random_parameters(workload.shapes, dtype, device))
    rows = make_rows(ours, device, brief, deepspeed and device == "cpu")
    calls = {name: row.step for name, row in rows.items()}
    seconds = time_interleaved(calls, rounds, device)
    print_table(rows, seconds, workload.size)
    ours.checked_report()
    if brief:
        return seconds
    phases = ours.phase_seconds(rounds)
    listed = ", ".join(f"{phase} {1e3 * value:.2f}" for phase, value in phases.items())
    print(f"  halfstep's phases, ms: {listed}")
    return seconds

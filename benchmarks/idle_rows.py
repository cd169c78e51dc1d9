"""The step's time while embedding rows get no gradient.

Their moments decay towards the subnormal numbers, on which many processors are far slower.
"""

import statistics

import torch

from .contenders import Halfstep
from .timing import ratios_to, time_interleaved
from .workloads import Shape, gradients_of, random_parameters

STEPS = 2000
WINDOW = 50


def time_idle_rows(shape: Shape, dtype: torch.dtype, device: str) -> None:
    normal, idle = (Halfstep(random_parameters([shape], dtype, device)) for _ in range(2))
    steps = {"normal": normal.step, "idle": idle.step}
    # These steps fill the moments, and show how the two differ by their place in memory alone.
    before = time_interleaved(steps, WINDOW, device)
    gradients_of(idle.parameters)[0].zero_()
    seconds = time_interleaved(steps, STEPS, device, warmup=0)
    for contender in (normal, idle):
        contender.checked_report()

    def slowdown(times: dict[str, list[float]], start: int) -> float:
        window = {name: values[start : start + WINDOW] for name, values in times.items()}
        return ratios_to("normal", window)["idle"]

    slowdowns = {start: slowdown(seconds, start) for start in range(0, STEPS, WINDOW)}
    worst = max(slowdowns, key=slowdowns.__getitem__)
    state = idle.optimizer.state[idle.parameters[0]]
    moments = torch.stack([state["exp_avg"], state["exp_avg_sq"]])
    zero_share = 1 - moments.count_nonzero().item() / moments.numel()

    print(f"  Zero gradient for {STEPS:,} steps on a {shape[0]} x {shape[1]} embedding:")
    print(
        f"    worst window (steps {worst + 1} to {worst + WINDOW}) {slowdowns[worst]:.2f}x the "
        f"normal step of {1e3 * statistics.median(seconds['normal']):.2f} ms; "
        f"median window {statistics.median(slowdowns.values()):.2f}x"
    )
    print(f"    {slowdown(before, 0):.2f}x beforehand; {zero_share:.0%} of moments end at zero")

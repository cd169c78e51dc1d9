"""What the spike guard and the run log add to a step."""

import statistics
import tempfile
from pathlib import Path

import torch

from .contenders import Halfstep
from .timing import ratios_to, time_interleaved
from .workloads import Workload, random_parameters

# The cost lies in a few steps, so a round is the mean of a period of the log's lines on tensors.
# That is three periods of the guard's tensor stats, near enough.
PERIOD = 100
ROUNDS = 3


def time_health(workload: Workload, device: str) -> None:
    """Each optimizer has tensors of its own, or each step would undo the other's hooks."""
    ours, theirs = (random_parameters(workload.shapes, torch.bfloat16, device) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        plain = Halfstep(theirs)
        watched = Halfstep(ours, skip_spikes=True, log_path=Path(folder, "run.jsonl"))

        def step_and_log() -> None:
            watched.step()
            watched.optimizer.log(loss=1.0)

        calls = {"plain": plain.step, "watched": step_and_log}
        steps = time_interleaved(calls, ROUNDS * PERIOD, device)
        watched.checked_report()
    seconds = {
        name: [statistics.fmean(values[i * PERIOD : (i + 1) * PERIOD]) for i in range(ROUNDS)]
        for name, values in steps.items()
    }
    without, with_both = (1e3 * statistics.median(values) for values in seconds.values())
    added = ratios_to("plain", seconds)["watched"] - 1
    print(
        f"\nThe spike guard and the run log, mean of {PERIOD} steps in bf16: {with_both:.2f} ms "
        f"with both, {without:.2f} ms without ({100 * added:+.1f} %)"
    )

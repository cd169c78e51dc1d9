"""What the spike guard and the run log add to a step."""

import statistics
import tempfile
from pathlib import Path

import torch

from .contenders import Halfstep
from .timing import time_interleaved
from .workloads import Workload, random_parameters

# Whole periods of both the guard's tensor stats and the log's lines on tensors, near enough.
STEPS = 200


def time_health(workload: Workload, device: str) -> None:
    """Means, since the cost lies in a few steps. Both optimizers step the same tensors."""
    parameters = random_parameters(workload.shapes, torch.bfloat16, device)
    with tempfile.TemporaryDirectory() as folder:
        plain = Halfstep(parameters)
        watched = Halfstep(parameters, skip_spikes=True, log_path=Path(folder, "run.jsonl"))

        def step_and_log() -> None:
            watched.step()
            watched.optimizer.log(loss=1.0)

        seconds = time_interleaved({"plain": plain.step, "watched": step_and_log}, STEPS, device)
        watched.checked_report()
    without, with_both = (1e3 * statistics.fmean(values) for values in seconds.values())
    print(
        f"\nThe spike guard and the run log, mean of {STEPS} steps in bf16: {with_both:.2f} ms "
        f"with both, {without:.2f} ms without ({100 * (with_both / without - 1):+.1f} %)"
    )

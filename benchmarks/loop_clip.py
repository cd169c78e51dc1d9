"""What it costs to leave torch's `clip_grad_norm_` in the loop, in place of `max_grad_norm`."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import halfstep

from .contenders import ADAMW, MAX_GRAD_NORM
from .ranks import run_on_ranks, say
from .timing import ratios_to, time_interleaved
from .workloads import Workload
from .zero_model import Model, RandomGradients


def _loop(model: Model, in_loop: bool, **options: Any) -> Callable[[], None]:
    limit = None if in_loop else MAX_GRAD_NORM
    optimizer = halfstep.AdamW(model, max_grad_norm=limit, **ADAMW, **options)
    parameters = list(model.parameters())

    def iterate() -> None:
        optimizer.backward(model())
        if in_loop:
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if dist.is_initialized():
            dist.barrier()
        if (report := optimizer.report) is None or report.skipped:
            raise RuntimeError("a step was skipped, so its time means nothing")

    return iterate


def _time(name: str, workload: Workload, rounds: int, dtype: torch.dtype, **options: Any) -> None:
    gradients = RandomGradients(workload, dtype)
    calls = {
        in_loop: _loop(Model(workload, gradients).to(dtype), in_loop, **options)
        for in_loop in (False, True)
    }
    seconds = time_interleaved(calls, rounds, "cpu")
    own, torchs = (1e3 * statistics.median(values) for values in seconds.values())
    say(f"  {name:<24}{own:>17.1f}{torchs:>20.1f}{ratios_to(False, seconds)[True]:>9.2f}x")


def _time_zero(workload: Workload, rounds: int) -> None:
    for stage in (1, 2):
        _time(f"bf16, zero={stage}, 2 ranks", workload, rounds, torch.bfloat16, zero=stage)


def time_loop_clip(workload: Workload, rounds: int) -> None:
    print("\nAn iteration whose backward only writes the gradients, by who clips")
    print(
        f"  {'':<24}{'max_grad_norm, ms':>17}{'clip_grad_norm_, ms':>20}{'ratio':>10}", flush=True
    )
    # The model hands out the same gradients at any scale, so this one keeps their norm over 1.
    _time("fp16", workload, rounds, torch.float16, loss_scale=2.0)
    run_on_ranks(partial(_time_zero, workload, rounds), 2)

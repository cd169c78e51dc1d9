"""Muon's whole step beside torch's Muon with fused AdamW, and on two ranks beside one."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import halfstep

from .contenders import MAX_GRAD_NORM
from .float32_products import NOTE, emulates_bf16, float32_products
from .ranks import own_rank, run_on_ranks, say
from .timing import ratios_to, time_interleaved
from .workloads import Workload, copy_parameters, gradients_of, random_parameters

EMBEDDINGS = 2  # A GPT's first tensors.


def _split(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    rest = parameters[EMBEDDINGS:]
    vectors = [p for p in rest if p.dim() != 2]
    return [p for p in rest if p.dim() == 2], parameters[:EMBEDDINGS] + vectors


def _vary(matrices: list[Tensor]) -> None:
    """No step may gain from having the last one's values, as by a kernel compiled for them."""
    for gradient in gradients_of(matrices):
        gradient[:16] *= 1.5


def _halfstep(parameters: list[Tensor], **keywords: Any) -> Callable[[], None]:
    matrices, others = _split(parameters)
    groups: Any = [{"params": matrices}, {"params": others, "rule": "adamw"}]
    optimizer = halfstep.Muon(groups, max_grad_norm=MAX_GRAD_NORM, **keywords)

    def step() -> None:
        _vary(matrices)
        optimizer.step()
        if (report := optimizer.report) is None or report.skipped:
            raise RuntimeError("a step was skipped, so its time means nothing")

    return step


def _torch(parameters: list[Tensor], in_float32: bool) -> Callable[[], None]:
    """With no masters and no clipping, which would each add to its time."""
    matrices, others = _split(parameters)
    optimizers = [torch.optim.Muon(matrices), torch.optim.AdamW(others, fused=True)]

    def step() -> None:
        _vary(matrices)
        with float32_products(in_float32):
            for optimizer in optimizers:
                optimizer.step()

    return step


def _show(seconds: dict[str, list[float]]) -> None:
    for name, ratio in ratios_to(next(iter(seconds)), seconds).items():
        say(f"  {name:<36}{1e3 * statistics.median(seconds[name]):>10.1f} ms{ratio:>9.2f}x")


def _time_ranks(workload: Workload, rounds: int) -> None:
    torch.manual_seed(0)
    parameters = random_parameters(workload.shapes, torch.bfloat16, "cpu")
    shared = _halfstep(parameters, parallel=halfstep.Parallel())
    alone = _halfstep(copy_parameters(parameters), parallel=False) if own_rank() == 0 else None

    def waited_for(step: Callable[[], None] | None) -> None:
        if step is not None:
            step()
        dist.barrier()

    steps = {"two replicas, a thread each": shared, "one process, one thread": alone}
    calls = {name: partial(waited_for, step) for name, step in steps.items()}
    _show(time_interleaved(calls, rounds, "cpu", warmup=1))


def time_muon(workload: Workload, device: str, rounds: int) -> None:
    if workload.gpt is None:
        return
    print("\nMuon for the hidden matrices and AdamW for the rest, one step in bf16", flush=True)
    parameters = random_parameters(workload.shapes, torch.bfloat16, device)
    calls = {"halfstep.Muon, with masters and a clip": _halfstep(parameters)}
    if hasattr(torch.optim, "Muon"):
        if in_float32 := emulates_bf16(device):
            print(NOTE)
        calls["torch's Muon and fused AdamW"] = _torch(copy_parameters(parameters), in_float32)
    _show(time_interleaved(calls, rounds, device, warmup=1))
    if device == "cpu":
        del calls, parameters
        run_on_ranks(partial(_time_ranks, workload, rounds), 2)

"""A whole training iteration of a GPT with a small batch, in time and in peak memory."""

import multiprocessing
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import halfstep

from . import machine
from .contenders import ADAMW, MAX_GRAD_NORM
from .float32_products import NOTE, emulates_bf16, float32_products
from .gpt import make_gpt
from .timing import ratios_to, time_interleaved
from .workloads import TINY_GPT, GptSize, Workload

BATCHES = {"cpu": (1, 256), "cuda": (4, 1024)}  # Sequences, and the most tokens in each.
AUTOCAST = "fp32, autocast, fused AdamW"


class WithHalfstep:
    def __init__(self, size: GptSize, device: str, **keywords: Any) -> None:
        self.model = make_gpt(size, torch.bfloat16, device)
        self.optimizer = halfstep.AdamW(
            self.model, max_grad_norm=MAX_GRAD_NORM, max_skipped_steps=1, **ADAMW, **keywords
        )

    def __call__(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(tokens)
        self.optimizer.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class WithAutocast:
    def __init__(self, size: GptSize, device: str) -> None:
        self.model = make_gpt(size, torch.float32, device)
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, fused=True, **ADAMW)

    def __call__(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss: Tensor = self.model(tokens)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


CONTENDERS: dict[str, Callable[[GptSize, str], WithHalfstep | WithAutocast]] = {
    AUTOCAST: WithAutocast,
    "bf16, halfstep": WithHalfstep,
    "bf16, halfstep, 8-bit, no master": partial(WithHalfstep, moments="8bit", master_weights=False),
}


def random_batch(size: GptSize, device: str) -> Tensor:
    sequences, length = BATCHES[device]
    return torch.randint(size.vocabulary, (sequences, min(length, size.context) + 1), device=device)


def _peak_bytes(name: str, size: GptSize, device: str, threads: int, in_float32: bool) -> int:
    torch.set_num_threads(threads)
    with float32_products(in_float32):
        # Pages the libraries in, which is no cost of the model's.
        CONTENDERS[name](TINY_GPT, device)(random_batch(TINY_GPT, device))
        is_gpu = device == "cuda"
        before = torch.cuda.memory_allocated() if is_gpu else machine.process_bytes("VmRSS")
        iterate = CONTENDERS[name](size, device)
        for _ in range(3):  # The first backward runs before there is any state.
            iterate(random_batch(size, device))
    peak = torch.cuda.max_memory_allocated() if is_gpu else machine.process_bytes("VmHWM")
    return peak - before


def time_iteration(workload: Workload, device: str, rounds: int, threads: int) -> None:
    if (size := workload.gpt) is None:
        print(f"\nNot timing a whole iteration: {workload.title} is no model.")
        return
    tokens = random_batch(size, device)
    sequences, length = tokens[:, 1:].shape
    print(
        f"\n{workload.title}, forward, backward, clipping and step on {sequences} x {length} "
        f"tokens, {rounds} rounds",
        flush=True,
    )
    if in_float32 := emulates_bf16(device):
        print(NOTE)
    peaks = {}
    for name in CONTENDERS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peaks[name] = pool.apply(_peak_bytes, (name, size, device, threads, in_float32))
    calls = {name: partial(build(size, device), tokens) for name, build in CONTENDERS.items()}
    with float32_products(in_float32):
        seconds = time_interleaved(calls, rounds, device)
    layout = "  {:<34}{:>10}{:>13}{:>10}{:>13}"
    print(layout.format("", "median ms", "/ first row", "peak MB", "/ first row"))
    for name, ratio in ratios_to(AUTOCAST, seconds).items():
        time = f"{1e3 * statistics.median(seconds[name]):.1f}", f"{ratio:.2f}x"
        memory = f"{peaks[name] / 1e6:,.0f}", f"{peaks[name] / max(1, peaks[AUTOCAST]):.2f}x"
        print(layout.format(name, *time, *memory))

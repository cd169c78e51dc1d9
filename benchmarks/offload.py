"""Offload: the step with its state in a file, and a whole iteration with and without overlap."""

import gc
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import halfstep
from halfstep import Offload

from .contenders import Halfstep
from .gpt import make_gpt
from .timing import ratios_to, time_interleaved, wait_for
from .workloads import GptSize, Workload, random_parameters

BLOCK = 32 * 2**20
IN_FILE = "halfstep, state in a file"
TOKENS = 8192  # In one batch on a GPU.
CHOICES: dict[str, bool | Offload] = {
    "state on the GPU": False,
    "offload": True,
    "gradients": Offload(gradients=True),
    "gradients and overlap": Offload(gradients=True, overlap=True),
}


def read_and_write(descriptor: int, size: int, buffer: memoryview) -> None:
    """Reads a file from start to end, and then writes it again. Nothing stays in the page cache."""
    for move in (os.preadv, os.pwritev):
        for offset in range(0, size, BLOCK):
            move(descriptor, [buffer[: size - offset]], offset)
    os.fdatasync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def time_state_in_file(workload: Workload, rounds: int, folder: Path) -> None:
    ours = Halfstep(
        random_parameters(workload.shapes, torch.bfloat16, "cpu"), offload=Offload(path=folder)
    )
    ours.step()
    size = ours.state_bytes() // mmap.PAGESIZE * mmap.PAGESIZE
    print(f"\nOne step in bf16 with {size / 1e9:.2f} GB of state in {folder}", flush=True)
    memory = mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(os.urandom(BLOCK))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        for offset in range(0, size, BLOCK):
            file.write(memory[: size - offset])
        file.flush()
        direct = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        calls: dict[str, Callable[[], object]] = {
            IN_FILE: ours.step,
            "read and write, direct": partial(read_and_write, direct, size, memoryview(memory)),
            "read and write, buffered": partial(
                read_and_write, file.fileno(), size, memoryview(memory)
            ),
        }
        seconds = time_interleaved(calls, rounds, "cpu")
        os.close(direct)
    for name, ratio in ratios_to(IN_FILE, seconds).items():
        median = statistics.median(seconds[name])
        print(f"  {name:<28}{1e3 * median:>9.0f} ms{2e-9 * size / median:>7.2f} GB/s{ratio:>8.2f}x")
    ours.checked_report()


def iteration_seconds(size: GptSize, offload: bool | Offload, device: str, rounds: int) -> float:
    """The mean over `rounds` iterations in a row, since an overlap reaches into the next one."""
    model = make_gpt(size, torch.bfloat16, device)
    optimizer = halfstep.AdamW(model, lr=1e-5, max_grad_norm=1.0, offload=offload)
    rows = max(TOKENS // size.context, 1) if device == "cuda" and size.width > 64 else 1
    tokens = torch.randint(size.vocabulary, (rows, size.context + 1), device=device)

    def train(iterations: int) -> float:
        start = time.perf_counter()
        for _ in range(iterations):
            optimizer.backward(model(tokens))
            optimizer.step()
            optimizer.zero_grad()
        optimizer.wait()
        wait_for(device)
        return (time.perf_counter() - start) / iterations

    train(2)  # The first step makes the state, and the second learns the order of forward.
    return train(rounds)


def time_iterations(size: GptSize, device: str, rounds: int) -> dict[str, float]:
    """Milliseconds for forward, backward and the step. The choices would not fit all at once."""
    print("A whole iteration", flush=True)
    found = {}
    for name, offload in CHOICES.items():
        found[name] = 1e3 * iteration_seconds(size, offload, device, rounds)
        print(f"  {name:<26}{found[name]:>10.2f} ms", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    return found

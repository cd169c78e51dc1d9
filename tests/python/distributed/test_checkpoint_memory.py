"""Saving and loading make no second copy of the state."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import halfstep
from helpers import BF16
from peak_memory import peak
from ranks import CPU, on_ranks, rank, world_size

SIZE = 16_000_000


def growth_of_peak(size, folder):
    """In shares of the rank's part of the checkpoint."""
    p = torch.nn.Parameter(torch.ones(size, dtype=BF16))
    p.grad = torch.ones_like(p)
    opt = halfstep.AdamW([p], zero=int(world_size() > 1))
    opt.step()
    calls = {
        "save": lambda: halfstep.save(folder, opt),
        "load": lambda: halfstep.load(folder, opt),
        "background": lambda: halfstep.save(folder, opt, wait=False).wait(),
    }
    growth = {}
    for name, call in calls.items():
        before = peak()
        call()
        growth[name] = (peak() - before) / (12 * size / world_size())
    return growth


@pytest.mark.skipif(
    "VmHWM" not in Path("/proc/self/status").read_text(),
    reason="this kernel does not report peak memory",
)
@pytest.mark.parametrize("size", [1, 2])
@on_ranks(lambda size, **_: size, CPU)
def test_only_a_background_save_copies_the_state(tmp_path, size):
    growth_of_peak(10_000, tmp_path)  # Brings in code, which is not what is measured.
    growth = growth_of_peak(SIZE, tmp_path)
    dist.barrier()
    if rank() == 0:
        shutil.rmtree(tmp_path)
    # One moment alone is a third.
    assert growth["save"] < 0.15
    assert growth["load"] < 0.15
    assert 0.5 < growth["background"] < 1.15

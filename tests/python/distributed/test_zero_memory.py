"""The peak of each rank's resident memory, from building the model to the second step."""

import ctypes
from pathlib import Path

import torch
from torch import nn

import halfstep
from helpers import BF16
from peak_memory import peak
from ranks import CPU, on_ranks, world_size
from sharded import STAGES

# Large enough for a few huge pages more or less to be well under 5 %.
TENSORS, SIZE = 96, 1 << 17
BUCKET = 1 << 18
# Three buckets leave and three arrive, while backward fills one and holds what it is made of.
BUCKETS = 8 * BUCKET
M_MMAP_THRESHOLD = -3


def train(stage, tensors):
    model = nn.ParameterList(torch.ones(SIZE, dtype=BF16) for _ in range(tensors))
    opt = halfstep.AdamW(model, zero=halfstep.Zero(stage, bucket_bytes=BUCKET), max_grad_norm=1.0)
    for _ in range(2):
        sum(p[0] for p in model).backward()
        opt.step()
        opt.zero_grad()
    opt.state_dict()


@on_ranks(4, CPU)
def test_peak_bytes_per_parameter():
    size = world_size()
    # Otherwise glibc keeps what was freed, and the second run would hide in the first one's.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    train(2, tensors=4)  # Brings in code and threads, which are not what is measured.
    for stage in STAGES:
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
        before = peak()
        train(stage, TENSORS)
        used = peak() - before
        allowed = ((4 if stage == 1 else 2) + 14 / size) * TENSORS * SIZE
        print(
            f"stage {stage} on {size} ranks: {used / (TENSORS * SIZE):.2f} bytes a parameter",
            flush=True,
        )
        assert 0.9 * allowed <= used <= 1.05 * allowed + BUCKETS

"""Prints by how many bytes per parameter each call raises this process's peak memory."""

import json
import sys
from pathlib import Path

import torch

import halfstep

TENSORS, SIZE = 4, 5_000_000


def peak():
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def measure(size, path):
    params = [torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16)) for _ in range(TENSORS)]
    for p in params:
        p.grad = torch.ones_like(p)
    growth = {}

    def record(name, call):
        before = peak()
        result = call()
        growth[name] = (peak() - before) / (TENSORS * size)
        return result

    # Nothing large is freed along the way, so no call can hide under an earlier peak.
    opt = record("build", lambda: halfstep.AdamW(params, max_grad_norm=1.0))
    record("first_step", opt.step)
    record("later_steps", lambda: [opt.step() for _ in range(3)])
    params[0].grad[0] = torch.nan
    record("skipped_step", opt.step)
    record("refresh_masters", opt.refresh_masters)
    saved = record("state_dict", opt.state_dict)
    record("save", lambda: torch.save(saved, path))
    record("load_state_dict", lambda: halfstep.AdamW(params).load_state_dict(saved))
    return growth


if __name__ == "__main__":
    measure(100_000, sys.argv[1])  # Brings in code and threads, which are not what is measured.
    print(json.dumps(measure(SIZE, sys.argv[1])))

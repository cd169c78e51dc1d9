"""Takes 100,000 steps, and prints what this process holds after each tenth of them."""

import ctypes
import gc
import json
import logging
import os
import sys
from pathlib import Path

import torch

import halfstep

STEPS, SAMPLES = 100_000, 10


class Heap(ctypes.Structure):
    """glibc's mallinfo2. Unlike the resident size, it shows a leak that fills a hole."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def held():
    gc.collect()
    sys._clear_type_cache()  # It keeps names alive, and takes long to fill.
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Heap
    heap = mallinfo2()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident": pages * os.sysconf("SC_PAGE_SIZE"),
        "heap": heap.allocated + heap.mapped,
        "python_blocks": sys.getallocatedblocks(),
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(os.listdir("/proc/self/fd")),
    }


def run(folder):
    model = torch.nn.Linear(4, 2).half()
    opt = halfstep.AdamW(
        model,
        max_grad_norm=1.0,
        loss_scale=halfstep.DynamicLossScale(init_scale=256, growth_interval=40, max_scale=256),
        skip_spikes=True,
        log_path=folder / "run.jsonl",
    )
    inputs, zero = torch.full((4,), 0.5, dtype=torch.float16), torch.zeros(())
    skips = {"spike": 0, "non_finite": 0}
    for step in range(1, STEPS + 1):
        factor = {250: torch.inf, 500: 20.0}.get(step % 1000, 1.0)
        # Autograd takes most of the time, so most steps use the gradients again.
        if step % 50 < 2:
            opt.zero_grad()
            opt.backward(model(inputs).float().sum() * factor)
        else:
            opt.scale_loss(zero)
        opt.step()
        if step % 10 == 0:
            opt.log(factor=factor)
            if reason := opt.report.reason:
                skips[reason] += 1
        if step % 2500 == 0:
            started = halfstep.save(folder / "saved", opt, model, wait=step % 5000 == 0)
            if started is not None:
                started.wait()
            halfstep.load(folder / "saved", opt, model)
            opt.load_state_dict(opt.state_dict())
        if step % (STEPS // SAMPLES) == 0:
            print(json.dumps(held()), flush=True)
    print(json.dumps({"steps": opt.report.step, **skips}), flush=True)


if __name__ == "__main__":
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    gc.freeze()  # Spares each collection a walk over all of torch.
    run(Path(sys.argv[1]))
    os._exit(0)  # What is frozen would be reported as leaked.

"""Time halfstep's ZeRO beside DeepSpeed's and PyTorch's, on ranks of this machine.

peers     all of an iteration but the model's own compute, and whether the weights agree
torch     the same without DeepSpeed; it runs only when named
options   the same for reduce_scatter and overlap_gather
overlap   how much of the traffic is hidden, on a simulated slow link
memory    peak bytes a parameter, on 2 and 4 ranks
tune      each of the other libraries with one setting changed; it is slow, and runs only when named
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

from halfstep import Zero

from . import machine, zero_memory
from .ranks import run_on_ranks
from .workloads import WORKLOADS
from .zero_overlap import time_overlap
from .zero_speed import time_baselines, time_options, tune_baselines

RANKS = 2
# What each part takes at its peak, on all ranks together.
BYTES_PER_PARAMETER = {
    "peers": 140,
    "torch": 80,
    "options": 75,
    "overlap": 75,
    "memory": 36,
    "tune": 90,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.zero",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, default = parser.add_argument, "default: %(default)s"
    usual = [part for part in BYTES_PER_PARAMETER if part not in ("torch", "tune")]
    add("--parts", nargs="+", choices=BYTES_PER_PARAMETER, default=usual, metavar="PART")
    add("--workload", choices=WORKLOADS, default="gpt2", help=default)
    add("--rounds", type=int, default=9, help=default)
    add("--bucket-bytes", type=int, default=Zero(1).bucket_bytes, help=f"halfstep's; {default}")
    add("--gigabits", type=float, default=1, help=f"a second, on the slow link; {default}")
    add("--block-ms", type=float, default=40, help=f"a block's forward beside it; {default}")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error(f"--rounds must be at least 2, not {args.rounds}")
    if not (args.bucket_bytes > 0 and args.gigabits > 0 and args.block_ms >= 0):
        parser.error("--bucket-bytes and --gigabits must be positive, and --block-ms not negative")
    if {"peers", "tune"} & set(args.parts) and not importlib.util.find_spec("deepspeed"):
        parser.error(
            "DeepSpeed is missing. Use make bench-zero, or leave peers and tune out of --parts"
        )
    return args


def run_part(part: str, args: argparse.Namespace) -> None:
    workload = WORKLOADS[args.workload]
    if part == "memory":
        print(f"\nPeak bytes a parameter, on the fullest rank\n{zero_memory.HEADER}", flush=True)
        with mock.patch.dict(os.environ, zero_memory.ENVIRONMENT):
            for ranks in (2, 4):
                run_on_ranks(
                    partial(zero_memory.measure_memory, workload, args.bucket_bytes), ranks
                )
        return
    common = (workload, args.rounds, args.bucket_bytes)
    title = "An iteration, less the model's compute"
    jobs: dict[str, tuple[str, Callable[[], None]]] = {
        "peers": (title, partial(time_baselines, *common, with_deepspeed=True)),
        "torch": (title, partial(time_baselines, *common, with_deepspeed=False)),
        "options": ("halfstep's options, less the model's compute", partial(time_options, *common)),
        "overlap": (
            f"Stage 2 at {args.gigabits:g} Gbit/s, with {args.block_ms:g} ms a block in forward",
            partial(time_overlap, *common, args.gigabits, args.block_ms / 1e3),
        ),
        "tune": (
            "Other libraries with one setting changed",
            partial(tune_baselines, workload, args.rounds),
        ),
    }
    title, job = jobs[part]
    print(f"\n{title}: {RANKS} ranks (gloo), {args.rounds} rounds", flush=True)
    run_on_ranks(job, RANKS)


def main() -> int:
    args = parse_arguments()
    workload = WORKLOADS[args.workload]
    needed = workload.size * max(BYTES_PER_PARAMETER[part] for part in args.parts)
    if needed > (available := machine.available_bytes("cpu")):
        print(
            f"Not timing {workload.title}: that takes {needed / 1e9:.1f} GB of memory, and "
            f'{available / 1e9:.1f} GB is free. Try make bench-zero ARGS="--workload small".'
        )
        return 1
    torch.set_num_threads(1)
    print(machine.describe("cpu"))
    print(
        f"{workload.title} in bf16 with clipping: {workload.size:,} parameters, "
        f"buckets of {args.bucket_bytes:,} bytes"
    )
    for part in args.parts:
        run_part(part, args)
    return 0


if __name__ == "__main__":
    sys.exit(main())

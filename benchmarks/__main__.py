"""Time halfstep's whole step beside PyTorch's and beside the memory limit."""

import argparse
import gc
import sys

import torch

import halfstep

from . import machine
from .compare import compare, peak_bytes
from .health import time_health
from .idle_rows import time_idle_rows
from .init import time_init
from .lean import compare_formats
from .replicas import time_replica_check
from .workloads import WORKLOADS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2", help="default: gpt2")
    parser.add_argument("--dtype", choices=DTYPES, help="default: both")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument("--rounds", type=int, help="default: 21, or 5 with --brief")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--brief", action="store_true", help="only halfstep and PyTorch's recipes")
    parser.add_argument("--formats", action="store_true", help="only the lean formats")
    parser.add_argument("--health", action="store_true", help="only the spike guard and the log")
    parser.add_argument("--init", action="store_true", help="only the normal initial values")
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 5 if args.brief else 21
    if args.rounds < 2:
        parser.error(f"--rounds must be at least 2, not {args.rounds}")
    if args.threads < 1:
        parser.error(f"--threads must be at least 1, not {args.threads}")
    if args.device == "cuda" and not (torch.cuda.is_available() and halfstep.backends()["cuda"]):
        parser.error("--device cuda needs a GPU, and PyTorch and halfstep built with CUDA")
    return args


def main() -> int:
    args = parse_arguments()
    workload = WORKLOADS[args.workload]
    needed = peak_bytes(workload, args.device, args.brief)
    available = machine.available_bytes(args.device)
    if needed > available:
        print(
            f"Not timing {workload.title}: that takes {needed / 1e9:.1f} GB of memory, and "
            f'{available / 1e9:.1f} GB is free. Try make bench ARGS="--workload many-small".'
        )
        # The brief form is the last part of the example, which has done its job by then.
        return 0 if args.brief else 1

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(machine.describe(args.device))
    if args.formats:
        compare_formats(workload, args.device, args.rounds)
        return 0
    if args.health:
        time_health(workload, args.device)
        return 0
    if args.init:
        time_init(workload, args.device, min(args.rounds, 5))
        return 0
    for dtype in [args.dtype] if args.dtype else DTYPES:
        print(
            f"\n{workload.title} in {dtype}, one optimizer step: {len(workload.shapes)} tensors, "
            f"{workload.size:,} parameters, {args.rounds} rounds",
            flush=True,
        )
        compare(workload, DTYPES[dtype], args.device, args.rounds, args.brief)
        gc.collect()  # Optimizers hold reference cycles, and with them gigabytes.
        if args.device == "cuda":
            torch.cuda.empty_cache()
        elif not args.brief:
            time_idle_rows(workload.embedding, DTYPES[dtype], args.device)
    if args.dtype != "fp16" and not args.brief:
        compare_formats(workload, args.device, args.rounds)
        gc.collect()
        time_health(workload, args.device)
        gc.collect()
        time_init(workload, args.device, min(args.rounds, 5))
    if args.device == "cpu" and not args.brief:
        time_replica_check(workload, args.rounds, args.threads)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Time halfstep's whole step beside PyTorch's, DeepSpeed's and memory bandwidth."""

import argparse
import gc
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import halfstep

from . import machine
from .chart import chart
from .compare import compare, peak_bytes
from .ema import time_ema
from .health import time_health
from .idle_rows import time_idle_rows
from .import_time import time_import
from .init import time_init
from .iteration import time_iteration
from .loop_clip import time_loop_clip
from .low_precision import compare_formats
from .muon import time_muon
from .offload import time_state_in_file
from .replicas import time_replica_check
from .scale import time_sizes
from .workloads import WORKLOADS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PARTS = (
    "step",
    "iteration",
    "idle",
    "formats",
    "muon",
    "ema",
    "disk",
    "health",
    "init",
    "replicas",
    "clip",
    "import",
    "scale",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2", help="default: gpt2")
    parser.add_argument("--dtype", choices=DTYPES, help="default: both")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument("--rounds", type=int, help="default: 21, or 5 with --brief")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--brief", action="store_true", help="only halfstep and PyTorch's recipes")
    parser.add_argument("--formats", action="store_true", help="the same as --only formats")
    parser.add_argument(
        "--only", choices=PARTS, nargs="+", help="default: all but scale (bf16, CPU)"
    )
    parser.add_argument("--deepspeed", action="store_true", help="time DeepSpeedCPUAdam too")
    parser.add_argument("--folder", type=Path, default="build", help="for disk. Default: build")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the first table there")
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 5 if args.brief else 21
    if args.rounds < 2:
        parser.error(f"--rounds must be at least 2, not {args.rounds}")
    if args.threads < 1:
        parser.error(f"--threads must be at least 1, not {args.threads}")
    if args.device == "cuda" and not (torch.cuda.is_available() and halfstep.backends()["cuda"]):
        parser.error("--device cuda needs a GPU, and PyTorch and halfstep built with CUDA")
    if args.only is None:
        args.only = ["formats"] if args.formats else ["step"] if args.brief else usual_parts(args)
    return args


def usual_parts(args: argparse.Namespace) -> list[str]:
    in_bf16 = (
        [] if args.dtype == "fp16" else ["iteration", "formats", "muon", "ema", "health", "init"]
    )
    return [
        "step",
        *in_bf16,
        *(["idle", "disk", "replicas", "clip", "import"] if args.device == "cpu" else []),
    ]


def release_memory(device: str) -> None:
    gc.collect()  # Optimizers hold reference cycles, and with them gigabytes.
    if device == "cuda":
        torch.cuda.empty_cache()


def time_steps(args: argparse.Namespace, dtypes: list[str]) -> None:
    workload = WORKLOADS[args.workload]
    for dtype in dtypes:
        title = f"{workload.title} in {dtype}, one optimizer step"
        print(
            f"\n{title}: {len(workload.shapes)} tensors, {workload.size:,} parameters, "
            f"{args.rounds} rounds",
            flush=True,
        )
        seconds = compare(
            workload, DTYPES[dtype], args.device, args.rounds, args.brief, args.deepspeed
        )
        if args.chart and dtype == dtypes[0]:
            args.chart.parent.mkdir(parents=True, exist_ok=True)
            args.chart.write_text(chart(title, machine.describe(args.device), seconds))
            print(f"  Drew {args.chart}")
        release_memory(args.device)


def main() -> int:
    args = parse_arguments()
    workload = WORKLOADS[args.workload]
    needed = peak_bytes(workload, args.device, args.brief)
    available = machine.available_bytes(args.device)
    if needed > available and args.only != ["scale"]:
        print(
            f"Not timing {workload.title}: that takes {needed / 1e9:.1f} GB of memory, and "
            f'{available / 1e9:.1f} GB is free. Try make bench ARGS="--workload many-small".'
        )
        # The brief form is the last part of the example, which has done its job by then.
        return 0 if args.brief else 1

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(machine.describe(args.device))
    dtypes, device, rounds = [args.dtype] if args.dtype else list(DTYPES), args.device, args.rounds

    def time_idle() -> None:
        for dtype in dtypes:
            print(f"\nIdle rows in {dtype}")
            time_idle_rows(workload.embedding, DTYPES[dtype], device)

    parts: dict[str, Callable[[], object]] = {
        "step": lambda: time_steps(args, dtypes),
        "iteration": lambda: time_iteration(workload, device, min(rounds, 11), args.threads),
        "idle": time_idle,
        "formats": lambda: compare_formats(workload, device, rounds),
        "muon": lambda: time_muon(workload, device, min(rounds, 7)),
        "ema": lambda: time_ema(workload, device, rounds),
        "disk": lambda: time_state_in_file(workload, min(rounds, 7), args.folder),
        "health": lambda: time_health(workload, device),
        "init": lambda: time_init(workload, device, min(rounds, 5)),
        "replicas": lambda: time_replica_check(workload, rounds, args.threads),
        "clip": lambda: time_loop_clip(workload, rounds),
        "import": lambda: time_import(min(rounds, 3)),
        "scale": lambda: time_sizes(rounds, args.threads),
    }
    for name in args.only:
        parts[name]()
        release_memory(device)
    return 0


if __name__ == "__main__":
    sys.exit(main())

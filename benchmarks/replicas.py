"""Time `check_replicas` beside one optimizer step, on two ranks that each hold the whole model."""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import halfstep

from . import machine
from .contenders import ADAMW, MAX_GRAD_NORM
from .ranks import run_on_ranks
from .timing import ratios_to, time_interleaved
from .workloads import WORKLOADS, Workload, random_parameters

RANKS = 2
BYTES_PER_PARAMETER = 16  # bf16 weight and gradient, master remainder, moments, and some room.


def _time_on_rank(workload: Workload, rounds: int) -> None:
    torch.manual_seed(0)
    tensors = random_parameters(workload.shapes, torch.bfloat16, "cpu")
    model = torch.nn.ParameterList(tensors)
    for parameter, tensor in zip(model, tensors, strict=True):
        parameter.grad = tensor.grad
    # With no averaging, the step is as cheap as a step on two ranks can be.
    opt = halfstep.AdamW(model, max_grad_norm=MAX_GRAD_NORM, parallel=halfstep.Parallel(), **ADAMW)
    opt.step()

    calls: dict[str, Callable[[], object]] = {
        "step": opt.step,
        "check_replicas(opt)": lambda: halfstep.check_replicas(opt),
        "check_replicas(model)": lambda: halfstep.check_replicas(model),
    }
    seconds = time_interleaved(calls, rounds, "cpu")
    if mismatches := halfstep.check_replicas(opt):
        raise RuntimeError(f"the replicas drifted apart: {mismatches}")
    if opt.report is None or opt.report.skipped:
        raise RuntimeError(f"skipped steps cannot be timed: {opt.report}")
    if dist.get_rank() == 0:
        for name, ratio in ratios_to("step", seconds).items():
            median = statistics.median(seconds[name])
            print(f"  {name:24}{1e3 * median:9.2f} ms{ratio:7.2f}x", flush=True)


def time_replica_check(workload: Workload, rounds: int, threads: int) -> bool:
    """The ranks share `threads`. Returns whether there was enough memory."""
    needed = RANKS * BYTES_PER_PARAMETER * workload.size
    if needed > machine.available_bytes("cpu"):
        print(f"\nNot timing the replica check: that takes {needed / 1e9:.1f} GB of memory.")
        return False
    each = max(1, threads // RANKS)
    print(
        f"\n{workload.title} in bf16, the replica check on {RANKS} ranks (gloo): "
        f"{each} thread(s) each, medians of {rounds} rounds",
        flush=True,
    )
    run_on_ranks(partial(_time_on_rank, workload, rounds), RANKS, each)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2", help="default: gpt2")
    parser.add_argument("--rounds", type=int, default=21, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of all ranks")
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    print(machine.describe("cpu"))
    return 0 if time_replica_check(WORKLOADS[args.workload], args.rounds, args.threads) else 1


if __name__ == "__main__":
    sys.exit(main())

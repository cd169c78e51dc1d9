"""Time DeepSpeed's and Megatron's steps with and without `halfstep.patch`, on the CPU.

The patched phases are all that comes before the inner optimizer's step: the overflow check, the
norm, widening, unscaling and clipping.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

import halfstep

from . import machine
from .patch_contenders import Contender, Fp16Optimizer, Megatron, Zero2
from .ranks import largest, run_on_ranks, say
from .timing import ratios_to, time_interleaved
from .workloads import WORKLOADS, Workload

BYTES_PER_PARAMETER = 80  # Both twins on all ranks, and the patched library's copies.


@dataclass(frozen=True)
class Kind:
    title: str
    ranks: int
    build: Callable[[Workload], Contender]


KINDS = {
    "fp16": Kind("DeepSpeed FP16_Optimizer, fp16", 1, Fp16Optimizer),
    "megatron": Kind("Megatron, fp16", 1, partial(Megatron, dtype=torch.float16)),
    "megatron-bf16": Kind(
        "Megatron, bf16 with fp32 main_grad", 1, partial(Megatron, dtype=torch.bfloat16)
    ),
    "zero": Kind("DeepSpeed ZeRO-2, bf16, 2 ranks", 2, Zero2),
}


class Timed:
    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.phases: list[float] = []
        self.steps: list[float] = []
        self.norm = self._inner_began = 0.0
        contender.optimizer.optimizer.register_step_pre_hook(self._note_inner_step)

    def _note_inner_step(self, *_: object) -> None:
        self._inner_began = time.perf_counter()

    def __call__(self) -> None:
        self.contender.backward()
        dist.barrier()
        start = time.perf_counter()
        norm = self.contender.step()
        end = time.perf_counter()
        if norm is None:
            raise RuntimeError("skipped steps cannot be timed")
        self.norm = norm
        self.phases.append(largest(self._inner_began - start))
        self.steps.append(largest(end - start))


def _time_kind(kind: Kind, workload: Workload, rounds: int) -> None:
    plain, patched = Timed(kind.build(workload)), Timed(kind.build(workload))
    if not halfstep.patch(patched.contender.optimizer):
        raise RuntimeError(f"{kind.title} was not patched")
    time_interleaved({"plain": plain, "patched": patched}, rounds, "cpu")
    cells = []
    for pair in ((plain.phases, patched.phases), (plain.steps, patched.steps)):
        seconds = {"plain": pair[0][-rounds:], "patched": pair[1][-rounds:]}
        cells += [f"{1e3 * statistics.median(values):,.1f}" for values in seconds.values()]
        cells.append(f"{ratios_to('patched', seconds)['plain']:.2f}x")
    apart = abs(plain.norm / patched.norm - 1)
    say(f"| {' | '.join([kind.title, *cells])} | {100 * apart:.2f} % |")


def _time_kinds(kinds: list[Kind], workload: Workload, rounds: int) -> None:
    for kind in kinds:
        _time_kind(kind, workload, rounds)
        gc.collect()  # A patched optimizer refers to itself.


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.patch", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2", help="default: gpt2")
    parser.add_argument("--kinds", choices=KINDS, nargs="+", default=KINDS, help="default: all")
    parser.add_argument("--rounds", type=int, default=11, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of all ranks")
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    workload = WORKLOADS[args.workload]
    if (needed := BYTES_PER_PARAMETER * workload.size) > machine.available_bytes("cpu"):
        parser.error(f"{workload.title} needs {needed / 1e9:.0f} GB of free memory")

    torch.set_num_threads(args.threads)
    print(f"{machine.describe('cpu')}\n{workload.title}, medians of {args.rounds} rounds in ms\n")
    print("| | Phases | Patched | Gain | Whole step | Patched | Gain | Norms apart |")
    print("| --- " * 8 + "|", flush=True)
    for ranks in sorted({KINDS[name].ranks for name in args.kinds}):
        kinds = [KINDS[name] for name in args.kinds if KINDS[name].ranks == ranks]
        job = partial(_time_kinds, kinds, workload, args.rounds)
        run_on_ranks(job, ranks, max(1, args.threads // ranks))
    return 0


if __name__ == "__main__":
    sys.exit(main())

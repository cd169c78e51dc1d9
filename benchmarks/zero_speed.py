"""All of an iteration but the model's own compute, beside other libraries."""

import gc
import statistics
from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist

from halfstep import Zero

from .ranks import largest, say
from .timing import ratios_to, time_interleaved
from .workloads import Workload
from .zero_contenders import BASELINES, Contender, DeepSpeedZero, HalfstepZero, import_deepspeed
from .zero_model import Model, RandomGradients

ALONE = "the model alone"
# Baselines round the mean gradient to bf16, which gives about 0.1 %. Not clipping gives 45 %.
TOLERANCE = 0.02


def _iterate_together(contender: Contender) -> None:
    contender.iterate()
    contender.wait()
    dist.barrier()


@torch.no_grad()
def distance(model: Model, reference: Model, start: Model) -> float:
    """From `reference`, as a share of how far that has moved. It is the worst rank's."""
    apart = moved = 0.0
    for own, goal, first in zip(*(m.parameters() for m in (model, reference, start)), strict=True):
        apart += (own - goal).abs_().sum(dtype=torch.float32).item()
        moved += (goal - first).abs_().sum(dtype=torch.float32).item()
    return largest(torch.tensor(apart / moved).nan_to_num(torch.inf).item())


class Race:
    """Contenders on equal models and gradients. The first is the reference."""

    def __init__(self, workload: Workload, rounds: int) -> None:
        self.new_model = partial(Model, workload, RandomGradients(workload))
        self._rounds = rounds

    def run(self, contenders: Mapping[str, Contender]) -> dict[str, tuple[list[float], float]]:
        """Each one's seconds less the model's, and its weights' distance from the reference's."""
        alone = Contender(self.new_model())
        calls = {n: partial(_iterate_together, c) for n, c in {**contenders, ALONE: alone}.items()}
        # DDP and halfstep form their buckets anew after the first iteration.
        seconds = time_interleaved(calls, self._rounds, "cpu", warmup=2)
        self.model_seconds = statistics.median(seconds[ALONE])
        reference = next(iter(contenders.values())).model
        return {
            name: (
                [value - self.model_seconds for value in seconds[name]],
                distance(contender.model, reference, alone.model),
            )
            for name, contender in contenders.items()
        }

    def show(self, contenders: Mapping[str, Contender]) -> dict[str, list[float]]:
        """Prints a table and returns the seconds. Raises unless all reach the same weights."""
        results = self.run(contenders)
        times = {name: seconds for name, (seconds, _) in results.items()}
        ratios = ratios_to(next(iter(times)), times)
        layout = "  {:<34}{:>10}{:>19}{:>13}{:>15}"
        say(layout.format("", "median ms", "middle half, ms", "/ first row", "weights apart"))
        for name, (seconds, apart) in results.items():
            low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
            spread = f"{1e3 * low:.1f} to {1e3 * high:.1f}"
            ratio = f"{ratios[name]:.2f}x"
            say(layout.format(name, f"{1e3 * median:.1f}", spread, ratio, f"{100 * apart:.2f} %"))
        say(f"  Subtracted from each: {1e3 * self.model_seconds:.1f} ms for {ALONE}.")
        if wrong := [name for name, (_, apart) in results.items() if apart > TOLERANCE]:
            raise RuntimeError(f"these did not reach the first row's weights: {', '.join(wrong)}")
        return times


def time_baselines(
    workload: Workload, rounds: int, bucket_bytes: int, with_deepspeed: bool
) -> None:
    race = Race(workload, rounds)
    baselines = [b for b in BASELINES if with_deepspeed or b.kind is not DeepSpeedZero]
    version = f" DeepSpeed is {import_deepspeed().__version__}." if with_deepspeed else ""
    ours = {f"halfstep zero={stage}": Zero(stage, bucket_bytes=bucket_bytes) for stage in (1, 2)}
    seconds = race.show(
        {name: HalfstepZero(race.new_model(), zero) for name, zero in ours.items()}
        | {baseline.name: baseline.build(race.new_model()) for baseline in baselines}
    )
    best = {name: min(ratios_to(name, seconds)[b.name] for b in baselines) for name in ours}
    say(f"  The best baseline takes {', '.join(f'{r:.2f}x {name}' for name, r in best.items())}.")
    say(f"  All reach the same weights, to rounding.{version} Baseline settings:")
    for baseline in baselines:
        say(f"    {baseline.name}: " + ", ".join(f"{k}={v}" for k, v in baseline.best.items()))


def time_options(workload: Workload, rounds: int, bucket_bytes: int) -> None:
    race, zero = Race(workload, rounds), partial(Zero, 2, bucket_bytes=bucket_bytes)
    options = {
        "halfstep zero=2": zero(),
        "  with reduce_scatter": zero(reduce_scatter=True),
        "  with overlap_gather": zero(overlap_gather=True),
    }
    race.show({name: HalfstepZero(race.new_model(), zero) for name, zero in options.items()})


def tune_baselines(workload: Workload, rounds: int) -> None:
    """Times each baseline beside itself with one setting changed."""
    race = Race(workload, rounds)
    for baseline in BASELINES:
        say(f"  {baseline.name}")
        for key, value in ((k, v) for k, values in baseline.choices.items() for v in values[1:]):
            gc.collect()  # Optimizers hold reference cycles, and with them gigabytes.
            (before, _), (after, apart) = race.run(
                {
                    "best": baseline.build(race.new_model()),
                    "changed": baseline.build(race.new_model(), **{key: value}),
                }
            ).values()
            median = statistics.median(after)
            ratio = ratios_to("best", {"best": before, "changed": after})["changed"]
            say(
                f"    {f'{key}={value}':42}{1e3 * median:8.1f} ms"
                f"{ratio:7.2f}x   weights {100 * apart:.2f} % apart"
            )

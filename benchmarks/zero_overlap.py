"""How much of ZeRO's traffic hides behind the model's compute, on a simulated slow link."""

import statistics
import time
from functools import partial
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor

from halfstep import Zero
from halfstep.distributed import communicator

from .ranks import say
from .timing import time_interleaved
from .workloads import Workload
from .zero_contenders import Contender, HalfstepZero
from .zero_model import Model, RandomGradients


class Link:
    """Full duplex, with no latency. It carries one exchange at a time, in the order started."""

    def __init__(self, bytes_per_second: float) -> None:
        self.busy_seconds = 0.0
        self._bytes_per_second = bytes_per_second
        self._free_at = 0.0

    def carry(self, size: int) -> float:
        """Returns when that many bytes will have arrived."""
        seconds = size / self._bytes_per_second
        self.busy_seconds += seconds
        self._free_at = max(self._free_at, time.perf_counter()) + seconds
        return self._free_at


class SlowEngine(communicator._Engine):
    """The bytes do travel, and an exchange is over once the link would have carried them too."""

    def __init__(self, link: Link, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._link = link

    def start_exchange(self, sent: list[Tensor], received: list[Tensor]) -> Any:
        arrival = self._link.carry(max(sum(t.nbytes for t in way) for way in (sent, received)))
        return Delayed(super().start_exchange(sent, received), arrival)


class Delayed:
    def __init__(self, started: Any, arrival: float) -> None:
        self._started, self._arrival = started, arrival

    def wait_for(self, seconds: float) -> bool:
        return self._arrival <= time.perf_counter() + seconds and self._started.wait_for(seconds)

    def wait(self) -> None:
        self._started.wait()
        time.sleep(max(0, self._arrival - time.perf_counter()))


class WithoutOverlap(HalfstepZero):
    def backward(self, loss: Tensor) -> None:
        with self.optimizer.no_sync():
            super().backward(loss)


def _iterate_from_backward(contender: Contender, losses: list[Tensor]) -> None:
    """Backward, the step and the next forward, so that no traffic outlasts the timing."""
    if isinstance(contender, HalfstepZero):
        contender.backward(losses.pop())
        contender.optimizer.step()
        contender.optimizer.zero_grad()
    else:
        losses.pop().backward()
        contender.model.zero_grad()
    losses.append(contender.model())
    dist.barrier()


def time_overlap(
    workload: Workload, rounds: int, bucket_bytes: int, gigabits: float, block_seconds: float
) -> None:
    new_model = partial(Model, workload, RandomGradients(workload), block_seconds)
    zero, link = partial(Zero, 2, bucket_bytes=bucket_bytes), Link(gigabits * 1e9 / 8)
    with mock.patch.object(communicator, "_Engine", partial(SlowEngine, link)):
        rows = {
            "no overlap (no_sync, then step)": WithoutOverlap(new_model(), zero()),
            "behind backward": HalfstepZero(new_model(), zero()),
            "behind backward, overlap_gather": HalfstepZero(new_model(), zero(overlap_gather=True)),
        }
    calls = {
        name: partial(_iterate_from_backward, contender, [contender.model()])
        for name, contender in {**rows, "alone": Contender(new_model())}.items()
    }
    link.busy_seconds, warmup = 0.0, 2
    seconds = time_interleaved(calls, rounds, "cpu", warmup)
    traffic = link.busy_seconds / (len(rows) * (warmup + rounds))

    def more_than(one: str, other: str) -> float:
        """The median of each round's difference."""
        return statistics.median(a - b for a, b in zip(seconds[one], seconds[other], strict=True))

    compute, exposed = statistics.median(seconds["alone"]), next(iter(rows))
    layout = "  {:<34}{:>13}{:>20}{:>16}"
    say(layout.format("", "iteration ms", "beyond compute, ms", "traffic hidden"))
    for name in rows:
        median = statistics.median(seconds[name])
        beyond, hidden = 1e3 * more_than(name, "alone"), 100 * more_than(exposed, name) / traffic
        say(layout.format(name, f"{1e3 * median:.1f}", f"{beyond:.1f}", f"{hidden:.0f} %"))
    say(f"  Compute takes {1e3 * compute:.1f} ms, and the link is busy {1e3 * traffic:.1f} ms.")

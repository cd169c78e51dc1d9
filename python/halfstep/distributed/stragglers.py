"""Finding the ranks that hold the others up."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from halfstep import _native, _params
from halfstep._torch import autograd, hook_handles, local_tensors
from halfstep._torch.compiler import never_compiled
from halfstep._values import checked_name, integer, number, optional
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.errors import ArgumentError, ArgumentTypeError

_log = logging.getLogger("halfstep")
_UNTIMED = nullcontext()
# One hook that fires in a pass is enough. There are more since parameters may go unused.
_HOOKS = 8


@dataclass(frozen=True)
class Spread:
    """The minimum, median and maximum of one figure over the ranks that have it."""

    min: float
    min_rank: int
    median: float
    median_rank: int
    max: float
    max_rank: int


@dataclass(frozen=True)
class Section:
    """The times of one named section, over the ranks that have it.

    Attributes:
        waits: whether the section is marked as waiting for other ranks.
        seconds: its seconds per step, nested sections included.
        throughput: its `work` per second, or None if it was given no `work`.
    """

    waits: bool
    seconds: Spread
    throughput: Spread | None


@dataclass(frozen=True)
class SlowRank:
    """A rank that holds the others up.

    Attributes:
        rank: its rank in the group.
        section: the section where it loses most time, or "(outside sections)".
        ratio: its time in that section divided by the other ranks' time, without waiting.
        reports: how many reports in a row have found it slow.
    """

    rank: int
    section: str
    ratio: float
    reports: int


@dataclass(frozen=True)
class StragglerReport:
    """Each rank's median times, in seconds per step. `print` shows it as a table.

    Attributes:
        step: how often `Stragglers.step` has been called.
        steps: how many steps the report covers.
        sections: each section by name, with `waits`, `seconds` and `throughput` (its `work` per
            second, or None). The last two have `min`, `median` and `max` over the ranks, with
            `min_rank`, `median_rank` and `max_rank`.
        compute: each rank's time computing.
        waiting: each rank's time waiting, including communication that compute does not hide.
        slow: the slow ranks. Each has `rank`, the `section` where it loses most, the `ratio` of
            its time there to the others', and how many `reports` in a row have found it slow.
            Time in no section, such as data loading, is called "(outside sections)".
        text: the table.
    """

    step: int
    steps: int
    sections: dict[str, Section]
    compute: list[float]
    waiting: list[float]
    slow: list[SlowRank]
    text: str

    def __str__(self) -> str:
        return self.text


class Stragglers:
    """Times named sections of each step, and warns on rank 0 about a rank that stays slow.

    All ranks of the group must build it, with the same settings, and call `step` once per step.

    Args:
        optimizer: any torch optimizer. With it, DDP's waiting is told apart from the rest of the
            backward pass. Reports also go into its run log, if it has one.
        group: the process group to compare. By default it is the optimizer's, or else the world.
        every: the steps between reports. With 0, only `report` makes one.
        ratio: a slow rank takes at least this many times as long as the others in some section.
        margin: a slow rank loses at least this many seconds per step there, and 5 % of the step.
        patience: a rank must be slow in this many reports in a row.
        device: the device whose time counts. By default it is that of the optimizer's parameters,
            or else the GPU if one is in use.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | None = None,
        group: "dist.ProcessGroup | None" = None,
        *,
        every: int = 20,
        ratio: float = 1.25,
        margin: float = 1e-3,
        patience: int = 3,
        device: torch.device | str | None = None,
    ) -> None:
        # halfstep's own optimizers know their ranks, and have a run log.
        if group is None and (parallel := _ranks_of(optimizer)) is not None:
            group = parallel.group
        world = communicator.connect(group)
        with raise_on_all_ranks(world):
            if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
                raise ArgumentTypeError(
                    f"Stragglers takes an optimizer or None, not {type(optimizer).__name__}."
                )
            params = [] if optimizer is None else list(_params.listed(optimizer.param_groups))
            settings = (
                integer("every", every),
                number("ratio", ratio),
                number("margin", margin),
                integer("patience", patience),
                cuda := _cuda_index(device, params),
            )
        self._optimizer = optimizer
        self._warns, self._alone = world.rank == 0, world.size == 1
        self._native = _native.Stragglers(world, *settings)
        self._waits = _Waits(self._native, params, cuda)
        self._follow_switch()

    def section(
        self, name: str, work: float | None = None, *, waits: bool = False
    ) -> AbstractContextManager[None]:
        """Times a `with` block. Sections may nest, repeat and differ between ranks.

        Args:
            work: the amount of work, such as a count of tokens. Ranks are then compared by their
                time per unit.
            waits: marks a block that waits for other ranks, so that no rank is blamed for it.
        """
        if not self._native.enabled:
            return _UNTIMED
        if not isinstance(name, str):
            raise ArgumentTypeError(f"A section's name must be a str, not {name!r}.")
        checked_name("The section", name)
        return self._timed(name, optional(number, "work", work), bool(waits))

    @contextmanager
    def _timed(self, name: str, work: float | None, waits: bool) -> Iterator[None]:
        token = self._native.begin(name, work, waits, self._waits.stream())
        try:
            yield
        finally:
            self._native.end(token, self._waits.stream())

    def step(self) -> StragglerReport | None:
        """Ends a step. Every `every` steps it returns what `report` does, and otherwise None.

        All ranks must keep calling it, even while `enabled` is False.
        """
        return self._publish(self._native.step(self._waits.stream()))

    def report(self) -> StragglerReport | None:
        """Reports on the steps since the last report, at most 128. All ranks must call it.

        It waits for a GPU. It returns None while timing is off, or if a rank has timed nothing.
        """
        return self._publish(self._native.report(self._waits.stream()))

    @property
    def enabled(self) -> bool:
        """Whether timing is on. One rank may set it, and the others follow at the next report."""
        return self._native.enabled

    @enabled.setter
    def enabled(self, on: bool) -> None:
        self._native.set_enabled(bool(on), self._waits.stream())
        self._follow_switch()

    def _follow_switch(self) -> None:
        self._waits.listen(self._native.enabled and not self._alone)

    def _publish(self, found: _native.StragglerReport | None) -> StragglerReport | None:
        """Logs a native report and converts it. Every report passes here, on every rank."""
        self._follow_switch()
        if found is None:
            return None
        for warning in found.warnings() if self._warns else ():
            _log.warning("%s", warning)
        if (log := getattr(self._optimizer, "_log_stragglers", None)) is not None:
            log(found)
        sections = {
            name: Section(waits, Spread(*seconds), None if rates is None else Spread(*rates))
            for name, waits, seconds, rates in found.sections()
        }
        slow = [SlowRank(*values) for values in found.slow()]
        return StragglerReport(
            found.step, found.steps, sections, found.compute, found.waiting, slow, found.text()
        )


def _cuda_index(choice: torch.device | str | None, params: list[Tensor]) -> int | None:
    if choice is None and params:
        return next((param.device.index for param in params if param.is_cuda), None)
    if choice is None:
        choice = "cuda" if torch.cuda.is_initialized() else "cpu"
    try:
        device = torch.device(choice)
    except (RuntimeError, TypeError):
        raise ArgumentError(f"device must be the CPU or a CUDA GPU, not {choice!r}.") from None
    if device.type == "cpu":
        return None
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ArgumentError(f"device must be the CPU or a CUDA GPU that is here, not {choice!r}.")
    return torch.cuda.current_device() if device.index is None else device.index


class _Waits:
    """Times DDP's and halfstep's waits for other ranks, which a user cannot wrap in a section.

    Its hooks hold it weakly, so they end with the Stragglers.
    """

    def __init__(self, native: _native.Stragglers, params: list[Tensor], cuda: int | None) -> None:
        self._native = native
        self._cuda = cuda
        trained = [param for param in params if param.requires_grad]
        self._params = trained[:: len(trained) // _HOOKS + 1]
        self._handles: list[RemovableHandle] = []
        self._watched_task = -1
        weakref.finalize(self, hook_handles.remove_all, self._handles)

    def stream(self) -> int:
        return local_tensors.current_stream(self._cuda)

    def listen(self, on: bool) -> None:
        if not on:
            communicator.listeners.discard(self)
            hook_handles.remove_all(self._handles)
        elif self not in communicator.listeners:
            communicator.listeners.add(self)
            myself = weakref.ref(self)

            def hook(_: Tensor) -> None:
                if (waits := myself()) is not None:
                    waits._watch_backward()

            for param in self._params:
                method = param.register_post_accumulate_grad_hook
                self._handles.append(hook_handles.register(param, method, hook))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        token = self._native.begin_wait(self.stream())
        try:
            yield
        finally:
            self._native.end(token, self.stream())

    def _watch_backward(self) -> None:
        if (task := autograd.task_id()) != self._watched_task:
            self._watched_task = task
            autograd.queue_callback(self._computed)

    @never_compiled
    def _computed(self) -> None:
        # DDP waits in a callback that it queues at the last gradient. That comes after this one,
        # and before any that this one queues.
        token = self._native.begin_wait(self.stream())
        autograd.queue_callback(lambda: self._native.end(token, self.stream()))


def _ranks_of(optimizer: Any) -> Parallel | None:
    """The ranks that a halfstep optimizer steps with. torch's have none."""
    return optimizer._distribution.parallel if hasattr(optimizer, "_distribution") else None

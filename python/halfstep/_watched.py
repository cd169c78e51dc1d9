"""The part of an optimizer that feeds the run log, and checks its replicas now and then."""

import atexit
import os
import weakref
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import _local, _torch_comm
from halfstep._linked import Linked
from halfstep._values import checked_name, integer, local_path, number
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.parallel import Choice, Parallel
from halfstep.replicas import check_replicas


def choose_path(path: str | os.PathLike[str] | None, parallel: Parallel | None) -> bytes:
    """Empty where another rank writes. Optimizers that step apart, as under DDP, look alike."""
    if path is None:
        return b""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"log_path must be a path or None, not {path!r}.")
    if not os.fspath(path):
        raise ArgumentError("log_path is empty. Pass None for no log.")
    encoded = local_path(path)
    rank = dist.get_rank() if _torch_comm.is_running() else 0
    if b"{rank}" in encoded:
        return encoded.replace(b"{rank}", b"%d" % rank)
    if rank == 0 or (parallel is not None and parallel.group is None):
        return encoded
    return encoded if parallel and 0 in dist.get_process_group_ranks(parallel.group) else b""


def choose_period(every: int | None, parallel: Choice) -> int | None:
    if every is None:
        return None
    if integer("check_replicas_every", every) < 1:
        raise ArgumentError(f"check_replicas_every must be at least 1, or None, not {every}.")
    if parallel is False:
        raise ArgumentError(
            "check_replicas_every needs the other ranks, and parallel=False forbids that."
        )
    return int(every)


_logging: "weakref.WeakSet[Watched]" = weakref.WeakSet()


@atexit.register
def _flush_logs() -> None:
    for optimizer in _logging:
        if optimizer._logging_process == os.getpid():
            optimizer.flush_log()


class Watched(Linked):
    _check_every: int | None
    _steps_since_check: int
    _logging_process: int

    def _start_watching(self, check_every: int | None) -> None:
        self._check_every, self._steps_since_check = check_every, 0
        self._link.engine.open_log()
        if self._link.engine.cuda_index() is not None:
            self._logging_process = os.getpid()
            _logging.add(self)

    def _check_replicas_if_due(self) -> None:
        # A copy of an optimizer has no ranks to compare with.
        if getattr(self, "_check_every", None) is None:
            return
        self._steps_since_check += 1
        if self._steps_since_check == self._check_every:
            self._steps_since_check = 0
            ddp = None if self._parallel else next(iter(self._ranks.ddp()), None)
            found = check_replicas(self, None if ddp is None else Parallel(ddp.process_group))
            self._link.engine.log_replicas([astuple(mismatch) for mismatch in found])
            self._link.write_log()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Adds numbers or one-element tensors to the run log, under the last step.

        It is local, and does not wait for a tensor on the parameters' GPU.
        """
        if values is not None and not isinstance(values, Mapping):
            raise ArgumentTypeError(f"log() takes a dict or keywords, not {values!r}.")
        engine = self._link.on_stream()
        cuda = engine.cuda_index()
        engine.log([_as_logged(*item, cuda) for item in {**(values or {}), **named}.items()])
        self._link.write_log()

    def flush_log(self) -> None:
        """On a GPU the log is two steps behind. This waits and writes them, as exiting does."""
        self._link.on_stream().flush_log()
        self._link.write_log()


def _as_logged(name: Any, value: Any, cuda: int | None) -> tuple[str, float | Tensor]:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"The name of a logged value must be a str, not {name!r}.")
    checked_name("The logged value", name)
    if isinstance(value, Tensor) and value.is_cuda and value.device.index == cuda:
        if _local.is_dtensor(value):
            value = _local.weight_of(value)
        if value.numel() == 1 and not value.is_complex():
            return name, value.detach().double()
    return name, float(value) if isinstance(value, bool) else number(f"'{name}'", value)

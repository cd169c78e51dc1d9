"""The values that users add to the run log, and the log's last lines at exit."""

import atexit
import os
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from halfstep._torch import local_tensors
from halfstep._values import checked_name, number
from halfstep.errors import ArgumentTypeError
from halfstep.optim.engine import Engine

# The engines on a GPU, whose log is two steps behind, and the processes that made them.
_behind: "weakref.WeakKeyDictionary[Engine, int]" = weakref.WeakKeyDictionary()


def open_log(engine: Engine) -> None:
    engine.native.open_log()
    if engine.cuda_index is not None:
        _behind[engine] = os.getpid()


def log_values(engine: Engine, values: Mapping[str, Any]) -> None:
    engine.native.log([_as_logged(*item, engine.cuda_index) for item in values.items()])
    engine.write_log()


@atexit.register
def _flush_logs() -> None:
    for engine, process in _behind.items():
        if process == os.getpid():
            engine.flush_log()


def _as_logged(name: Any, value: Any, cuda: int | None) -> tuple[str, float | Tensor]:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"The name of a logged value must be a str, not {name!r}.")
    checked_name("The logged value", name)
    if isinstance(value, Tensor) and value.is_cuda and value.device.index == cuda:
        if local_tensors.is_dtensor(value):
            value = local_tensors.weight_of(value)
        if value.numel() == 1 and not value.is_complex():
            return name, value.detach().double()
    return name, float(value) if isinstance(value, bool) else number(f"'{name}'", value)

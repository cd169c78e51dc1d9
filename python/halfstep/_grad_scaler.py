"""Takes a step on behalf of a torch.amp.GradScaler, which leaves two attributes for it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from halfstep import _local, _native
from halfstep.errors import StepError


def is_in_charge(optimizer: object) -> bool:
    return "found_inf" in vars(optimizer)


def step_options(optimizer: Any, multiplier: float, threads: int) -> _native.StepOptions:
    if not is_in_charge(optimizer):
        overflowed = optimizer._gradients.has_overflowed()
        return _native.StepOptions(multiplier, threads, overflowed=overflowed)
    if optimizer.grad_scale is not None:
        # The step finds non-finite gradients itself, and names them.
        return _native.StepOptions(multiplier, threads, float(optimizer.grad_scale))
    params = optimizer._link.engine.params()
    if any(_local.callers_sum(param) is not None for param in params):
        raise StepError(
            "GradScaler.unscale_ does not reach a main_grad that you fill yourself. Leave it out, "
            "and give the optimizer a max_grad_norm."
        )
    return _native.StepOptions(multiplier, threads, 1.0, bool(optimizer.found_inf))


@contextmanager
def answering(optimizer: Any) -> Iterator[None]:
    """Around a step. The scaler saw only this rank's `grad`s, and must follow the real decision."""
    if not is_in_charge(optimizer):
        yield
        return
    try:
        yield
    except BaseException:
        # The scaler would multiply the next scale by one that is left behind.
        del optimizer.found_inf, optimizer.grad_scale
        raise
    if (scaler := _calling_scaler()) is not None:
        overflowed = optimizer.report.reason == "non_finite"
        found = torch.full((), float(overflowed), device=scaler._scale.device)
        scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {found.device: found}


def _calling_scaler() -> Any:
    """The protocol has no way back to it."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), torch.amp.GradScaler):
            return caller
        frame = frame.f_back
    return None

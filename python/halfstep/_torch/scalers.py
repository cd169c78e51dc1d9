"""The private state of torch.amp.GradScaler."""

import sys
from typing import Any

import torch


def calling_scaler() -> Any:
    """The scaler whose method is on the call stack, or None. It does not pass itself to `step`."""
    frame: Any = sys._getframe(1)
    while frame and not isinstance(frame.f_locals.get("self"), torch.amp.GradScaler):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def set_found_inf(scaler: Any, optimizer: object, overflowed: bool) -> None:
    found = torch.full((), float(overflowed), device=scaler._scale.device)
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {found.device: found}


def has_unscaled(scaler: Any, optimizer: object) -> bool:
    return bool(scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED")

"""Putting hooks on parameters, and taking hooks off."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


def register(param: Tensor, method: Any, hook: Any) -> RemovableHandle:
    """Registers `hook`, never compiled, even on a frozen parameter that may be unfrozen later."""
    trained = param.requires_grad
    param.requires_grad_(True)
    try:
        handle: RemovableHandle = method(torch.compiler.disable(hook))
        return handle
    finally:
        param.requires_grad_(trained)


def remove_all(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()

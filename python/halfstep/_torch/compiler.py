"""Keeps functions out of torch.compile without importing it, which takes over a second."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but the compiler is imported only by the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


@never_compiled
def load() -> None:
    """Imports the compiler now, as torch's optimizers do when built, and not in a later step."""

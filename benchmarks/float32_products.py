"""bf16 matrix products by way of float32, for processors on which torch emulates them.

The emulation is up to 50 times slower. The arithmetic here is that of bf16 hardware: exact
products, float32 sums, and one rounding to bf16.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .timing import ratios_to, time_interleaved

NOTE = "  torch emulates bf16 products here, so they go through float32, which is faster."


def emulates_bf16(device: str) -> bool:
    if device != "cpu":
        return False
    matrices = {dtype: torch.ones(512, 512, dtype=dtype) for dtype in (torch.float, torch.bfloat16)}
    calls = {dtype: partial(torch.mm, matrix, matrix) for dtype, matrix in matrices.items()}
    return ratios_to(torch.float, time_interleaved(calls, 3, device))[torch.bfloat16] > 2


def _product(operator: Any, *matrices: Tensor, **factors: float) -> Tensor:
    wide = [matrix.float() if matrix.dtype == torch.bfloat16 else matrix for matrix in matrices]
    # The overload with `out` still has torch's own kernel.
    result: Tensor = operator.out(*wide, **factors, out=wide[0].new_empty(0))
    return result.to(matrices[0].dtype)


@contextmanager
def float32_products(is_on: bool = True) -> Iterator[None]:
    """Replaces torch's CPU kernels inside the block, in backward and under autocast too."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("mm", "addmm", "bmm", "baddbmm") if is_on else ():
            kernel = partial(_product, getattr(torch.ops.aten, name))
            library.impl(name, kernel, "CPU")
    try:
        yield
    finally:
        del library  # Its kernels go with it.

"""Keeps attributes on a parameter whose contents torch swaps.

`Module.to`, `to_empty` and `load_state_dict` swap DTensors, and in torch's swap mode all
parameters. The attributes go with the old contents, torch has no hook for that, and a table beside
the parameters would need the weak references that it refuses. So its function gets a wrapper.
"""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_kept: set[str] = set()


def keep_across_swaps(attributes: Iterable[str]) -> None:
    """Keeps `attributes` across swaps. The first call wraps `torch.utils.swap_tensors`."""
    if not _kept:
        swap: Callable[[Tensor, Tensor], None] = torch.utils.swap_tensors

        @functools.wraps(swap)
        def swap_tensors(t1: Tensor, t2: Tensor) -> None:
            swap(t1, t2)
            for name in _kept & vars(t2).keys():
                vars(t1).setdefault(name, vars(t2)[name])

        torch.utils.swap_tensors = swap_tensors
    _kept.update(attributes)

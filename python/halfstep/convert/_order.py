"""Notices that parameters were matched in the wrong order, where their shapes cannot show it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.errors import CheckpointError

_SAMPLED = 16


def check_order(matched: Sequence[tuple[str, Tensor, Tensor]]) -> None:
    """Raises if a weight matches another's master. Items are (name, weight, saved master).

    The model has the run's weights, so each is its own master, rounded.
    """
    by_sample = {_sample(master, weight): (name, master) for name, weight, master in matched}
    for name, weight, master in matched:
        other, theirs = by_sample.get(_sample(weight, weight), (name, master))
        if other == name or _is_rounded(weight, master) or not _is_rounded(weight, theirs):
            continue
        # Equal constants, such as new biases, prove nothing.
        if bool((weight != weight[(0,) * weight.dim()]).any()):
            raise CheckpointError(
                f"The model's '{name}' has the values that the checkpoint has in the place of "
                f"'{other}'. It has no names, so the optimizer needs the run's parameters in the "
                "run's order."
            )


def _sample(values: Tensor, weight: Tensor) -> tuple[object, ...]:
    first = values.detach().reshape(-1)[:_SAMPLED].to(weight.dtype)
    return (weight.shape, weight.dtype, *first.tolist())


def _is_rounded(weight: Tensor, master: Tensor) -> bool:
    rounded = master.to(weight.device, weight.dtype).reshape(weight.shape)
    return torch.allclose(weight.detach(), rounded, rtol=torch.finfo(weight.dtype).eps, atol=0)

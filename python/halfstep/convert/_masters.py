"""Splits a float32 master into a weight and its state, as src/math/master.h defines them."""

import torch
from torch import Tensor

from halfstep.errors import CheckpointError


def check_master(name: str, weight: Tensor, master: Tensor) -> None:
    """Validates a saved master, so that the functions below need not saturate."""
    if master.shape != weight.shape or master.dtype != torch.float32:
        raise CheckpointError(
            f"The saved master of '{name}' is {master.dtype} of shape {list(master.shape)}, "
            f"and must be torch.float32 of shape {list(weight.shape)}."
        )
    for extreme in torch.aminmax(master.detach()) if master.numel() else ():
        if not extreme.to(weight.dtype).isfinite():
            raise CheckpointError(
                f"The saved master of '{name}' holds {extreme.item()}, which is not finite in "
                f"{weight.dtype}. If the run had diverged, use an earlier checkpoint."
            )


def state_of_master(weight: Tensor, master: Tensor) -> dict[str, Tensor]:
    """The state that the optimizer keeps beside `weight`, as a view of `master`."""
    if weight.dtype == torch.float16:
        return {"master": master.detach()}
    if weight.dtype == torch.bfloat16:
        # The remainder is the low half of the bits, which comes first in memory.
        halves = master.detach().contiguous().unsqueeze(-1).view(torch.int16)
        return {"master_remainder": halves[..., 0]}
    return {}


def set_weight(weight: Tensor, master: Tensor) -> None:
    if weight.dtype == torch.bfloat16:
        # Half away from zero, where a cast would round ties to even.
        rounded = (master.detach().view(torch.int32) + 0x8000).bitwise_and_(-0x10000)
        master = rounded.view(torch.float32)
    weight.copy_(master)

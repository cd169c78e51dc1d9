"""A gradient that offload has moved to the host."""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from halfstep.optim.engine import Engine


class HostCopy:
    """The engine fills its memory in the background, and is the only one to write to it."""

    def __init__(self, tensor: Tensor, engine: "Engine | None" = None) -> None:
        self.unread = tensor
        """The memory, for the engine alone: the values may still be on their way."""
        self._engine = None if engine is None else weakref.ref(engine)

    @staticmethod
    def of(engine: "Engine", index: int, term: Tensor, earlier: "HostCopy | None") -> "HostCopy":
        """Starts to move `term` of the engine's parameter `index`, and to add `earlier`."""
        total = None if earlier is None else earlier.unread
        made = engine.native.offload_gradient(index, term, total, torch.get_num_threads())
        return HostCopy(made, engine)

    def read(self) -> Tensor:
        # An engine that is gone has finished its copies.
        if self._engine is not None and (engine := self._engine()) is not None:
            engine.native.wait_for_gradients()
        return self.unread

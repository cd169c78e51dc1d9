"""The loss scale as backward sees it: which passes and tensors carry it."""

import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from halfstep._torch import autograd
from halfstep.optim.engine import Engine
from halfstep.optim.gradients.gradient import Scale, widened

# After the first loss, only so many nodes at the end of the graph are searched for float16.
_NODES_SEARCHED = 48


class Scaling:
    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.proxy(engine)  # Weak, since graphs and hooks refer to self.
        self._scale: Scale | None = None
        self._scaled_a_loss: Scale | None = None
        self._by_hand: Scale | None = None
        self._searched_once = False
        self._looked_at = -1, False

    def current(self) -> Scale | None:
        if (epoch := self._engine.scale_epoch()) is None:
            return None
        if self._scale is None or self._scale.epoch != epoch:
            # A copy, since graphs and gradients keep it, and the step changes the scale in place.
            self._scale = Scale(epoch, self._engine.native.live_scale().clone())
        return self._scale

    def needs_scale(self, loss: Tensor) -> bool:
        """Whether the scale is automatic and off, though the loss was computed in float16."""
        if loss.grad_fn is None or not self._engine.native.scale_is_undecided():
            return False
        nodes = islice(autograd.nodes([loss]), _NODES_SEARCHED if self._searched_once else None)
        self._searched_once = True
        return any(map(autograd.computes_in_float16, nodes))

    def scale(self, loss: Tensor) -> Tensor:
        wide = loss.to(widened(loss.dtype))
        self._engine.native.begin_backward()
        self._engine.note_scale()
        if (scale := self.current()) is None:
            return wide
        self._scaled_a_loss = scale
        scaled = wide * scale.tensor.to(wide.device, wide.dtype)
        node: Any = scaled.grad_fn
        if node is not None:
            node.metadata[self] = scale
        elif torch.is_grad_enabled():
            self._by_hand = scale  # The caller may multiply its loss by this.
        return scaled

    def is_by_hand(self) -> bool:
        return self._by_hand is not None and self._by_hand is self.current()

    def covers_pass(self, is_ours: Callable[[Tensor], bool], among_stages: bool) -> bool:
        """Whether all that the running pass gives these parameters carries the present scale."""
        scale = self.current()
        if scale is None or self._by_hand is scale:
            return True
        if not (losses := autograd.losses()):
            # This pass starts from another's gradients, as in a pipeline's earlier stages.
            return among_stages or self._scaled_a_loss is scale
        if self._scaled_a_loss is not scale:
            return False
        nodes = list(autograd.nodes(losses, self._is_own_node))
        leaves = (node.variable for node in nodes if hasattr(node, "variable"))
        return any(map(self._is_own_node, nodes)) and not any(map(is_ours, leaves))

    def is_in_scaled_pass(self) -> bool:
        """Whether the running pass started from a loss that went through this scale."""
        if not self.has_scaled_a_loss():
            return False
        if self._looked_at[0] != (task := autograd.task_id()):
            nodes = autograd.nodes(autograd.losses(), self._is_own_node)
            self._looked_at = task, any(map(self._is_own_node, nodes))
        return self._looked_at[1]

    def _is_own_node(self, node: Any) -> bool:
        return node.metadata.get(self) is self._scaled_a_loss

    def has_scaled_a_loss(self) -> bool:
        return self._scaled_a_loss is not None and self._scaled_a_loss is self.current()

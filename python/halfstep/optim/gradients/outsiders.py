"""Keeps other optimizers from stepping on gradients that carry this one's loss scale."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from halfstep._torch import autograd, hook_handles, local_tensors
from halfstep.errors import StepError
from halfstep.optim.gradients.slot import slot_of

FOREIGN_SCALE = (
    "These gradients carry another optimizer's loss scale. Parameters that share one scaled loss "
    "belong in one optimizer: join the two with halfstep.wrap([a, b]). If the gradients are not "
    "meant for a step, clear them."
)
_TAINTED = "_halfstep_has_foreign_scale"


class Outsiders:
    """The parameters that a scaled loss reaches, and that are not the optimizer's.

    A GAN's generator loss reaches the discriminator too, whose gradients are then cleared.
    """

    def __init__(self, in_scaled_pass: Callable[[], bool]) -> None:
        self._in_scaled_pass = in_scaled_pass
        self._losses = 0
        self._watched: set[int] = set()
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, hook_handles.remove_all, self._handles).atexit = False

    def look_behind(self, loss: Tensor, is_ours: Callable[[Tensor], bool]) -> None:
        """Hooks the outside parameters behind `loss`. The slow walk runs ever less often."""
        self._losses += 1
        if self._losses > 8 and self._losses.bit_count() > 1:
            return
        for node in autograd.nodes([loss]):
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.nn.Parameter) and not (
                id(leaf) in self._watched or is_ours(leaf)
            ):
                self._watch(leaf)

    def _watch(self, param: Tensor) -> None:
        in_scaled_pass = self._in_scaled_pass
        tainted: list[weakref.ref[Tensor]] = []

        def before(_: Tensor) -> None:
            if tainted and (gradient := tainted[0]()) is not None and _is_zero(gradient):
                vars(gradient).pop(_TAINTED, None)
                tainted.clear()

        def after(param: Tensor) -> None:
            if not in_scaled_pass():
                return
            if (slot := slot_of(param)) is not None and slot.held is not None:
                slot.held.foreign_scale = True  # The slot's owner will show a placeholder.
            if (gradient := param.grad) is not None:
                setattr(gradient, _TAINTED, True)
                tainted[:] = [weakref.ref(gradient)]

        self._watched.add(id(param))
        self._handles += [
            hook_handles.register(param, param.register_hook, before),
            hook_handles.register(param, param.register_post_accumulate_grad_hook, after),
        ]
        _watch_steps()


def _is_zero(gradient: Tensor) -> bool:
    local = local_tensors.weight_of(gradient)
    return not (local.coalesce().values() if local.is_sparse else local).any()


@functools.cache
def _watch_steps() -> None:
    def refuse(optimizer: torch.optim.Optimizer, *_: object) -> None:
        gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        if any(hasattr(gradient, _TAINTED) and not _is_zero(gradient) for gradient in gradients):
            raise StepError(FOREIGN_SCALE)

    register_optimizer_step_pre_hook(refuse)

"""One parameter's gradient hooks, and the contents of its `grad`."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep._torch import autograd, fsdp, hook_handles, local_tensors
from halfstep.errors import ArgumentError, StepError
from halfstep.optim.gradients.gradient import CLEARED, Gradient, Scale, ratio, scale_on, widened
from halfstep.optim.gradients.placeholder import Placeholder

if TYPE_CHECKING:
    from halfstep.optim.gradients.gradients import Gradients

_CLAIM = "_halfstep_claim"


class _Claim:
    """An attribute of a parameter that says which slot has hooked it.

    `swap_tensors` takes the attributes along with the old memory, and cuts the hooks off. The end
    of this object is the only sign of that.
    """

    def __init__(self, slot: "Slot") -> None:
        self.slot = weakref.ref(slot)

    def __del__(self) -> None:
        if (slot := self.slot()) is not None:
            slot.follow_swap()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # Pickling a parameter drops the claim.


def sum_dtype(param: Tensor, in_fp32: bool, deferred: torch.dtype | None) -> torch.dtype | None:
    """The dtype in which micro-batches' gradients are summed. None where autograd sums them."""
    if not (in_fp32 or deferred):
        return None
    dtype = local_tensors.grad_dtype(param)
    if in_fp32 and dtype.itemsize == 2:
        return torch.promote_types(deferred or dtype, torch.float32)
    return deferred and torch.promote_types(deferred, dtype)


def slot_of(param: Tensor) -> "Slot | None":
    claim = vars(param).get(_CLAIM)
    return claim.slot() if isinstance(claim, _Claim) else None


def release(param: Tensor, to_plain: bool = True) -> None:
    """Removes an earlier optimizer's hooks and sum, and with `to_plain` its placeholder too."""
    if (slot := slot_of(param)) is not None:
        slot.drain()
        slot.detach()
    if hasattr(vars(param).get("main_grad"), local_tensors.IS_SUM):
        del vars(param)["main_grad"]
    shown = param.grad if param.is_leaf else None
    if isinstance(placeholder := local_tensors.weight_of(shown), Placeholder):
        placeholder.gradient.fetch()
        if placeholder.gradient.value is None:
            param.grad = None
        elif to_plain or placeholder.gradient.gone:
            placeholder.gradient.gone = None  # This rank's own part is what a local step takes.
            values = placeholder.true_values().to(placeholder.dtype)
            param.grad = local_tensors.like(param, values, getattr(shown, "placements", None))


class Slot:
    """Hooks one parameter. Its `grad` is a placeholder, but autograd's own tensor in backward."""

    def __init__(self, param: Tensor, owner: "Gradients") -> None:
        self.param = param
        self.index = 0
        self.averaged = False
        self.queues: dict[Any, None] = {}
        """The queues that hold deferred work for the parameter."""
        self.offloads = False
        """Whether the gradient goes to the host as soon as autograd has made it."""
        self.deferred_dtype: torch.dtype | None = None
        self.held: Gradient | None = None
        """The parameter's gradient, kept alive during a backward pass."""
        self.sent = False
        """Whether ZeRO stage 2 has sent a part of the gradient, which this rank no longer has."""
        self.freed = False
        """Whether the gradient has left since autograd last wrote to `grad` in this pass."""
        self.overflowed = False
        """Whether the scaled values were read while they were not finite."""
        self.is_unused = False
        """Whether a read since the last backward pass has found that no rank has a gradient."""
        self.graphs: list[tuple[Tensor, Scale | None]] = []
        """With `create_graph`, the differentiable terms of the gradient."""
        self._owner = weakref.ref(owner)
        self._gradient: weakref.ref[Gradient] | None = None
        self._placements: Any = None
        self._is_fsdp1 = fsdp.is_fsdp1(param)
        myself = weakref.ref(self)
        before = _calling(myself, lambda slot, g: slot.owner.before_gradient(slot, g))
        after = _calling(myself, lambda slot, _: slot.owner.after_gradient(slot))
        self._handles = [
            hook_handles.register(param, param.register_hook, before),
            hook_handles.register(param, param.register_post_accumulate_grad_hook, after),
        ]
        vars(param)[_CLAIM] = _Claim(self)

    @property
    def owner(self) -> "Gradients":
        owner = self._owner()
        assert owner is not None, "Only the owner keeps a slot alive."
        return owner

    def __del__(self) -> None:
        if self._handles and not sys.is_finalizing():
            self.detach()
            release(self.param)

    def detach(self) -> None:
        hook_handles.remove_all(self._handles)
        self._forget(CLEARED)
        claim = vars(self.param).get(_CLAIM)
        if isinstance(claim, _Claim) and claim.slot() in (self, None):
            del vars(self.param)[_CLAIM]

    def follow_swap(self) -> None:
        if self._handles and slot_of(self.param) is None:
            autograd.revive_hooks(self.param)
            vars(self.param)[_CLAIM] = _Claim(self)

    # The kind of gradient that the parameter has.

    def is_callers(self) -> bool:
        """Whether the step reads memory that another library fills, as it is."""
        attributes = vars(self.param)
        main = attributes.get("main_grad")
        own_sum = main is not None and not hasattr(main, local_tensors.IS_SUM)
        return own_sum or self._is_fsdp1 or local_tensors.SHARD in attributes

    def sum_dtype(self) -> torch.dtype | None:
        return sum_dtype(self.param, self.owner.sums_in_fp32, self.deferred_dtype)

    def value_dtype(self) -> torch.dtype:
        return self.sum_dtype() or local_tensors.grad_dtype(self.param)

    def dtype_to_send(self) -> torch.dtype | None:
        """The dtype for a user's collective. None unless `value` is all of this rank's part."""
        if (gradient := self.gradient()) is None or gradient.value is None or self.sent:
            return None
        return widened(self.value_dtype()) if self.owner.is_scaled() else self.value_dtype()

    def is_partial(self) -> bool:
        """Whether the gradient is a DTensor that is still to be summed over a mesh."""
        return self._placements is not None and self._placements != self.param.placements  # type: ignore[attr-defined]

    # The contents of `grad`.

    def gradient(self) -> Gradient | None:
        return None if self._gradient is None else self._gradient()

    def new_gradient(self, value: Tensor | None, scale: Scale | None) -> Gradient:
        like = local_tensors.weight_of(self.param) if value is None else value
        gradient = Gradient(like, local_tensors.grad_dtype(self.param), value, scale, self)
        self._gradient = weakref.ref(gradient, _calling(weakref.ref(self), Slot._hide_sum))
        return gradient

    def _forget(self, why: str) -> None:
        if (gradient := self.gradient()) is not None:
            gradient.move_to(None)
            if self.sent or (self.averaged and not gradient.is_mean):
                gradient.gone = gradient.gone or why
                gradient.value = None if self.sent else gradient.value
        self._gradient = None
        self._hide_sum()

    def drop(self, is_replaced: bool = False) -> None:
        self.drop_sent(is_replaced)
        self._forget(CLEARED)

    def follow(self, assigned_scale: Scale | None) -> Gradient | None:
        """Takes in whatever the user has left in `grad`."""
        if self.held is not None:
            return self.held
        gradient, shown = self.gradient(), self.param.grad
        if isinstance(shown, Placeholder) and shown.gradient is gradient and not shown.views:
            return gradient
        local: Tensor | None = local_tensors.weight_of(shown)
        copy = None
        if isinstance(local, Placeholder):
            if local.gradient is gradient and not local.views:
                return gradient
            is_gone = local.gradient.gone is not None
            if local.gradient.memory is not None and not (is_gone or local.views or self.averaged):
                copy = local.gradient  # Its factor stays apart, so that a clip is known as one.
                local, assigned_scale = copy.elements().clone(), None
            else:
                local, assigned_scale = None if is_gone else local.true_values().clone(), None
        if local is not None and self.stays_unused_with(local):
            local = self.param.grad = None
        if self._gradient is not None:
            self.drop(is_replaced=local is not None)
        if local is None:
            return None
        self._placements = getattr(shown, "placements", None)
        made = self.new_gradient(local.detach(), scale_on(shown, assigned_scale))
        if copy is not None:
            made.factor, made.clipped_by = copy.factor, copy.clipped_by
        return made

    def stays_unused_with(self, assigned: Tensor) -> bool:
        """Whether `assigned` is the zeros that stood for no gradient, and so must not make one."""
        return self.is_unused and not assigned.any()

    def _wrapped(self, local: Tensor) -> Tensor:
        return local_tensors.like(self.param, local, self._placements)

    def show(self, gradient: Gradient) -> None:
        shown: Tensor = Placeholder.of(gradient)
        graphs, self.graphs = self.graphs, []
        if graphs and not local_tensors.is_dtensor(self.param):
            gradient.differentiable = True
            with torch.enable_grad():
                terms, scales = zip(*graphs, strict=True)
                shown = _Differentiable.apply(gradient, scales, *terms)
        self.param.grad = self._wrapped(shown)

    def show_sum(self) -> None:
        gradient = self.gradient()
        if gradient is None or gradient.value is None or self.sum_dtype() is None:
            self._hide_sum()
            return
        vars(self.param)["main_grad"] = main = self._wrapped(gradient.value)
        setattr(main, local_tensors.IS_SUM, True)

    def _hide_sum(self, *_: object) -> None:
        if hasattr(vars(self.param).get("main_grad"), local_tensors.IS_SUM):
            del vars(self.param)["main_grad"]

    def finalize(self, gradient: Gradient) -> None:
        """Has `grad` show the gradient. Collective for a DTensor that is still to be summed."""
        if self.is_partial():
            if gradient.value is not None:
                value: Any = self._wrapped(gradient.value)
                summed = value.redistribute(placements=self.param.placements)  # type: ignore[attr-defined]
                gradient.value = local_tensors.weight_of(summed)
                dtype = gradient.layout.dtype
                gradient.layout = torch.empty_like(gradient.value, dtype=dtype, device="meta")
            self._placements = None
        elif gradient is getattr(local_tensors.weight_of(self.param.grad), "gradient", None):
            return
        self.show(gradient)
        self.show_sum()

    # The step.

    def is_plain(self, scale: Scale | None, assigned: Scale | None, by_scaler: bool) -> bool:
        """Whether the engine can read `grad` itself, or is to refuse it."""
        shown = self.param.grad
        if shown is not None and shown.layout != torch.strided:
            return True
        if self._gradient is not None or isinstance(local_tensors.weight_of(shown), Placeholder):
            return False
        if self.averaged and shown is not None and shown.dtype != self.value_dtype():
            return False
        return shown is None or by_scaler or scale_on(shown, assigned) is scale

    def value_for_engine(
        self, gradient: Gradient, scale: Scale | None, at_step: bool
    ) -> Tensor | None:
        if gradient.gone is not None:
            return None
        if gradient.on_host is not None:
            gradient.convert(scale, None, fold=False)
            self.finalize(gradient)
            return gradient.on_host.unread
        value = gradient.value
        # A fast path, since each exchange with the other ranks calls this for every parameter.
        if value is not None and not self.queues and gradient.scale is scale:
            is_shown = getattr(self.param.grad, "gradient", None) is gradient
            if is_shown and (not self.averaged or value.dtype == self.value_dtype()):
                return value
        self.drain()
        if gradient.present and gradient.value is None and not self.sent:
            gradient.value = gradient.zeros(self.value_dtype())
        if gradient.is_mean and not at_step:
            return gradient.copy_to_send(scale, self.value_dtype())
        # Ranks send the dtype that they have agreed on. A local gradient need not be rounded.
        dtype = self.value_dtype() if self.averaged else None
        if dtype is None and gradient.scale is not scale and not gradient.is_zero:
            dtype = widened(self.value_dtype())
        gradient.convert(scale, dtype, fold=False)
        self.finalize(gradient)
        return gradient.value

    # A backward pass.

    def open(self, gradient: Gradient | None, scale: Scale | None) -> None:
        """Gives autograd a plain tensor to add to, or none."""
        if gradient is not None and gradient.gone is not None:
            self.drop()
            gradient = None
        if gradient is not None and (gradient.differentiable or not self.offloads):
            gradient.fetch()
        if gradient is not None and gradient.differentiable:
            gradient = self._successor(gradient)
        self.held, self.freed, self.is_unused = gradient, False, False
        self.overflowed = self.overflowed and gradient is not None
        if gradient is None:
            self.param.grad = None
            return
        gradient.convert(scale, self.value_dtype(), fold=True)
        gradient.note_change()  # Other ranks may add to the gradient, even if this one does not.
        adds = gradient.value is not None and self.sum_dtype() is None
        self.param.grad = self._wrapped(gradient.value) if adds else None  # type: ignore[arg-type]

    def _successor(self, gradient: Gradient) -> Gradient:
        """A graph may have saved the old gradient, which must then keep its values."""
        if torch.is_grad_enabled() and self.param.grad is not None:
            self.graphs = [(self.param.grad, None)]
        self._forget(CLEARED)
        value = gradient.value
        successor = self.new_gradient(None if value is None else value.clone(), gradient.scale)
        successor.factor, successor.present = gradient.factor, gradient.present
        successor.unscaled_loss = gradient.unscaled_loss
        successor.foreign_scale = gradient.foreign_scale
        self.show_sum()
        return successor

    def take(self, gradient: Gradient) -> None:
        """Makes what autograd has left in `grad` a part of the gradient."""
        shown = self.param.grad
        if shown is None or shown.layout != torch.strided:
            return
        self._placements = getattr(shown, "placements", None)
        local = local_tensors.weight_of(shown)
        if isinstance(local, Placeholder):  # FSDP has added to a copy that was assigned.
            local = local.true_values().to(local.dtype)
        local = local.detach() if local.requires_grad else local
        gradient.present = True
        if local.shape != gradient.layout.shape:  # A DTensor gradient with other placements.
            gradient.layout = torch.empty_like(local, device="meta")
        leaves = self.offloads and not self.is_partial()
        if (dtype := self.sum_dtype()) is None or (leaves and gradient.value is None):
            gradient.value = local
        elif gradient.value is None:
            gradient.value = local.to(dtype)
            self.show_sum()
        else:
            gradient.value.add_(local)
        if leaves:
            self.offload(gradient)
            self.freed = gradient.value is None
        if dtype is not None or gradient.value is None:
            self.param.grad = None
        elif leaves:
            gradient.convert(gradient.scale, self.value_dtype(), fold=False)
            self.param.grad = self._wrapped(gradient.value)

    def offload(self, gradient: Gradient) -> None:
        """Adds `value` to what the host has of the gradient, if this slot offloads."""
        if gradient.value is None:
            return
        if self.offloads and not self.is_partial():
            # The parameter may have changed. The step then follows it, or tells why it cannot.
            with suppress(ArgumentError, StepError):
                gradient.on_host = self.owner.offload(self, gradient.value, gradient.on_host)
                gradient.value = None
        if gradient.value is not None:
            gradient.fetch()
        self.show_sum()

    def total(self) -> Tensor:
        """During a pass, the sum that deferred work adds to."""
        gradient = self.owner.touch(self)
        if gradient.value is None:
            gradient.value = torch.zeros_like(self.param, dtype=self.value_dtype())
            gradient.present = True
            self.show_sum()
        return gradient.value

    # The calls that a gradient and its placeholders make.

    def open_pass(self) -> Tensor:
        """Opens the pass, and returns the tensor that DDP or FSDP expects in `grad`."""
        self.owner.open_pass()
        if self.param.grad is None:
            zeros = torch.zeros_like(
                local_tensors.weight_of(self.param), dtype=local_tensors.grad_dtype(self.param)
            )
            self.param.grad = self._wrapped(zeros)
        return local_tensors.weight_of(self.param.grad)

    def add(self, term: Tensor, scale: Scale | None) -> None:
        gradient = self.gradient()
        assert gradient is not None, "Only the present gradient has a home."
        if gradient.gone is not None:
            gradient.replace(None, clears=True)
        present = None if gradient.unscaled_loss else self.owner.scaling.current()
        gradient.convert(present, self.value_dtype(), fold=True)
        if (factor := ratio(present, scale)) != 1:
            term = term.to(widened(term.dtype)) * factor
        if gradient.value is None:
            gradient.value = term.to(self.value_dtype(), copy=True)
            self.show_sum()
        else:
            gradient.value.add_(term)
        gradient.present = True
        gradient.note_change()
        self.offload(gradient)

    def is_filled_by_hand(self) -> bool:
        return self.owner.assigned_scale(False) is not None

    def drain(self) -> None:
        while self.queues:
            self.queues.popitem()[0].drain()

    def mean(self, to_edit: bool) -> Tensor | None:
        mean = self.owner.mean(self, to_edit)
        self.is_unused = mean is None
        if mean is None:
            return None
        mean = mean.to(self.param.device)  # With offload, ZeRO has it on the host.
        return torch.view_as_complex(mean) if self.param.is_complex() else mean

    def scale_sent(self, factor: float) -> None:
        if self.averaged:
            self.owner.scale_sent(self, factor)

    def drop_sent(self, is_replaced: bool) -> None:
        """`is_replaced` means by new values, which may have come from the ranks' mean."""
        if self.averaged:
            self.owner.drop_sent(self, is_replaced)
        self.sent = False


def _calling(ref: "weakref.ref[Slot]", call: Callable[[Slot, Any], None]) -> Callable[[Any], None]:
    """A hook that does not keep the optimizer alive."""

    def hook(argument: Any) -> None:
        if (slot := ref()) is not None:
            call(slot, argument)

    return hook


class _Differentiable(torch.autograd.Function):
    """Joins a placeholder to the graphs of the scaled terms that it is the sum of."""

    @staticmethod
    def forward(ctx: Any, gradient: Gradient, scales: Any, *terms: Tensor) -> Tensor:
        ctx.scales = scales
        return Placeholder.of(gradient)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        wide = outer.to(widened(outer.dtype))
        terms = (wide if scale is None else wide / scale.tensor for scale in ctx.scales)
        return None, None, *terms

"""The one owner of an optimizer's gradient sums, placeholders and hooks."""

import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep._torch import autograd, fsdp, local_tensors, owners
from halfstep.distributed import communicator
from halfstep.distributed.interrupts import Uninterrupted
from halfstep.distributed.zero.overlap import Overlap
from halfstep.errors import ArgumentError, CommunicationError, StepError
from halfstep.optim.engine import Engine, GivenGradients
from halfstep.optim.gradients import deferred_work
from halfstep.optim.gradients.gradient import (
    Gradient,
    Scale,
    mark,
    scale_on,
    was_edited_while_scaled,
)
from halfstep.optim.gradients.host_copy import HostCopy
from halfstep.optim.gradients.outsiders import FOREIGN_SCALE, Outsiders
from halfstep.optim.gradients.placeholder import Placeholder
from halfstep.optim.gradients.scaling import Scaling
from halfstep.optim.gradients.slot import Slot, release, slot_of

_UNSCALED_LOSS = (
    "The gradient of '{}' has a part from a loss that did not go through the loss scale, and "
    "unscaling would lose it. Pass every loss to opt.backward(loss), or clear the gradient."
)
_BESIDE_DDP = (
    "DDP wrote a gradient that had already been sent or offloaded, so it would count twice. zero "
    "takes the place of DDP: leave that wrapper out. With offload, wrap before the first backward."
)
_FAILED_PASS = "A backward pass has failed, and left incomplete gradients. Call opt.zero_grad()."
_EDITED_WHILE_SCALED = (
    "The gradient of '{}' was edited while it carried the loss scale, as FSDP1's gradients and the "
    "results of autograd.grad do. Use max_grad_norm and grad_multiplier."
)


class Gradients:
    """Manages an optimizer's gradients. If plain `p.grad` will do, it sets no hook."""

    # Counts the events in any optimizer after which parameters may need another look.
    _generation = 0

    def __init__(self, engine: Engine, sums_in_fp32: bool, under_ddp: bool, watched: bool) -> None:
        """`watched` is for the spike guard, which needs the norm from before the user's clip."""
        self.sums_in_fp32, self.under_ddp = sums_in_fp32, under_ddp
        self.scaling = Scaling(engine)
        self.syncing = True
        self.may_have_ddp = communicator.is_running()
        """True until a step has found no DDP, which may wrap the model after this is built."""
        self._engine, self._watched = engine, watched
        self._slots: list[Slot] = []
        self._seen: object = None
        self._is_collective = False
        self._overlap: Overlap | None = None
        self._tied: Container[int] = ()
        self._pass: _Pass | None = None
        self._round_is_open = self._under_fsdp2 = False
        self._had_pass = self._had_capture = False
        self._stepped_scaled = False  # Whether what the last step left behind carries a scale.
        self._fault: str | None = None
        self._wants_offload = engine.offload is not None and engine.offload.gradients
        self._found_ddp: bool | None = None
        self._outsiders = Outsiders(self.scaling.is_in_scaled_pass)

    # Set-up.

    def place(self, is_collective: bool, overlap: Overlap | None, tied: Container[int]) -> None:
        """Adopts the layout once the ranks have compared the parameters. `overlap` is ZeRO's."""
        self._is_collective, self._overlap, self._tied = is_collective, overlap, tied
        self._seen = None
        self.refresh()

    def refresh(self) -> None:
        """Hooks the engine's parameters, or frees them of another optimizer's hooks."""
        self._end_abandoned_pass()
        scaled = self.is_scaled()
        if self._seen == self._fingerprint(scaled):
            return
        self._end_pass()
        params = self._engine.params
        deferred = [deferred_work.dtype_of(param) for param in params]
        averaged = [self._engine.native.is_averaged(index) for index in range(len(params))]
        needed = scaled or self.sums_in_fp32 or self._watched or any(averaged)
        needed = needed or bool(self._slots) or any(deferred) or self._may_offload()
        known = {id(slot.param): slot for slot in self._slots if slot_of(slot.param) is slot}
        self._slots, self._found_ddp = [], None
        if self.sums_in_fp32:
            _check_summable(params)
        for index, param in enumerate(params):
            if (slot := known.pop(id(param), None)) is None:
                Gradients._generation += slot_of(param) is not None or needed
                slot = self._claim(param, needed)
            if slot is not None:
                slot.index, slot.averaged = index, averaged[index]
                slot.deferred_dtype, slot.offloads = deferred[index], False
                self._slots.append(slot)
        for slot in known.values():
            release(slot.param)
        self._seen = self._fingerprint(scaled)

    def _fingerprint(self, scaled: bool) -> object:
        return Gradients._generation, self._engine.generation, deferred_work.layers_made(), scaled

    def _claim(self, param: Tensor, needed: bool) -> Slot | None:
        release(param, to_plain=not needed)
        deferred_work.move_sum_to_grad(param)
        can_have_grad = param.is_leaf and (param.is_floating_point() or param.is_complex())
        if not (needed and can_have_grad) or param.is_inference():
            return None
        return Slot(param, self)

    def _may_offload(self) -> bool:
        return self._wants_offload and self._engine.cuda_index is not None

    def _choose_offloaded(self) -> None:
        """A gradient that DDP, the ranks' mean or deferred work still needs waits for the step."""
        if self._found_ddp is None:
            plain = [slot.param for slot in self._own() if not slot.averaged]
            plain = [param for param in plain if not local_tensors.is_dtensor(param)]
            self._found_ddp = bool(
                plain
                and communicator.is_running()
                and owners.ddp_around(plain, self._engine.names.modules())
            )
        for slot in self._own():
            is_needed = self._found_ddp or slot.averaged or slot.deferred_dtype is not None
            slot.offloads = slot.param.is_cuda and not is_needed

    def _own(self) -> Iterator[Slot]:
        return (slot for slot in self._slots if not slot.is_callers())

    def _has_placeholders(self) -> bool:
        """Whether gradients get placeholders: all do if any must, so a clip scales all alike."""
        is_kept = (slot.averaged or slot.offloads or slot.sum_dtype() for slot in self._own())
        return self._watched or self.is_scaled() or any(is_kept)

    def assigned_scale(self, at_step: bool) -> Scale | None:
        """The scale of a plain tensor in `grad`. One that replaces a placeholder has none."""
        by_hand = at_step or self._had_capture or self.scaling.is_by_hand()
        return self.scaling.current() if by_hand and not self._had_pass else None

    # The loss.

    def is_scaled(self) -> bool:
        return self._engine.scale_epoch() is not None

    def carry_loss_scale(self) -> bool:
        """False if no loss went through the scale, as under a GradScaler or for assigned ones."""
        tagged = (
            scale_on(slot.param.grad) or ((held := slot.gradient()) and held.scale)
            for slot in self._slots
        )
        return self.scaling.has_scaled_a_loss() or self._stepped_scaled or any(tagged)

    def scale_loss(self, loss: Tensor) -> Tensor:
        if self.scaling.needs_scale(loss):
            self._engine.native.expect_float16()
        self._engine.note_scale()
        self.refresh()
        scaled = self.scaling.scale(loss)
        if not (self._slots and scaled.requires_grad):
            return scaled
        for slot in self._slots:
            slot.follow_swap()
        if self.is_scaled():
            self._outsiders.look_behind(scaled, self._is_ours)
        if self._under_fsdp2 or fsdp.is_fsdp1(self._slots[0].param):
            # FSDP adds to `grad` before any hook of the parameter runs.
            scaled.register_hook(lambda _: self.open_pass())
        return scaled

    # A backward pass.

    def backward(self, scaled: Tensor, keywords: dict[str, Any]) -> None:
        try:
            scaled.backward(**keywords)
        except BaseException:
            if not autograd.in_backward():  # Autograd's thread might end the pass too late.
                self._end_pass(failed=True)
            raise

    def _is_ours(self, leaf: Tensor) -> bool:
        if (slot := slot_of(leaf)) is not None:
            return slot.owner is self
        # FSDP computes with copies of the parameters.
        is_sharded = bool(self._slots) and (
            local_tensors.is_dtensor(first := self._slots[0].param) or fsdp.is_fsdp1(first)
        )
        return is_sharded and isinstance(leaf, torch.nn.Parameter)

    def _pass_is_scaled(self) -> bool:
        if self._pass is not None and self._is_in_pass():
            return self._pass.is_scaled
        return self.scaling.covers_pass(self._is_ours, self._is_collective)

    def before_gradient(self, slot: Slot, gradient: Tensor | None) -> None:
        if gradient is None or slot.is_callers():
            return
        if autograd.is_for_autograd_grad():
            scale = self.scaling.current() if self._pass_is_scaled() else None
            self._had_capture = self._had_capture or scale is not None
            mark(gradient, scale)
            # The caller adds the result to `grad` next, and may then clip.
            if slot.gradient() is None and (slot.sum_dtype() or scale_on(slot.param.grad)):
                self._adopt(slot, self.assigned_scale(False))
            return
        self.open_pass()
        if gradient.requires_grad and self._pass is not None:
            slot.graphs.append((gradient, self._pass.scale))

    def _adopt(self, slot: Slot, scale: Scale | None) -> None:
        if (gradient := slot.follow(scale)) is not None:
            gradient.convert(gradient.scale, slot.value_dtype(), fold=False)
            slot.show(gradient)

    def _is_in_pass(self) -> bool:
        return self._pass is not None and not self._pass.is_abandoned

    def _end_abandoned_pass(self) -> None:
        """Ends a pass whose caller went on before it was known to have failed."""
        if (this := self._pass) is None or (autograd.in_backward() and not this.is_abandoned):
            return
        # The caller has seen the raw gradients, so only clearing them has a meaning.
        # A sum, or a gradient that has left, was not among them, so its clearing cannot be seen.
        has_left = any(slot.held and slot.held.on_host for slot in self._own())
        is_cleared = (
            all(slot.param.grad is None for slot in self._own())
            and not (has_left)
            and not (this.adds and any(slot.sent or slot.sum_dtype() for slot in self._own()))
        )
        self._end_pass(this, failed=True)
        for slot in self._own():
            slot.param.grad = None if is_cleared else slot.param.grad
        self._fault = self._fault if is_cleared else _FAILED_PASS

    def open_pass(self) -> None:
        if self._is_in_pass():
            return
        self._end_abandoned_pass()
        self._close_round()
        is_scaled, scale = self._pass_is_scaled(), self.scaling.current()
        assigned = self.assigned_scale(False)
        self._pass = this = _Pass(scale if is_scaled else None, is_scaled)
        self._had_pass, self._stepped_scaled = True, False
        myself = weakref.ref(self)
        autograd.PassEnd(
            lambda failed: (own := myself()) and own._end_pass(this, failed), this.abandon
        )
        if self._overlap is not None:
            self._overlap.begin()
        if self._may_offload():
            self._choose_offloaded()
        for slot in self._own():
            if slot.param.grad is not None and slot.param.grad.layout != torch.strided:
                continue  # The step refuses a sparse gradient.
            gradient = slot.follow(assigned)
            # A loss that skipped the scale spoils only the gradients that it reaches.
            slot.open(gradient, scale if is_scaled or gradient is None else gradient.scale)
            this.adds = this.adds or slot.held is not None
            if slot.held is not None and slot.held.present and self._may_have_ddp(slot):
                slot.open_pass()  # DDP insists on a gradient where `no_sync` has left one.
        self._free_sent()

    def touch(self, slot: Slot) -> Gradient:
        """The gradient of a parameter that the running pass reaches."""
        self.open_pass()
        assert self._pass is not None
        if (gradient := slot.held) is None:
            gradient = slot.held = slot.new_gradient(None, self._pass.scale)
        gradient.unscaled_loss = gradient.unscaled_loss or not self._pass.is_scaled
        slot.freed = False
        return gradient

    def after_gradient(self, slot: Slot) -> None:
        if slot.is_callers() or slot.param.grad is None:
            return
        if not self._is_in_pass():  # FSDP runs no hook before it writes the first gradient.
            written, slot.param.grad = slot.param.grad, None
            self.open_pass()
            slot.param.grad, self._under_fsdp2 = written, True
        gradient = self.touch(slot)
        if slot.offloads:
            # The parameter's later hooks may still edit the gradient. FSDP has a stream of its own.
            if autograd.is_in_node():
                stream = torch.cuda.current_stream(slot.param.device)
                autograd.AfterNode(partial(self._take_on, stream, self._pass, slot))
            return
        is_summed = slot.sum_dtype() is not None
        # DDP reads `grad` after this hook, so where it may be, the sum waits for the pass's end.
        if not is_summed or not self._may_have_ddp(slot):
            slot.take(gradient)
        if self._overlap is None or self._pass is None or not (self.syncing and slot.averaged):
            return
        if not (is_summed or slot.index in self._tied or slot.is_partial()):
            self._pass.ready.append(slot)
            if self._overlap.is_safe():
                # The parameter's later hooks may still edit the gradient.
                autograd.AfterNode(partial(self._announce, self._pass))

    @torch.no_grad()
    def _take_on(self, stream: torch.cuda.Stream, this: "_Pass | None", slot: Slot) -> None:
        if this is self._pass and self._is_in_pass() and slot.held is not None:
            with torch.cuda.stream(stream):
                slot.take(slot.held)

    def offload(self, slot: Slot, term: Tensor, earlier: HostCopy | None) -> HostCopy:
        return HostCopy.of(self._engine, slot.index, term, earlier)

    def _may_have_ddp(self, slot: Slot) -> bool:
        is_beyond_ddp = slot.offloads or local_tensors.is_dtensor(slot.param)
        return self.may_have_ddp and self._overlap is None and not is_beyond_ddp

    def _announce(self, this: "_Pass") -> None:
        engine, threads = self._engine.native, torch.get_num_threads()
        with Uninterrupted():
            for slot in this.ready:
                if (gradient := slot.gradient()) is not None and gradient.value is not None:
                    engine.gradient_ready(slot.index, gradient.value, threads)
                    self._free_sent()
            this.ready.clear()

    def _free_sent(self, sent: Sequence[int] | None = None) -> None:
        """Lets go of the gradients that ZeRO stage 2 has sent."""
        if self._overlap is None:
            return
        for index in self._engine.native.take_sent() if sent is None else sent:
            param = self._engine.params[index]
            if (slot := slot_of(param)) is None or (gradient := slot.gradient()) is None:
                local_tensors.release_gradient(param)
            else:
                gradient.note_sent(self.scaling.current())
                slot.sent = True
                slot.show_sum()
                if slot.held is not None:
                    param.grad, slot.freed = None, True
                elif not isinstance(local_tensors.weight_of(param.grad), Placeholder):
                    slot.show(gradient)

    @torch.no_grad()
    def _end_pass(self, only: "_Pass | None" = None, failed: bool = False) -> None:
        if (this := self._pass) is None or only not in (None, this):
            return
        self._round_is_open = True
        missing = []
        for slot in self._own():
            if slot.param.grad is not None:
                self._fault = _BESIDE_DDP if slot.freed else self._fault
                slot.take(slot.held or self.touch(slot))
            if slot.averaged and slot.param.requires_grad and not (slot.held and slot.held.present):
                missing.append(slot)
        self._pass = None
        try:
            # A pass that failed is being unwound, which is no time to wait for other ranks.
            if self._overlap is not None:
                self._overlap.end(is_whole=not failed)
            if failed:
                this.ready.clear()  # A hook that the pass has left behind must announce nothing.
            else:
                if self._overlap is not None and self._overlap.may_send_at_end():
                    self._announce(this)
                absent = self._close_round(missing)
                missing = [slot for slot in missing if slot.index not in absent]
        finally:
            for slot in missing:
                slot.held = slot.held or slot.new_gradient(None, this.scale)
            self._show_all(set(missing))

    def _show_all(self, on_other_ranks: Container[Slot]) -> None:
        is_scaled, has_placeholders = self.is_scaled(), self._has_placeholders()
        for slot in self._slots:
            gradient, slot.held, shown = slot.held, None, slot.param.grad
            if gradient is None or (shown is not None and shown.layout != torch.strided):
                if is_scaled and shown is not None and fsdp.is_fsdp1(slot.param):
                    mark(shown, self.scaling.current())
            elif not (gradient.present or slot in on_other_ranks):
                slot.drop()
            elif has_placeholders:
                slot.show(gradient)
            slot.graphs = []

    def _close_round(self, missing: Iterable[Slot] = ()) -> Container[int]:
        """Tells the engine of a pass's end. Returns the parameters that no rank has reached."""
        if not (self._round_is_open and self._is_collective):
            return ()
        self._round_is_open = False
        with Uninterrupted():
            indices = [slot.index for slot in missing]
            absent = self._engine.native.end_backward(torch.get_num_threads(), indices)
            self._free_sent()
        return set(absent)

    # Operations that need the other ranks.

    def scale_sent(self, slot: Slot, factor: float) -> None:
        self._close_round()
        self._engine.native.edit_sent_gradient(slot.index, factor)

    def drop_sent(self, slot: Slot, is_replaced: bool) -> None:
        self._close_round()
        engine = self._engine.native
        engine.forget_announced(slot.index)
        if is_replaced:
            engine.note_gradient_replaced(slot.index)
        else:
            engine.edit_sent_gradient(slot.index, None)

    @contextmanager
    def _asking(self) -> Iterator[int]:
        if self._pass is not None:
            raise StepError("A gradient that halfstep averages cannot be read during backward.")
        with Uninterrupted():
            given = GivenGradients(self._values(False, by_scaler=False), self._factors())
            self._engine.is_querying = True
            try:
                if (_alive := self._engine.native.bind(given)) is None:
                    raise StepError(
                        "A parameter's dtype, shape or device has changed since backward."
                    )
                yield torch.get_num_threads()
            except CommunicationError as error:
                raise CommunicationError(
                    "This rank read p.grad, which halfstep averages, and the other ranks neither "
                    "read it nor came to its optimizer's step in time. They may be waiting in a "
                    f"collective, or in another optimizer's step. Read it on all ranks. {error}"
                ) from error
            finally:
                self._engine.is_querying = False
                self._free_sent()

    def expose(self, slot: Slot) -> Gradient | None:
        """Prepares for a read on all ranks. Puts a placeholder in `grad` if a plain tensor would
        mislead, as would the lack of one that another rank has."""
        if slot.is_callers():
            if slot.averaged and self._overlap is not None:
                raise ArgumentError(
                    "Under ZeRO no rank has the mean of a main_grad that you fill yourself. Give "
                    "the optimizer a max_grad_norm."
                )
            return None
        shown = slot.param.grad
        if not self._has_placeholders() or (shown is not None and shown.layout != torch.strided):
            return None
        gradient = slot.follow(self.assigned_scale(True))
        if gradient is None and slot.averaged and slot.param.requires_grad:
            gradient = slot.new_gradient(None, self.scaling.current())
        if gradient is None:
            return None
        gradient.norms = {}  # Cached norms could make some ranks communicate, and others not.
        slot.finalize(gradient)
        return gradient

    def clip(self, params: Iterable[Tensor], factor: float) -> None:
        """Multiplies these gradients by a clip's factor. A placeholder takes it with no write."""
        if not self._watched:
            self._watched, self._seen = True, None
        self.refresh()
        for param in params:
            if (slot := slot_of(param)) is not None and (gradient := self.expose(slot)) is not None:
                gradient.measured = True
                if gradient.gone is None:
                    gradient.multiply(factor, may_be_clip=True)
            elif (plain := local_tensors.gradient_of(param)) is not None:
                plain.detach().mul_(factor)

    def measure_means(self, order: float) -> None:
        with self._asking() as threads:
            norms = self._engine.native.mean_norms(order, threads)
        for slot in self._slots:
            if slot.averaged and (gradient := slot.gradient()) is not None:
                gradient.norms[order] = norms[slot.index] or 0.0

    def mean(self, slot: Slot, to_edit: bool) -> Tensor | None:
        with self._asking() as threads:
            return self._engine.native.mean_gradient(slot.index, to_edit, threads)

    # The step.

    @torch.no_grad()
    def _values(self, at_step: bool, by_scaler: bool) -> list[Any]:
        """Each gradient's memory for the engine, with the current scale and no factor."""
        self._end_pass()
        self._close_round()
        scale = self.scaling.current()
        assigned = None if by_scaler else self.assigned_scale(at_step)
        values: list[Any] = [...] * len(self._engine.params)
        for slot in self._own():
            if not (at_step or slot.averaged):
                values[slot.index] = None
            elif not (at_step and slot.is_plain(scale, assigned, by_scaler)):
                gradient = slot.follow(assigned)
                keeps_scale = gradient is not None and (by_scaler or gradient.unscaled_loss)
                wanted = gradient.scale if gradient is not None and keeps_scale else scale
                values[slot.index] = gradient and slot.value_for_engine(gradient, wanted, at_step)
        return values

    def _factors(self) -> list[float]:
        """What each gradient is still to be multiplied by. Empty if that is 1 for all."""
        factors = [1.0] * len(self._engine.params)
        for slot in self._slots:
            if (gradient := slot.gradient()) is not None and gradient.gone is None:
                factors[slot.index] = gradient.factor
        return factors if any(factor != 1 for factor in factors) else []

    def hand_over(self, by_scaler: bool = False) -> GivenGradients:
        """The gradients for the engine to bind. `by_scaler` adds no loss scale to them."""
        self.refresh()
        if not self._slots:
            return GivenGradients([])
        self._stepped_scaled = self._stepped_scaled or self.scaling.has_scaled_a_loss()
        for slot in () if by_scaler or not self.is_scaled() else self._slots:
            shown = slot.param.grad
            # A non-finite gradient makes the step skip, whatever its scale.
            if was_edited_while_scaled(shown) and local_tensors.weight_of(shown).isfinite().all():
                raise StepError(_EDITED_WHILE_SCALED.format(self._engine.native.name(slot.index)))
        deferred_work.finalize_gradients(slot.param for slot in self._slots)
        values = self._values(at_step=True, by_scaler=by_scaler)
        clips = set()
        for slot in self._slots:
            if (gradient := slot.gradient()) is None or gradient.gone is not None:
                continue
            if gradient.unscaled_loss and not by_scaler and self.scaling.has_scaled_a_loss():
                raise StepError(_UNSCALED_LOSS.format(self._engine.native.name(slot.index)))
            if gradient.foreign_scale:
                raise StepError(FOREIGN_SCALE)
            clips.add(gradient.clipped_by)
        if self._fault is not None:
            raise StepError(self._fault)
        # The norm from before the user's clip is known only if that had one factor for all.
        clipped_by = clips.pop() if len(clips) == 1 else 1.0
        return GivenGradients(values, self._factors(), clipped_by or 1.0)

    def nbytes(self) -> int:
        found = (local_tensors.gradient_of(param) for param in self._engine.params)
        held = (g.gradient.own() if isinstance(g, Placeholder) else g for g in found)
        return sum(g.nbytes for g in held if g is not None and g.layout == torch.strided)

    def has_overflowed(self) -> bool:
        """Whether the loop has read a scaled gradient that was not finite."""
        return any(slot.overflowed and slot.param.grad is not None for slot in self._slots)

    def take_back_unused(self) -> None:
        native = self._engine.native
        self.take_back(False, native.take_sent(), native.gradient_factors())
        native.forget_announced()

    def take_back(self, used: bool, sent: Sequence[int], factors: Sequence[float]) -> None:
        """Updates the gradients after the engine read them. `used` means a step, even skipped."""
        if not self._slots:
            return
        self._free_sent(sent)
        for slot in self._slots:
            if (gradient := slot.gradient()) is None:
                continue
            if factors and factors[slot.index] == 1 != gradient.factor:
                gradient.factor, gradient.norms = 1.0, {}
            gradient.stepped = used
            if used and (slot.sent or slot.sum_dtype() or self._is_only_elsewhere(slot, gradient)):
                gradient.use_up()
                slot.show_sum()
        if used:
            for slot in self._slots:
                slot.sent = slot.overflowed = slot.is_unused = False
            self._had_pass = self._had_capture = False

    def _is_only_elsewhere(self, slot: Slot, gradient: Gradient) -> bool:
        return self._overlap is not None and self._overlap.frees and gradient.value is None

    def clear(self, params: Sequence[Tensor], set_to_none: bool) -> None:
        """Clears halfstep's side. torch's `zero_grad` then does the rest through placeholders."""
        self.refresh()
        self._end_pass()
        self._close_round()
        self._fault, self._stepped_scaled = None, False
        deferred_work.discard(params)
        for param in params:
            local_tensors.zero_other_gradients(param, set_to_none)
        if self._overlap is not None:
            self._engine.native.forget_announced()
        if self._is_collective:
            self._engine.native.discard_gradients()


class _Pass:
    def __init__(self, scale: Scale | None, is_scaled: bool) -> None:
        self.scale, self.is_scaled = scale, is_scaled
        self.ready: list[Slot] = []
        """The slots with finished gradients that ZeRO is still to be told of."""
        self.adds = False
        """Whether earlier passes have left gradients."""
        self.is_abandoned = False

    def abandon(self) -> None:
        self.is_abandoned = True


def _check_summable(params: Iterable[Tensor]) -> None:
    if any(map(fsdp.is_fsdp1, params)):
        raise ArgumentError(
            "accumulate_in_fp32 cannot reach FSDP1's gradients. Keep float32 weights, with a "
            "16-bit param_dtype in its MixedPrecision."
        )

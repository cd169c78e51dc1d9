"""One step: a single call of the extension, its callbacks, and a GradScaler's part."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep._params import Group
from halfstep._torch import local_tensors, scalers
from halfstep._values import number
from halfstep.errors import StepError
from halfstep.optim.distribution import Distribution
from halfstep.optim.engine import Engine, State
from halfstep.optim.gradients.gradients import Gradients
from halfstep.optim.model_watch import ModelWatch
from halfstep.optim.update import Update


@dataclass(frozen=True)
class OuterScale:
    """The tensors that a GradScaler sets on the optimizer. After `unscale_` there is no scale."""

    grad_scale: Tensor | None
    found_inf: Tensor

    @staticmethod
    def of(optimizer: Any) -> "OuterScale | None":
        is_in_charge = "found_inf" in vars(optimizer)
        return OuterScale(optimizer.grad_scale, optimizer.found_inf) if is_in_charge else None

    def read(self, params: Iterable[Tensor]) -> tuple[float, bool]:
        """The scale that the gradients carry, and whether the step must be skipped in any case."""
        if self.grad_scale is not None:
            return float(self.grad_scale), False  # The step finds non-finite gradients itself.
        if any(local_tensors.foreign_main_grad(param) is not None for param in params):
            raise StepError(
                "GradScaler.unscale_ does not reach a main_grad that you fill yourself. Leave it "
                "out, and give the optimizer a max_grad_norm."
            )
        return 1.0, bool(self.found_inf)


@contextmanager
def answering_scaler(optimizer: Any) -> Iterator[OuterScale | None]:
    """Wraps a step, then tells the scaler, which saw only local `grad`s, if it overflowed."""
    if (outer := OuterScale.of(optimizer)) is None:
        yield None
        return
    try:
        yield outer
    except BaseException:
        # The scaler would multiply the next scale by one that is left behind.
        del optimizer.found_inf, optimizer.grad_scale
        raise
    if (scaler := scalers.calling_scaler()) is not None:
        scalers.set_found_inf(scaler, optimizer, optimizer.report.reason == "non_finite")


def _add_advice_for_trainers(error: Exception) -> None:
    """Whoever uses a trainer has no call of backward to change."""
    has_trainer = not sys.modules.keys().isdisjoint(("accelerate", "lightning"))
    if has_trainer and isinstance(error, StepError) and "opt.backward(loss)" in str(error):
        error.args = (
            f"{error} If a trainer calls backward, use its adapter in halfstep.integrations, or "
            "for transformers' Trainer call halfstep.integrations.register() first.",
        )


@dataclass
class Step:
    engine: Engine
    gradients: Gradients
    update: Update
    model_watch: ModelWatch
    distribution: Distribution
    state: State
    _weights: list[Tensor] = field(default_factory=list)
    _has_ended: bool = False

    def take(self, groups: list[Group], grad_multiplier: float, outer: OuterScale | None) -> None:
        try:
            multiplier = number("grad_multiplier", grad_multiplier)
            self.engine.check_usable(self.state)
            self.distribution.wait_for_weights()
            self.engine.wake(groups, self.state)
            scale, overflowed = (
                outer.read(self.engine.params) if outer else (None, self.gradients.has_overflowed())
            )
            # The extension does nothing if the groups, the state or a weight's kind have changed.
            while not self.engine.native.step(
                groups,
                self.state,  # type: ignore[arg-type]
                self.gradients.hand_over(by_scaler=outer is not None),
                multiplier,
                torch.get_num_threads(),
                scale,
                overflowed,
                self,
            ):
                self.engine.rebuild(groups, self.state)
        except Exception as error:
            _add_advice_for_trainers(error)
            if self.distribution.parallel is None or self._has_ended:
                raise
            # The other ranks are waiting. On a GPU, all raise it together two steps on.
            try:
                self.engine.native.abort_step(str(error), isinstance(error, ValueError | TypeError))
            finally:
                self.engine.note_scale()
                self.gradients.take_back_unused()
        finally:
            if (hooks := self.distribution.forward_hooks) is not None and self._has_ended:
                overlaps = self.engine.offload is not None and self.engine.offload.overlap
                hooks.wait_for_uncovered(self.state.values() if overlaps else ())

    # The extension calls these in order.

    def bound(self, weights: list[Tensor]) -> None:
        """Called once the engine has found the gradients, and the weights that it may write."""
        self._weights = weights
        self.model_watch.check(len(weights), always=self.distribution.parallel is not None)
        if self.engine.shard_saves is not None:
            self.engine.shard_saves.check(self.engine.native)

    def prepared(self, fresh: Mapping[int, dict[str, Tensor]]) -> None:
        """Called once the checks pass. All bookkeeping is here, so Ctrl-C finds a whole step."""
        self.engine.expose(fresh, self.state)
        if (hooks := self.distribution.forward_hooks) is not None:
            hooks.expect(self._weights)

    def ended(
        self,
        refused: bool,
        fresh: Mapping[int, dict[str, Tensor]],
        sent: Sequence[int],
        factors: Sequence[float],
        pending: Sequence[int],
        scale_epoch: int | None,
        log: Sequence[tuple[bool, str]],
    ) -> None:
        """Called at the step's end. `fresh` is new state for gradients only other ranks had."""
        self._has_ended = True
        self.engine.note_scale(scale_epoch)
        self.engine.expose(fresh, self.state)
        self.gradients.take_back(not refused, sent, factors)
        world = None if self.distribution.parallel is None else self.distribution.world()
        try:
            self.update.run(self.engine, world, None if refused else pending)
        finally:
            if pending and (hooks := self.distribution.forward_hooks) is not None:
                # A wrapped optimizer's hook may have waited for the weights.
                hooks.expect(self._weights)
            self.engine.write_log(log)

"""Helpers that all trainer adapters share."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from halfstep import _params
from halfstep._params import innermost as innermost
from halfstep._torch import local_tensors, scalers
from halfstep.errors import ArgumentError
from halfstep.optim.optimizer import Optimizer


def halfstep_ones(optimizers: Iterable[Any]) -> list[Optimizer]:
    return [opt for opt in map(innermost, optimizers) if isinstance(opt, Optimizer)]


def zero_stage(opt: Optimizer) -> int:
    return opt._distribution.zero_stage


def trained_by(optimizer: Any) -> set[int]:
    """The ids of the optimizer's parameters that are not frozen."""
    return {id(p) for p in _params.listed(optimizer.param_groups) if p.requires_grad}


def replaces_ddp(optimizers: Sequence[Any], model: torch.nn.Module) -> bool:
    """Whether ZeRO averages the gradients of `model`."""
    names = {id(param): name for name, param in model.named_parameters()}
    sharded = {
        key for opt in halfstep_ones(optimizers) if zero_stage(opt) for key in trained_by(opt)
    }
    if sharded.isdisjoint(names):
        return False
    others = {key for opt in optimizers for key in trained_by(opt)} - sharded
    if left_out := [name for key, name in names.items() if key in others]:
        raise ArgumentError(
            f"zero takes the place of DDP, so nothing would average '{left_out[0]}', whose "
            "optimizer has no zero. Join the optimizers with halfstep.wrap([a, b], zero=1)."
        )
    return True


def has_scale(opt: Optimizer) -> bool:
    if opt._options.scale is None:
        if any(p.dtype in (torch.half, torch.chalf) for p in _params.listed(opt.param_groups)):
            return True
    elif not isinstance(opt._options.scale, float):
        return True
    return opt.loss_scale != 1


def replaces_scaler(optimizers: Sequence[Any]) -> bool:
    """Whether halfstep's loss scale takes the place of the trainer's GradScaler, if it has one."""
    has_own = any(map(has_scale, halfstep_ones(optimizers)))
    if has_own and len(optimizers) > 1:
        raise ArgumentError(
            f"The trainer has {len(optimizers)} optimizers, and its loss can carry the loss "
            "scale of only one. Join them with halfstep.wrap([a, b]), or train in bfloat16."
        )
    return has_own


def is_on(scaler: Any) -> bool:
    return scaler is not None and bool(scaler.is_enabled())


@contextmanager
def accumulating(optimizers: Iterable[Any]) -> Iterator[None]:
    """Replaces DDP's `no_sync`. ZeRO stage 2 goes on sending, or it would keep whole gradients."""
    with ExitStack() as stack:
        for opt in halfstep_ones(optimizers):
            if zero_stage(opt) == 1:
                stack.enter_context(opt.no_sync())
        yield


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of an object or a module for the length of the block."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)


class StepLoss:
    """Adds up this rank's losses since the last step, for the run log."""

    def __init__(self) -> None:
        self._sum: torch.Tensor | None = None
        self._is_logged = False  # One loss may serve several optimizers.

    def add(self, loss: torch.Tensor, optimizers: Iterable[Optimizer], divisor: int = 1) -> None:
        if loss.numel() != 1 or not any(opt._options.log_path for opt in optimizers):
            return
        term = local_tensors.weight_of(loss.detach()).double().reshape(()) / divisor
        self._sum = term if self._sum is None or self._is_logged else self._sum + term
        self._is_logged = False

    def log(self, opt: Optimizer) -> None:
        """Call after the step of `opt`."""
        if self._sum is not None and opt._options.log_path:
            opt.log(loss=self._sum)
        self._is_logged = True


class Clipping:
    """A trainer's clip, which takes no pass of its own over the gradients to write them."""

    def __init__(self, opt: Optimizer) -> None:
        self._opt = opt
        self._lent = False

    def _is_new(self, limit: float, setting: str) -> bool:
        own = None if self._lent else self._opt.max_grad_norm
        if own is not None and limit not in (own, math.inf):
            raise ArgumentError(
                f"{setting} is {limit}, and the optimizer's max_grad_norm is {own}. Gradients are "
                "clipped once, so set only one of them."
            )
        return limit not in (own, math.inf)

    def request(self, limit: float, setting: str) -> None:
        """Has the next step clip. Only for where no code of the user's comes before that step."""
        if self._is_new(limit, setting):
            self._opt.max_grad_norm = limit
            self._lent = True

    def apply(self, limit: float, setting: str, scaler: Any) -> float:
        """Clips `p.grad` now, by a factor that the step applies. Returns the true norm."""
        self._is_new(limit, setting)
        opt = self._opt
        is_scaled = is_on(scaler) and not scalers.has_unscaled(scaler, opt)
        scale = float(scaler.get_scale()) if is_scaled else 1.0
        order, native = opt._options.norm_type, opt._engine.native

        def joined(norms: Iterable[float]) -> float:
            return float(torch.tensor([0.0, *norms], dtype=torch.float64).norm(order)) / scale

        total = joined((found := opt.grad_norms()).values())
        for group in () if math.isinf(limit) else opt.param_groups:
            indices = [i for p in group["params"] if (i := native.index_of(p)) is not None]
            own = (found.get(native.name(index), 0.0) for index in indices)
            norm = joined(own) if opt._options.clip_per_group else total
            opt._gradients.clip(group["params"], min(limit / (norm + 1e-6), 1.0))
        return total

    def end(self) -> None:
        """Withdraws the request after the step: as in torch, it does not hold for the next."""
        if self._lent:
            self._opt.max_grad_norm, self._lent = None, False


def set_mode(optimizers: Iterable[Any], training: bool) -> None:
    """Gives the model the weights to train, or to evaluate, where a rule has both."""
    for opt in halfstep_ones(optimizers):
        if (switch := getattr(opt, "train" if training else "eval", None)) is not None:
            switch()

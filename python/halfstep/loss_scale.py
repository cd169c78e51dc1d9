"""The dynamic loss scale."""

import inspect
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from halfstep import _native
from halfstep._values import check_version, fields, integer, number, optional

_FORMAT_VERSION = 1


class DynamicLossScale:
    """A loss scale that is cut on overflow and grows after a run of steps without one.

    Pass it to an optimizer as `loss_scale=`. The optimizer then updates it, and it shows that
    optimizer's scale. It also works alone::

        scale = halfstep.DynamicLossScale("megatron", init_scale=1024, hysteresis=1)
        scale.update(overflow=True)
        assert scale.scale == 512

    Every setting works under every policy. A setting left at None takes the policy's default.

    Args:
        policy: the library whose scale to follow bit for bit: "torch", "deepspeed_fp16",
            "deepspeed", "megatron" or "internlm" (InternEvo).
        init_scale: the first scale.
        growth_factor: the factor by which the scale grows.
        backoff_factor: the factor by which the scale is cut.
        growth_interval: the number of steps in a row without overflow before the scale grows.
        hysteresis: the scale is cut at this many overflows, and at each one after that. The count
            starts again when the scale is due to grow.
        consecutive_hysteresis: also start that count again at every step without overflow.
        min_scale: the lowest scale.
        max_scale: the highest scale.
        raise_error_at_min_scale: raise `NonFiniteError` if a cut is due at `min_scale`.
    """

    _holder: "weakref.ref[object] | None" = None

    def __init__(
        self,
        policy: str = "torch",
        *,
        init_scale: float | None = None,
        growth_factor: float | None = None,
        backoff_factor: float | None = None,
        growth_interval: int | None = None,
        hysteresis: int | None = None,
        consecutive_hysteresis: bool = False,
        min_scale: float | None = None,
        max_scale: float | None = None,
        raise_error_at_min_scale: bool | None = None,
    ) -> None:
        self._native = _native.DynamicLossScale(
            str(policy),
            optional(number, "init_scale", init_scale),
            optional(number, "growth_factor", growth_factor),
            optional(number, "backoff_factor", backoff_factor),
            optional(integer, "growth_interval", growth_interval),
            optional(integer, "hysteresis", hysteresis),
            bool(consecutive_hysteresis),
            optional(number, "min_scale", min_scale),
            optional(number, "max_scale", max_scale),
            None if raise_error_at_min_scale is None else bool(raise_error_at_min_scale),
        )

    @property
    def scale(self) -> float:
        """The current scale."""
        return self._native.scale

    @property
    def inv_scale(self) -> float:
        """The reciprocal of the current scale."""
        return self._native.inv_scale

    @property
    def policy(self) -> str:
        """The name of the policy."""
        return str(self._native.as_dict()["policy"])

    def update(self, overflow: bool) -> None:
        """Updates the scale. Call it once per step, unless an optimizer holds this scale.

        Args:
            overflow: whether this step's gradients had a NaN or an infinity.

        Raises:
            NonFiniteError: with `raise_error_at_min_scale`, if a cut is due at `min_scale`.
        """
        self._native.update(bool(overflow))

    def state_dict(self) -> dict[str, Any]:
        """Returns the settings, the scale and its counters as plain Python values."""
        return save_scale(self._native)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the settings, the scale and its counters with those of `state_dict`."""
        self._native.load(load_scale(state_dict))

    def _attach(self, optimizer: object) -> None:
        if self._holder is not None and self._holder() is not None:
            warnings.warn(
                "Another optimizer holds this DynamicLossScale. Each keeps a scale of its own from "
                "here, so they cannot step on one backward: for that, use one optimizer with "
                "several groups.",
                stacklevel=5,
            )
        self._holder = weakref.ref(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._native = load_scale(state)

    def __repr__(self) -> str:
        return f"DynamicLossScale(policy={self.policy!r}, scale={self.scale})"


def save_scale(scale: _native.DynamicLossScale) -> dict[str, Any]:
    return {"format_version": _FORMAT_VERSION, **scale.as_dict()}


def load_scale(saved: Mapping[str, Any]) -> _native.DynamicLossScale:
    what = "The saved loss scale"
    check_version(what, saved, _FORMAT_VERSION)
    names = inspect.signature(DynamicLossScale).parameters
    settings = dict(zip(names, fields(what, saved, *names), strict=True))
    scale, clean_steps, left = fields(what, saved, "scale", "clean_steps", "hysteresis_left")
    return DynamicLossScale(**settings)._native.with_state(
        number("scale", scale),
        integer("clean_steps", clean_steps),
        integer("hysteresis_left", left),
    )

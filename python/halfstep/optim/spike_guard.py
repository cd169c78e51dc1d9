"""The settings of the spike guard."""

from dataclasses import dataclass

from halfstep import _native
from halfstep._values import integer, number
from halfstep.errors import ArgumentTypeError


@dataclass(frozen=True)
class SpikeGuard:
    """Skips a step whose gradient norm is far above those of the last steps that were taken.

    Args:
        sigmas: a spike is more than this many standard deviations over their mean,
        min_ratio: and more than this many times the mean.
        window: how many norms count. At most 1024.
        armed_after: no step is skipped until this many are known.
        patience: after this many skips in a row, the new level is accepted.
    """

    sigmas: float = 6.0
    min_ratio: float = 2.5
    window: int = 128
    armed_after: int = 64
    patience: int = 3

    def native(self) -> _native.SpikeGuard:
        return _native.SpikeGuard(
            number("sigmas", self.sigmas),
            number("min_ratio", self.min_ratio),
            integer("window", self.window),
            integer("armed_after", self.armed_after),
            integer("patience", self.patience),
        )


def choose_guard(choice: bool | SpikeGuard | None) -> SpikeGuard | None:
    if isinstance(choice, SpikeGuard):
        return choice
    if choice not in (True, False, None):
        raise ArgumentTypeError(f"skip_spikes must be True, False or a SpikeGuard, not {choice!r}.")
    return SpikeGuard() if choice else None

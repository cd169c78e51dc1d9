"""Takes a step on behalf of a torch.amp.GradScaler, which leaves two attributes for it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from halfstep._torch import local_tensors, scalers
from halfstep.errors import StepError


@dataclass(frozen=True)
class OuterScale:
    """The tensors that the scaler sets on the optimizer. After `unscale_` there is no scale."""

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
        if any(local_tensors.callers_sum(param) is not None for param in params):
            raise StepError(
                "GradScaler.unscale_ does not reach a main_grad that you fill yourself. Leave it "
                "out, and give the optimizer a max_grad_norm."
            )
        return 1.0, bool(self.found_inf)


@contextmanager
def answering(optimizer: Any) -> Iterator[OuterScale | None]:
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

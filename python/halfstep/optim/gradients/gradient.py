"""One parameter's gradient, from its first backward pass until it is cleared."""

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from halfstep._torch.tensor_internals import version_of
from halfstep.errors import StepError
from halfstep.ops import launching
from halfstep.optim.gradients.host_copy import HostCopy

if TYPE_CHECKING:
    from halfstep.optim.gradients.slot import Slot

_USED_UP = (
    "The step has used up this gradient. Read it before opt.step(), or read opt.report.grad_norm."
)
CLEARED = "This gradient was cleared before the ranks had averaged it. Clone it first."
_MARK = "_halfstep_scale"


class Scale:
    """The loss scale of one step. It stays on its device until someone needs the number."""

    def __init__(self, epoch: int, tensor: Tensor) -> None:
        self.epoch, self.tensor = epoch, tensor


def ratio(new: Scale | None, old: Scale | None) -> float:
    """The factor that takes a value from scale `old` to scale `new`. None is no scale."""
    if new is old:
        return 1.0
    return (1.0 if new is None else new.tensor.item()) / (1.0 if old is None else old.tensor.item())


class _Mark(NamedTuple):
    scale: Scale | None
    version: int

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # Pickling a tensor drops the tag.


def mark(tensor: Tensor, scale: Scale | None) -> None:
    """Notes which scale a plain tensor carries, for as long as nothing writes to it."""
    setattr(tensor, _MARK, _Mark(scale, version_of(tensor)))


def is_marked(tensor: object) -> bool:
    found = getattr(tensor, _MARK, None)
    return isinstance(found, _Mark) and found.version == version_of(tensor)


def scale_on(tensor: object, default: Scale | None = None) -> Scale | None:
    scale: Scale | None = getattr(tensor, _MARK).scale if is_marked(tensor) else default
    return scale


def was_edited_while_scaled(tensor: object) -> bool:
    scale = getattr(getattr(tensor, _MARK, None), "scale", None)
    return scale is not None and not is_marked(tensor)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Gradient:
    """A gradient worth `value * factor / scale`, averaged over the ranks if its `home` slot is.

    Only placeholders keep it alive, so its memory goes when `p.grad` is set to None.
    """

    def __init__(
        self,
        like: Tensor,
        dtype: torch.dtype,
        value: Tensor | None = None,
        scale: Scale | None = None,
        home: "Slot | None" = None,
    ) -> None:
        self.layout = torch.empty_like(like, dtype=dtype, device="meta")
        self.device = like.device
        self.value = value
        """This rank's part of the gradient, less what ZeRO has sent."""
        self.on_host: HostCopy | None = None
        """Takes the place of `value` while offload has the gradient."""
        self.scale = scale
        self.factor = 1.0
        self.clipped_by = 1.0
        self.norms: dict[float, float] = {}
        """The norms of the ranks' mean, by their order, with no factor or scale."""
        self.measured = False
        """Whether the norm was just read, so that a factor of at most 1 is a clip."""
        self.present = value is not None
        """Whether this rank has a gradient. Otherwise only other ranks may."""
        self.is_zero = False
        self.is_mean = False
        """Whether `value` is the ranks' mean, which the user is editing."""
        self.unscaled_loss = False
        self.foreign_scale = False
        self.differentiable = False
        self.stepped = False
        self.memory: Tensor | None = None
        """The values in the reported dtype, if this is a copy of a gradient."""
        self._looked_for_overflow = False
        self.gone: str | None = None
        """Why the gradient cannot be read, or None if it can."""
        self._copy: tuple[int, Tensor] | None = None
        self.move_to(home)

    @property
    def home(self) -> "Slot | None":
        return None if self._home is None else self._home()

    def move_to(self, home: "Slot | None") -> None:
        self._home = None if home is None else weakref.ref(home)

    def use_up(self) -> None:
        self.value, self.on_host, self.present, self.gone = None, None, False, _USED_UP

    def note_change(self) -> None:
        """Resets the cached facts, after a term was added to `value`."""
        self.norms, self.clipped_by = {}, 1.0
        self.is_zero = self.is_mean = self.measured = self.stepped = False
        self._looked_for_overflow = False

    def zeros(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(self.layout, dtype=dtype, device=self.device)

    def to_true(self) -> float:
        return self.factor * ratio(None, self.scale)

    # Reading.

    def own(self) -> Tensor | None:
        """This rank's part, where it is."""
        return self.value if self.on_host is None else self.on_host.read()

    def _on_device(self) -> Tensor | None:
        return self.value if self.on_host is None else self.on_host.read().to(self.device)

    def fetch(self) -> None:
        """Brings what is on the host back into `value`."""
        if self.on_host is not None:
            fetched = self.on_host.read().to(self.device)
            if self.value is not None:
                fetched = fetched.to(widened(fetched.dtype)).add_(self.value)
            self.value, self.on_host = fetched, None

    def _spread_over(self) -> "Slot | None":
        """The gradient's home, if the elements must come from the other ranks, else None."""
        if self.gone is not None:
            raise StepError(self.gone)
        if (home := self.home) is None:
            return None
        home.drain()
        return home if home.averaged and not self.is_mean else None

    def _note_overflow(self, values: Tensor | None) -> Tensor | None:
        """Records an overflow before the user can clamp it away, and returns `values`."""
        home = self.home
        if not (values is None or home is None or self.scale is None or self._looked_for_overflow):
            self._looked_for_overflow = True
            home.overflowed = home.overflowed or launching.ops_on(values).has_non_finite([values])
        return values

    def _laid_out(self, values: Tensor | None) -> Tensor:
        if values is None:
            return self.zeros(widened(self.layout.dtype))
        if values.stride() == self.layout.stride():
            return values
        return torch.empty_like(self.layout, dtype=values.dtype, device=self.device).copy_(values)

    def elements(self) -> Tensor:
        """All elements, which are still to be multiplied by `to_true()`."""
        home = self._spread_over()
        values = self._on_device() if home is None else home.mean(False)
        return self._laid_out(self._note_overflow(values))

    def norm_from_ranks(self, order: float) -> float | None:
        """The norm of the ranks' mean, with no factor or scale. None if `value` alone gives it."""
        if (home := self._spread_over()) is None:
            return 0.0 if self.value is None and self.on_host is None else None
        if order not in self.norms:
            home.owner.measure_means(order)
        return self.norms.get(order, 0.0)

    # Writing.

    def multiply(self, factor: float, may_be_clip: bool = False) -> None:
        if self.gone is not None:
            raise StepError(self.gone)
        self.factor *= factor
        if may_be_clip and self.measured and 0 < factor <= 1:
            self.clipped_by *= factor
        self.measured = False

    def replace(self, value: Tensor | None, clears: bool = False) -> None:
        """Replaces this rank's part by `value`, which has no factor or scale."""
        home = self.home
        if home is not None:
            home.drop_sent(is_replaced=not clears)
        self.value, self.scale, self.factor, self._copy = value, None, 1.0, None
        self.on_host = None
        self.present = self.present or value is not None or self.gone is not None
        self.norms, self.is_zero, self.is_mean, self.gone = {}, False, False, None
        if home is not None:
            home.show_sum()

    def zero(self) -> None:
        if (home := self.home) is not None:
            home.drain()
            home.overflowed = False
        self.replace(None if self.value is None else self.value.zero_(), clears=True)
        self.is_zero, self.clipped_by = True, 1.0
        self.unscaled_loss = self.foreign_scale = False

    def writable(self) -> Tensor:
        """The true values in float32 or wider, as the memory that the step will read."""
        home = self._spread_over()
        values = self._note_overflow(self._on_device() if home is None else home.mean(True))
        if values is None and not self.present:
            return self._laid_out(None)  # No rank has a gradient, and an edit must not make one.
        wide = self._laid_out(values).to(widened(self.layout.dtype))
        if (factor := self.to_true()) != 1:
            wide.mul_(factor)
        self.replace(wide)
        self.is_mean = True
        return wide

    def copy_to_send(self, scale: Scale | None, dtype: torch.dtype) -> Tensor:
        """`value` converted as by `convert`, but in a copy: an operator may yet write to it."""
        assert self.value is not None
        if scale is self.scale and dtype == self.value.dtype:
            return self.value
        if self._copy is None or self._copy[0] != version_of(self.value):
            self._copy = version_of(self.value), (self.value * ratio(scale, self.scale)).to(dtype)
        return self._copy[1]

    def note_sent(self, scale: Scale | None) -> None:
        """Notes that ZeRO stage 2 has taken `value`, or else its copy, which has `scale`."""
        self.scale = self.scale if self._copy is None else scale
        self.value, self._copy, self.is_mean = None, None, False

    def convert(self, scale: Scale | None, dtype: torch.dtype | None, fold: bool) -> None:
        """Gives `value` this scale and dtype. With `fold`, the factor goes into it too."""
        factor = 1.0 if self.is_zero else ratio(scale, self.scale) * (self.factor if fold else 1)
        home, self._copy = self.home, None
        if factor != 1:
            self.norms = {}
            if home is not None:
                home.drain()
                home.scale_sent(factor)
        self.scale, self.factor = scale, 1.0 if fold else self.factor
        if self.on_host is not None and factor != 1:
            on_host = self.on_host.read()
            self.on_host = HostCopy(on_host.to(widened(on_host.dtype)) * factor)
        if (value := self.value) is None:
            return
        if dtype not in (None, value.dtype):
            self.value = torch.mul(value.to(widened(value.dtype)), factor).to(dtype)
            if home is not None:
                home.show_sum()
        elif factor != 1:
            _scale(value, factor)


def _scale(tensor: Tensor, factor: float) -> None:
    """Scales in place in float32, where torch would first round the factor to 16 bits."""
    launching.ops_on(tensor).scale([tensor], factor)
    launching.note_change([tensor])


def norms_of(gradients: Sequence[Gradient], order: float) -> list[float]:
    """The true norm of each gradient. The local ones are measured together in one pass."""
    for gradient in gradients:  # An exchange may take in gradients that were local until then.
        gradient.norm_from_ranks(order)
    raw = [gradient.norm_from_ranks(order) for gradient in gradients]
    local = [g.own() for g, norm in zip(gradients, raw, strict=True) if norm is None]
    values = [value.resolve_conj() for value in local if value is not None]
    measured = iter(launching.each_norm(values, order))
    scales = {scale: ratio(None, scale) for scale in {g.scale for g in gradients}}
    return [
        (next(measured) if norm is None else norm) * abs(g.factor) * scales[g.scale]
        for g, norm in zip(gradients, raw, strict=True)
    ]

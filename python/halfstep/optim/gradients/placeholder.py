"""A tensor with no storage that stands in `p.grad`, and acts as the true gradient.

Norms and scalar factors touch no element. Every other operator runs on float32 values. A result
that torch would give in 16 bits is a placeholder too, so it can be assigned and loses no bit. Such
a copy also has memory, with its values rounded, since `p.data = ...` takes a tensor's storage.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from halfstep._torch import autograd, subclasses
from halfstep._torch.compiler import never_compiled
from halfstep._torch.subclasses import tree_leaves, tree_map_only
from halfstep.errors import StepError
from halfstep.optim.gradients.gradient import (
    Gradient,
    is_marked,
    mark,
    norms_of,
    ratio,
    scale_on,
    widened,
)

aten = torch.ops.aten
View = Callable[[Tensor], Tensor]


class Placeholder(Tensor):
    gradient: Gradient
    views: tuple[View, ...]
    """The view operations that lead from the gradient to this tensor."""
    is_whole: bool
    """Whether this tensor has each element of the gradient exactly once."""

    __torch_function__ = subclasses.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def of(
        gradient: Gradient,
        layout: Tensor | None = None,
        views: tuple[View, ...] = (),
        is_whole: bool = True,
    ) -> "Placeholder":
        like = gradient.layout if layout is None else layout
        if gradient.memory is None:
            made = subclasses.make_wrapper(
                Placeholder, like, gradient.layout.dtype, gradient.device
            )
        else:
            memory = reduce(lambda tensor, view: view(tensor), views, gradient.memory)
            made = subclasses.make_subclass(Placeholder, memory)
        made.gradient, made.views, made.is_whole = gradient, views, is_whole
        return made

    @staticmethod
    def copy_of(values: Tensor, dtype: torch.dtype) -> "Placeholder":
        """A placeholder that belongs to no parameter, and takes over the true `values`."""
        gradient = Gradient(values, dtype, values)
        gradient.memory = torch.empty_like(values, dtype=dtype).copy_(values)
        return Placeholder.of(gradient)

    def _viewed(self, tensor: Tensor) -> Tensor:
        return reduce(lambda viewed, view: view(viewed), self.views, tensor)

    def true_values(self) -> Tensor:
        """The unscaled values in float32 or wider, for reading only."""
        values = self._viewed(self.gradient.elements()).to(widened(self.dtype))
        return values if (factor := self.gradient.to_true()) == 1 else values * factor

    def writable(self) -> Tensor:
        """The unscaled values, to edit in place. Call `written` afterwards."""
        return self._viewed(self.gradient.writable())

    def written(self) -> None:
        if (memory := self.gradient.memory) is not None:
            values, factor = self.gradient.elements(), self.gradient.factor
            memory.data.copy_(values if factor == 1 else values * factor)

    # Overrides of the Tensor methods that would read the storage.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if isinstance(other, Placeholder) and other.gradient is self.gradient and not other.views:
            return
        home = self.gradient.home
        is_gone = isinstance(other, Placeholder) and other.gradient.gone is not None
        if (other.shape, other.device, other.dtype) == (self.shape, self.device, self.dtype):
            if not (is_gone and self.gradient.gone is not None):
                self.detach().copy_(other)
        elif self.gradient.memory is not None:
            values = other.true_values() if isinstance(other, Placeholder) else other
            made = Placeholder.copy_of(values.to(widened(other.dtype), copy=True), other.dtype)
            Tensor.data.__set__(self, made.gradient.memory)  # type: ignore[attr-defined]
            vars(self).update(vars(made))
        elif home is not None and not self.views and other.dtype == home.param.dtype:
            # `Module.to` has converted the parameter.
            home.param.grad = None if is_gone else other
        elif (other.shape, other.device) == (self.shape, self.device):
            self.detach().copy_(other)
        else:
            raise StepError("This gradient keeps its shape and device. Assign to p.grad instead.")

    def share_memory_(self) -> "Placeholder":
        return self  # Another process gets a copy.

    def tolist(self) -> Any:
        return self.true_values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.true_values().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        home = self.gradient.home
        # Printing, as a debugger does, must neither fail nor wait for other ranks.
        if self.gradient.gone or (home is not None and home.averaged and not self.gradient.is_mean):
            return f"<halfstep gradient of shape {list(self.shape)} and {self.dtype}>"
        return repr(self.true_values())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.dim() == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.true_values().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        if self.gradient.gone is not None:
            return torch.zeros_like(self)
        return self.detach().clone()

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind is not cls for kind in types):
            return NotImplemented  # A DTensor comes back with its local tensor.
        if not torch.is_inference_mode_enabled():
            return _dispatch(op, args, kwargs)
        # Here torch has not taken composite operators apart, and new tensors would be read-only.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        with torch.inference_mode(False), torch.no_grad():
            return _dispatch(op, args, kwargs)


subclasses.support_foreach(Placeholder)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.is_view and op is not aten.view.dtype:
        return _view(op, args, kwargs)
    if autograd.in_backward() and (result := _in_backward(op, args, kwargs)) is not NotImplemented:
        return result
    shortcut = _SHORTCUTS.get(op.overloadpacket)
    if shortcut is not None and "out" not in kwargs:
        result = shortcut(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
    if torch.Tag.inplace_view in op.tags or op is aten.view.dtype:
        return _on_memory(op, args, kwargs)
    if _edits_offloaded_ones(op, args):
        for i in range(len(args[0])):  # Together they may not fit on the GPU.
            op(*(arg[i : i + 1] if isinstance(arg, list) else arg for arg in args), **kwargs)
        return None
    return _on_true_values(op, args, kwargs)


def _edits_offloaded_ones(op: Any, args: Any) -> bool:
    """Whether `op` works in place on a list of several tensors, each by itself."""
    name = op.overloadpacket.__name__
    if not (name.startswith("foreach_", 1) and name.endswith("_") and len(args[0]) > 1):
        return False
    is_offloaded = (isinstance(t, Placeholder) and t.gradient.on_host for t in args[0])
    return any(is_offloaded) and not any(isinstance(a, Tensor) and a.dim() for a in args)


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a view operator lazily, since the gradient's memory may change before its use."""
    base, rest = args[0], args[1:]
    if op in (aten.detach.default, aten.alias.default):
        return Placeholder.of(base.gradient, base, base.views, base.is_whole)
    layouts = op(_layout_of(base), *rest, **kwargs)

    def placeholder(layout: Tensor, view: View) -> Placeholder:
        keeps_all = layout.numel() == base.numel() and op in _RESHAPES
        return Placeholder.of(
            base.gradient, layout, (*base.views, view), base.is_whole and keeps_all
        )

    def item(index: int) -> View:
        return lambda tensor: op(tensor, *rest, **kwargs)[index]

    if isinstance(layouts, Tensor):
        return placeholder(layouts, lambda tensor: op(tensor, *rest, **kwargs))
    return [placeholder(layout, item(index)) for index, layout in enumerate(layouts)]


def _on_memory(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, rest = args[0], args[1:]
    if not isinstance(tensor, Placeholder) or (memory := tensor.gradient.memory) is None:
        raise StepError(f"{op} needs the memory of a gradient that halfstep keeps. Clone it first.")
    if op is aten.view.dtype:
        return op(tensor._viewed(memory), *rest)
    view = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    if op.overloadpacket not in (aten.squeeze_, aten.unsqueeze_, aten.t_, aten.transpose_):
        raise StepError(f"{op} cannot change a copy of a gradient. Call float() on it first.")
    subclasses.without_dispatch(op, *args, **kwargs)
    tensor.views += (lambda viewed: view(viewed, *rest, **kwargs),)  # type: ignore[misc]
    return tensor


def _in_backward(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator of DDP or FSDP that comes before a hook has restored the scaled tensor."""
    found = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Placeholder)]
    if len(found) != 1 or found[0].views or found[0].gradient.differentiable:
        return NotImplemented
    if (home := found[0].gradient.home) is None:
        return NotImplemented
    if op is aten.add_.Tensor and found[0] is args[0]:
        home.open_pass().add_(*args[1:], **kwargs)
        return args[0]
    if autograd.is_accumulating() and op.overloadpacket in (aten.mul, aten.div, aten.copy_):
        return op(*tree_map_only(Placeholder, lambda _: home.open_pass(), args), **kwargs)
    return NotImplemented


def _on_true_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = subclasses.written_by(op, args, kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    narrow = next(tensor.dtype for tensor in tensors if isinstance(tensor, Placeholder))
    wide = widened(narrow)

    def is_narrow(tensor: Tensor) -> bool:
        return tensor.dtype == narrow and op.namespace == "aten"

    def target(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Placeholder):
            return tensor.writable()
        return tensor.to(wide) if is_narrow(tensor) else tensor

    real = {id(tensor): target(tensor) for tensor in written}

    def unwrap(tensor: Tensor) -> Tensor:
        if id(tensor) in real:
            return real[id(tensor)]
        if isinstance(tensor, Placeholder):
            if op.overloadpacket in _NEED_NO_VALUES:
                return torch.empty_like(_layout_of(tensor), dtype=wide, device=tensor.device)
            return tensor.true_values()
        values = tensor.to(wide) if is_narrow(tensor) else tensor
        return values if (scale := scale_on(tensor)) is None else values * ratio(None, scale)

    asked = kwargs.get("dtype")
    inner_args, inner_kwargs = tree_map_only(Tensor, unwrap, (args, kwargs))
    result = op(*inner_args, **inner_kwargs | ({"dtype": wide} if asked == narrow else {}))
    for tensor in written:
        if isinstance(tensor, Placeholder):
            tensor.written()
            if op.namespace == "aten":  # A collective may still be writing.
                _offload_again(tensor.gradient)
        elif (values := real[id(tensor)]) is not tensor:
            (tensor if tensor.shape == values.shape else tensor.resize_(values.shape)).copy_(values)
    promotes = any(t.dtype == wide and t.dim() > 0 for t in tensors)
    poses = asked == narrow != wide or (asked is None and not promotes and op.namespace == "aten")
    given = {id(real[id(tensor)]): tensor for tensor in written}
    scalars = all(tensor.dim() == 0 for tensor in tensors)

    def wrap(tensor: Tensor) -> Tensor:
        if id(tensor) in given:
            return given[id(tensor)]  # type: ignore[no-any-return]
        if not poses or tensor.dtype != wide or wide == narrow or (tensor.dim() == 0) != scalars:
            if op.overloadpacket not in _NEED_NO_VALUES:
                mark(tensor, None)
            return tensor
        return Placeholder.copy_of(tensor, narrow)

    return tree_map_only(Tensor, wrap, result)


def _offload_again(gradient: Gradient) -> None:
    """After an edit, so that a loop over all gradients does not fill the GPU."""
    if (home := gradient.home) is not None:
        home.offload(gradient)


def _layout_of(placeholder: Placeholder) -> Tensor:
    return placeholder._viewed(placeholder.gradient.layout)


# Operators that touch no element. Each returns NotImplemented for a call that needs them after all.


def _whole(tensor: Any) -> Gradient | None:
    """The gradient of which `tensor` has all elements. None for a part or a copy."""
    is_whole = isinstance(tensor, Placeholder) and tensor.is_whole
    return tensor.gradient if is_whole and tensor.gradient.memory is None else None


def _whole_or_copy(tensor: Any) -> Gradient | None:
    """As `_whole`, also for a copy: `Module.to` leaves one in `grad`, whose clip must count."""
    return tensor.gradient if isinstance(tensor, Placeholder) and tensor.is_whole else None


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        usable = value.numel() == 1 and not value.is_complex() and type(value) is Tensor
        return value.item() if usable else None
    return float(value) if isinstance(value, int | float) else None


def _norms(tensors: list[Tensor], order: Any, dtype: torch.dtype | None) -> list[Tensor]:
    """The norm of each tensor, in any mix of placeholders and plain tensors."""
    order = 2.0 if order is None else float(order)
    ours = {
        index: gradient
        for index, tensor in enumerate(tensors)
        if (gradient := _whole_or_copy(tensor))
        if order >= 1 and (order == 2 or not tensor.is_complex())
    }
    found: dict[int, Tensor] = {}
    if ours:
        first = tensors[next(iter(ours))]
        kind = widened(dtype or first.dtype).to_real()
        norms = torch.tensor(norms_of([*ours.values()], order), dtype=kind, device=first.device)
        found = dict(zip(ours, norms.unbind(), strict=True))
    for gradient in ours.values():
        gradient.measured = True
    return [
        found[index] if index in found else _plain_norm(tensor, order, dtype)
        for index, tensor in enumerate(tensors)
    ]


def _plain_norm(tensor: Tensor, order: float, dtype: torch.dtype | None) -> Tensor:
    values = tensor.true_values() if isinstance(tensor, Placeholder) else tensor
    norm: Tensor = torch.linalg.vector_norm(values, order, dtype=widened(dtype or values.dtype))
    return norm


def _norm(
    op: Any,
    tensor: Tensor,
    order: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    if keepdim or (dim and len(dim) != tensor.dim()):
        return NotImplemented
    return _norms([tensor], order, dtype)[0]


def _foreach_norm(op: Any, tensors: list[Tensor], order: Any = 2, dtype: Any = None) -> Any:
    return _norms(tensors, order, dtype)


def _multiply(op: Any, tensor: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    gradient, number = _whole_or_copy(tensor), _number(other)
    if gradient is None or number is None or rounding_mode is not None:
        return NotImplemented
    _multiply_by(gradient, number, op.overloadpacket is aten.div_)
    if isinstance(tensor, Placeholder):
        tensor.written()
    return tensor


def _multiply_by(gradient: Gradient, number: float, divides: bool) -> None:
    if divides:
        gradient.multiply(math.copysign(math.inf, number) if number == 0 else 1 / number)
    else:
        gradient.multiply(number, may_be_clip=True)


def _foreach_multiply(op: Any, tensors: list[Tensor], others: Any) -> None:
    divides = op.overloadpacket is subclasses.foreach_div_
    one = None if isinstance(others, list | tuple) else _number(others)
    for index, tensor in enumerate(tensors):
        other = others[index] if isinstance(others, list | tuple) else others
        if one is not None and (gradient := _whole(tensor)) is not None:
            _multiply_by(gradient, one, divides)
        else:
            tensor.div_(other) if divides else tensor.mul_(other)


def _zero(op: Any, tensor: Tensor) -> Any:
    if (gradient := _whole(tensor)) is None:
        return NotImplemented
    gradient.zero()
    return tensor


def _foreach_zero(op: Any, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


def _copy(op: Any, tensor: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if (gradient := _whole(tensor)) is None or not isinstance(tensor, Placeholder):
        return NotImplemented
    values = source.true_values() if isinstance(source, Placeholder) else source
    if (home := gradient.home) and not gradient.present and home.stays_unused_with(values):
        return tensor
    own = torch.empty_like(gradient.layout, dtype=widened(tensor.dtype), device=tensor.device)
    tensor._viewed(own).copy_(values)
    gradient.replace(own)
    gradient.scale = scale_on(source)
    _offload_again(gradient)
    return tensor


def _add(op: Any, tensor: Tensor, other: Any, alpha: Any = 1) -> Any:
    """`add_` of a result of `autograd.grad`, which pipelines accumulate by hand."""
    home = tensor.gradient.home if isinstance(tensor, Placeholder) and not tensor.views else None
    if home is None or isinstance(other, Placeholder) or not isinstance(other, Tensor):
        return NotImplemented
    if is_marked(other) and other.shape == tensor.shape:
        home.add(other if alpha == 1 else other * alpha, scale_on(other))
        return tensor
    if home.is_filled_by_hand() and other.dim() > 0:
        raise StepError(
            "This gradient came from autograd.grad with a loss scale, and halfstep cannot tell "
            "whether what is added to it carries that scale. Add autograd's results as they are."
        )
    return NotImplemented


def _to_copy(op: Any, tensor: Placeholder, **kwargs: Any) -> Any:
    """`Module.to` on a gradient that the step has left unreadable: the copy is unreadable too."""
    gradient, device = tensor.gradient, kwargs.get("device") or tensor.device
    needs_ranks = gradient.stepped and gradient.home is not None and gradient.home.averaged
    if gradient.gone is None and not (needs_ranks and device != tensor.device):
        return NotImplemented
    unreadable = Gradient(_layout_of(tensor), kwargs.get("dtype") or tensor.dtype)
    unreadable.device = torch.empty(0, device=device).device  # A tensor on "cpu:0" says "cpu".
    unreadable.use_up()
    return Placeholder.of(unreadable)


def _unscale(op: Any, tensors: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """The operator behind `GradScaler.unscale_`."""
    ours = [gradient for tensor in tensors if (gradient := _whole(tensor)) and not gradient.gone]
    others = [tensor for tensor in tensors if _whole(tensor) is None]
    if any(isinstance(tensor, Placeholder) for tensor in others):
        _on_true_values(op, (others, found_inf, inverse), {})
    elif others:
        op(others, found_inf, inverse)
    if not all(map(math.isfinite, norms_of(ours, 2.0))):
        found_inf.fill_(1)
    factor = inverse.item()
    for gradient in ours:
        gradient.multiply(factor)


def _all_reduce(op: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """All-reduces the local part: a sum, as of tied weights, commutes with the average."""
    gradient = _whole(tensors[0]) if len(tensors) == 1 else None
    home = None if gradient is None else gradient.home
    if gradient is None or home is None:
        return NotImplemented
    gradient.fetch()
    if (dtype := home.dtype_to_send()) is None:
        return NotImplemented
    home.drain()
    gradient.convert(None, dtype, fold=True)
    gradient.note_change()
    assert gradient.value is not None
    torch.autograd.graph.increment_version([gradient.value])
    work = op([gradient.value], *args, **kwargs)[1]
    if home.offloads:
        subclasses.wait_for(work)
        home.offload(gradient)
    return tensors, work


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.linalg_vector_norm: _norm,
    aten.norm: _norm,
    subclasses.foreach_norm: _foreach_norm,
    aten.mul_: _multiply,
    aten.div_: _multiply,
    subclasses.foreach_mul_: _foreach_multiply,
    subclasses.foreach_div_: _foreach_multiply,
    aten.zero_: _zero,
    subclasses.foreach_zero_: _foreach_zero,
    aten.copy_: _copy,
    aten.add_: _add,
    subclasses.to_copy: _to_copy,
    subclasses.amp_unscale_: _unscale,
}
if torch.distributed.is_available():
    _SHORTCUTS[torch.ops.c10d.allreduce_] = _all_reduce
_RESHAPES = {aten.view.default, aten.t.default, aten.transpose.int, aten.permute.default}
_RESHAPES |= {aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.slice.Tensor}
_NEED_NO_VALUES = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_NEED_NO_VALUES |= {aten.rand_like, aten.randn_like, aten.new_empty, aten.new_zeros, aten.new_full}
_NEED_NO_VALUES |= {aten.new_empty_strided, aten.new_ones, aten.is_same_size, aten.is_pinned}

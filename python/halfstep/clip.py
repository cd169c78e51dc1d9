"""torch's clip_grad_norm_, right in every layout."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from halfstep import _native, _params
from halfstep._params import Group
from halfstep._torch import local_tensors
from halfstep._values import norm_order, number
from halfstep.distributed import communicator
from halfstep.distributed.names import Names
from halfstep.distributed.parallel import Choice, choose, raise_on_all_ranks, refuse_if_in_doubt
from halfstep.distributed.placement import placed
from halfstep.errors import ArgumentError, NonFiniteError
from halfstep.optim.engine import Engine, GivenGradients
from halfstep.optim.gradients import deferred_work
from halfstep.optim.gradients.gradient import Gradient, norms_of
from halfstep.optim.gradients.slot import slot_of
from halfstep.optim.groups import bare_groups

_CACHE = "_halfstep_clipper"


class _Clipper:
    """An engine that only clips. It is cached on the first parameter, so set-up happens once."""

    def __init__(self, groups: list[Group], modules: list[nn.Module], key: object) -> None:
        self._key = key
        self.engine = Engine(groups, Names(modules), "external", False, loss_scale=1.0)

    def suits(self, groups: list[Group], key: object) -> bool:
        return self._key == key and self.engine.has_params(groups)

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        return tuple, ()  # Pickling a parameter drops the cache.


def _kept_by_optimizers(params: list[Tensor], averages: bool) -> dict[int, Gradient]:
    """The gradients for which `grad` holds only a placeholder, by parameter index."""
    kept = {}
    for index, param in enumerate(params):
        if (slot := slot_of(param)) is None or (gradient := slot.owner.expose(slot)) is None:
            continue
        if averages and not slot.averaged:
            raise ArgumentError(
                "These gradients are kept by an optimizer that does not average them. Give that "
                "the same Parallel(data=group)."
            )
        kept[index] = gradient
    return kept


def _fill_in(engine: Engine, lacking: list[Tensor]) -> None:
    """Collective. Gives a zero `grad` to parameters that have one only on other ranks."""
    norms = engine.native.grad_norms(torch.get_num_threads())
    for param in lacking:
        index = engine.native.index_of(param)
        if index is not None and norms[index] is not None:
            param.grad = torch.zeros_like(param, dtype=getattr(param, "grad_dtype", None))


def _resolve_views(params: list[Tensor]) -> None:
    """Resolves conjugated or negated gradients, of which the engine would clip only a copy."""
    for param in params:
        grad = getattr(param, "grad", None)
        if grad is not None and (grad.is_conj() or grad.is_neg()):
            param.grad = grad.resolve_conj().resolve_neg()


def clip_grad_norm_(
    parameters: Tensor | _params.Params,
    max_norm: float,
    norm_type: float | str = 2.0,
    parallel: Choice = None,
    *,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips gradients in place by the whole model's norm, however it is split over ranks.

    This is `torch.nn.utils.clip_grad_norm_` for every parallel layout, and it works with any
    optimizer. With a halfstep optimizer, `max_grad_norm` does the same inside the step.

    All ranks must call it wherever they would have to call `step` on an optimizer with the same
    `parallel`. On a GPU it waits for the result.

    Args:
        parameters: a tensor, or anything that an optimizer takes as `params`. A pipeline needs
            the parameters' names, so pass its modules. Replicated experts need parameter groups
            with a "data_group".
        max_norm: the norm to clip to.
        norm_type: the order of the norm: any p >= 1, or inf.
        parallel: as for an optimizer.
        error_if_nonfinite: raise `NonFiniteError`, and clip nothing, if the norm is not finite.
        foreach: has no effect. It is accepted because torch's function takes it.

    Returns:
        The norm before clipping, as a float64 tensor.
    """
    groups, modules = bare_groups([parameters] if isinstance(parameters, Tensor) else parameters)
    params = list(_params.listed(groups))
    chosen = choose(parallel, params, groups)
    communicator.note_device(params)
    world = _native.Alone() if chosen is None else communicator.connect(chosen.group)
    labels = [(group.get("param_names"), group.get("data_group")) for group in groups]
    averages = chosen is not None and any(d is not None for _, d in [(0, chosen.data), *labels])
    deferred_work.finalize_gradients(params)
    local_tensors.sum_partial_gradients(params)

    with raise_on_all_ranks(world):
        limit, order = number("max_norm", max_norm), norm_order(norm_type)
        _params.check_norm_type(order, params)
        _resolve_views(params)
        kept = _kept_by_optimizers(params, averages)
        key = (chosen, labels, list(map(id, modules)), list(map(placed, params)))
        clipper = getattr(params[0], _CACHE, None) if params else None
        if not (isinstance(clipper, _Clipper) and clipper.suits(groups, key)):
            clipper = _Clipper(groups, modules, key)
            is_mean = any(g.home is not None and g.home.averaged for g in kept.values())
            if parallel is None and chosen is None and not is_mean:
                refuse_if_in_doubt(params, modules)
        engine = clipper.engine
        given = [None if index in kept else ... for index in range(len(params))]
        gradients = engine.bind(groups, {}, lambda: GivenGradients(given))
    norms = dict(zip(kept, norms_of([*kept.values()], order), strict=True))
    known = [norms.get(index) for index in range(len(params) if kept else 0)]
    if chosen is not None:
        trained = (p for p in params if averages and p.requires_grad)
        lacking = [p for p in trained if local_tensors.gradient_of(p) is None]
        needs = b"" if engine.placed and engine.native.knows_layout() else b"s"
        # If one rank must set up anew, or lacks a gradient, all take part.
        needs = b"".join(_native.gather(world, needs + (b"g" if lacking else b"")))
        if b"s" in needs:
            engine.distribute(chosen, groups, trains=False)
        if b"g" in needs:
            _fill_in(engine, lacking)
            gradients = engine.bind(groups, {}, lambda: GivenGradients(given))
    if params:
        setattr(params[0], _CACHE, clipper)

    native, threads = engine.native, torch.get_num_threads()
    measure = partial(native.clip_gradients, math.inf, order, threads, known)
    if error_if_nonfinite and not math.isfinite(measure()):
        raise NonFiniteError(f"The gradients' norm of order {order} is non-finite.")
    norm = native.clip_gradients(limit, order, threads, known)
    for gradient in () if math.isinf(limit) else kept.values():
        gradient.measured = True
        gradient.multiply(min(limit / (norm + 1e-6), 1.0), may_be_clip=True)
    torch.autograd.graph.increment_version(gradients)
    return torch.tensor(norm, dtype=torch.float64, device=params[0].device if params else "cpu")

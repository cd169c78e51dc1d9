"""torch's clip_grad_norm_, right in every layout."""

import math

import torch
from torch import Tensor, nn

from halfstep import _deferred, _groups, _local, _native, _torch_comm
from halfstep._backward_hooks import is_under_zero
from halfstep._groups import Group
from halfstep._link import Link
from halfstep._names import Names
from halfstep._values import norm_order, number
from halfstep.errors import ArgumentError, NonFiniteError
from halfstep.parallel import Choice, choose, refuse_if_in_doubt, together
from halfstep.placement import placed

_CACHE = "_halfstep_clipper"


class _Clipper:
    """An engine that never steps. It lives on the first parameter, so set-up happens once."""

    def __init__(self, groups: list[Group], modules: list[nn.Module], key: object) -> None:
        self._key = key
        self.link = Link(Names(modules), "sgd", lambda _: _native.Hyperparameters())
        self.link.start(groups, loss_scale=1.0)

    def suits(self, groups: list[Group], key: object) -> bool:
        return self._key == key and self.link.engine.same_params(groups)

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        return tuple, ()  # A saved parameter leaves it behind.


def _settle_gradients(params: list[Tensor]) -> None:
    """Collective. Makes the gradients whole, for a reader other than their optimizer."""
    held = set(map(id, params))
    _deferred.settle(lambda param: id(param) in held)
    for param in params if _local.summed else ():
        if param not in _local.summed:
            continue
        if _local.summed[param].under_ddp:
            raise ArgumentError(
                "With DDP and accumulate_in_fp32, only the step averages the gradients. Give the "
                "optimizer a max_grad_norm, and read its report."
            )
        _local.add_to_sum(param)
    _local.sum_partial_gradients(params)


def _fill_in(link: Link, groups: list[Group], lacking: list[Tensor]) -> list[Tensor]:
    """Collective. Another optimizer sees only `grad`, so all ranks need one for a mean."""
    norms = link.engine.grad_norms(torch.get_num_threads())
    for param in lacking:
        index = link.engine.index_of(param)
        if index is not None and norms[index] is not None:
            param.grad = torch.zeros_like(param, dtype=getattr(param, "grad_dtype", None))
    return link.bind(groups, {})[1]


def _resolve_views(params: list[Tensor]) -> None:
    """The engine reads such a gradient through a copy, and would clip only that."""
    for param in params:
        grad = getattr(param, "grad", None)
        if grad is not None and (grad.is_conj() or grad.is_neg()):
            param.grad = grad.resolve_conj().resolve_neg()


def clip_grad_norm_(
    parameters: Tensor | _groups.Params,
    max_norm: float,
    norm_type: float | str = 2.0,
    parallel: Choice = None,
    *,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips the gradients in place by the norm of the unsplit model, and returns that in float64.

    It is collective where an optimizer with the same `parallel` would be. Modules give the
    parameters names, which a pipeline needs, and groups may have a "data_group".
    `foreach` is accepted for torch's sake.
    """
    groups, modules = _groups.bare([parameters] if isinstance(parameters, Tensor) else parameters)
    params = list(_groups.listed(groups))
    chosen = choose(parallel, params, groups)
    world = _native.Alone() if chosen is None else _torch_comm.connect(chosen.group)
    _settle_gradients(params)

    with together(world):
        if any(map(is_under_zero, params)):
            raise ArgumentError(
                "Under ZeRO no rank has the averaged gradients to clip. Give the optimizer a "
                "max_grad_norm."
            )
        limit, order = number("max_norm", max_norm), norm_order(norm_type)
        _groups.check_norm_type(order, params)
        _resolve_views(params)
        labels = [(group.get("param_names"), group.get("data_group")) for group in groups]
        key = (chosen, labels, list(map(id, modules)), list(map(placed, params)))
        clipper = getattr(params[0], _CACHE, None) if params else None
        if not (isinstance(clipper, _Clipper) and clipper.suits(groups, key)):
            clipper = _Clipper(groups, modules, key)
            if parallel is None and chosen is None:
                refuse_if_in_doubt(params, modules)
        link = clipper.link
        _, gradients = link.bind(groups, {})
    if chosen is not None:
        averages = chosen.data is not None or any(data is not None for _, data in labels)
        lacking = [
            p for p in params if averages and p.requires_grad and _local.gradient_of(p) is None
        ]
        needs = b"" if link.placed and link.engine.knows_layout() else b"s"
        # If one rank must set up anew, or lacks a gradient, all take part.
        needs = b"".join(_native.gather(world, needs + (b"g" if lacking else b"")))
        if b"s" in needs:
            link.distribute(chosen, groups)
        if b"g" in needs:
            gradients = _fill_in(link, groups, lacking)
    if params:
        setattr(params[0], _CACHE, clipper)

    engine, threads = link.on_stream(), torch.get_num_threads()
    if error_if_nonfinite and not math.isfinite(engine.clip_gradients(math.inf, order, threads)):
        raise NonFiniteError(f"The gradients' norm of order {order} is non-finite.")
    norm = engine.clip_gradients(limit, order, threads)
    torch.autograd.graph.increment_version(gradients)
    return torch.tensor(norm, dtype=torch.float64, device=params[0].device if params else "cpu")

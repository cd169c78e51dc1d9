"""torch's clip_grad_norm_, right in every layout."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from halfstep import _groups, _local, _native, _torch_comm
from halfstep._link import Link
from halfstep._names import Names
from halfstep._values import norm_order, number
from halfstep.errors import NonFiniteError
from halfstep.parallel import Choice, Parallel, choose, together, warn_if_in_doubt

_CACHE = "_halfstep_clipper"


class _Clipper:
    """An engine that never steps. It lives on the first parameter, so set-up happens once."""

    def __init__(self, params: list[Tensor], modules: list[nn.Module], parallel: Parallel | None):
        self.parallel = parallel
        self.groups = [{"params": params}]
        self.link = Link(Names(modules), lambda _: _native.Hyperparameters(0, 0, 0, 0, 0, False))
        self.link.start(self.groups, loss_scale=1.0)

    def suits(self, params: list[Tensor], parallel: Parallel | None) -> bool:
        return self.parallel == parallel and self.link.engine.matches([{"params": params}], {})

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        return tuple, ()  # A saved parameter leaves it behind.


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor] | _groups.Models,
    max_norm: float,
    norm_type: float | str = 2.0,
    parallel: Choice = None,
    *,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips the gradients in place by the norm of the unsplit model, and returns that in float64.

    It is collective where an optimizer with the same `parallel` would be. Modules give the
    parameters names, which a pipeline needs. `foreach` is accepted for torch's sake.
    """
    items, modules = _groups.flatten([parameters] if isinstance(parameters, Tensor) else parameters)
    params = list({id(param): param for param in items}.values())
    chosen = choose(parallel, params)
    world = _native.Alone() if chosen is None else _torch_comm.connect(chosen.group)
    _local.settle_gradients(params)

    with together(world):
        limit, order = number("max_norm", max_norm), norm_order(norm_type)
        clipper = getattr(params[0], _CACHE, None) if params else None
        if not (isinstance(clipper, _Clipper) and clipper.suits(params, chosen)):
            clipper = _Clipper(params, modules, chosen)
            if parallel is None and chosen is None:
                warn_if_in_doubt(modules, stacklevel=2)
        _, gradients = clipper.link.bind(clipper.groups, {})
    # If one rank must set up anew, all must.
    if chosen is not None and any(_native.gather(world, b"" if clipper.link.placed else b"new")):
        clipper.link.distribute(chosen, clipper.groups)
    if params:
        setattr(params[0], _CACHE, clipper)

    engine, threads = clipper.link.on_stream(), torch.get_num_threads()
    if error_if_nonfinite and not math.isfinite(engine.clip_gradients(math.inf, order, threads)):
        raise NonFiniteError(f"The gradients' norm of order {order} is non-finite.")
    norm = engine.clip_gradients(limit, order, threads)
    torch.autograd.graph.increment_version(gradients)
    return torch.tensor(norm, dtype=torch.float64, device=params[0].device if params else "cpu")

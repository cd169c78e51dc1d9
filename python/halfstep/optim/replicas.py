"""Finding replicas that have drifted apart."""

from typing import Any

from halfstep import _params
from halfstep._torch import owners
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.names import Names
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.replicas import compare_replicas
from halfstep.errors import ArgumentTypeError
from halfstep.optim.groups import bare_groups
from halfstep.optim.optimizer import Optimizer
from halfstep.report import Mismatch


def check_replicas(
    source: Optimizer | _params.Params, parallel: Parallel | None = None
) -> list[Mismatch]:
    """Checks that all replicas have the same weights and optimizer state, also under plain DDP.

    Every rank must call it. The ranks compare fingerprints, in which one flipped bit always shows.
    A quantised weight is compared by its inner tensors.

    Args:
        source: a halfstep optimizer. To compare only weights, pass modules, parameters or
            parameter groups, whose "data_group" says which ranks hold the same experts.
        parallel: the ranks to compare. The default is the optimizer's, or else the world.

    Returns:
        A `Mismatch` for each tensor that differs, or an empty list. All ranks get the same list.
    """
    if parallel is not None and not isinstance(parallel, Parallel):
        raise ArgumentTypeError(f"parallel must be a Parallel or None, not {parallel!r}.")
    if isinstance(source, Optimizer):
        return source._check_replicas(parallel)
    parallel = parallel or Parallel()
    with raise_on_all_ranks(communicator.connect(parallel.group)):
        groups, modules = bare_groups(source)
        data_groups = _data_groups_of_experts(groups)
    return compare_replicas(parallel, groups, Names(modules), data_groups=data_groups)


def _data_groups_of_experts(groups: list[_params.Group]) -> dict[int, Any]:
    """The experts' data groups by parameter id, from live optimizers: modules do not say."""
    lacking = (group for group in groups if group.get("data_group") is None)
    experts = {id(param) for param in _params.listed(lacking) if param_attributes.is_expert(param)}

    def known_to(optimizer: Optimizer) -> dict[int, Any]:
        # Lightning's proxy has no engine of its own, and a failed constructor leaves none.
        held = optimizer.param_groups if "_engine" in vars(optimizer) else []
        pairs = ((id(p), group.get("data_group")) for group in held for p in group["params"])
        return {key: data for key, data in pairs if key in experts and data is not None}

    found = owners.living(Optimizer, lambda optimizer: bool(known_to(optimizer))) if experts else []
    return {key: data for optimizer in found for key, data in known_to(optimizer).items()}

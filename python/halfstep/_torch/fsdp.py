"""The private state of FSDP: FSDP1's flat parameters, and the gathered weights of both versions."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from halfstep._torch import local_tensors
from halfstep._torch.owners import instances

FLAT_PARAM = "_flat_param"  # The name under which FSDP1 registers a flat parameter.
sharded_size = attrgetter("_sharded_size")
gathered_from = attrgetter("_sharded_param_data")  # The flat view of an FSDP2 parameter's shard.


def is_fsdp1(param: Tensor) -> bool:
    return bool(getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False))


def is_flat(param: Tensor) -> bool:
    return bool(getattr(param, "_is_flat_param", False))


def is_managed(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def handles_of(wanted: set[int], modules: Iterable[nn.Module]) -> list[Any]:
    """The FSDP1 handles that include those of the parameters with these ids."""
    if not wanted:
        return []
    handle_type = sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle
    attached = (getattr(inner, "_handle", None) for module in modules for inner in module.modules())
    handles = [handle for handle in attached if isinstance(handle, handle_type)]
    flats = [handle.flat_param for handle in handles]
    if wanted <= {*map(id, flats), *(id(p) for flat in flats for p, _, _ in original_params(flat))}:
        return handles
    # A parameter has no way back to its handle, and the modules were not given.
    return instances(handle_type)


def original_params(flat: Any) -> Iterator[tuple[Any, ...]]:
    """The parameters that `use_orig_params` keeps, each with its shape and shard info."""
    return zip(flat._params or (), flat._shapes, flat._shard_param_infos, strict=False)


def named_originals(flat: Any) -> Iterator[tuple[list[str], Any, Any]]:
    """The names, tied ones included, shape and shard info of each parameter inside `flat`."""
    ties = [
        (_joined(t.prim_module_name, t.prim_param_name), _joined(t.module_name, t.param_name))
        for t in flat._shared_param_infos
    ]
    for name, shape, info in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
        yield [name, *(alias for first, alias in ties if first == name)], shape, info


def _joined(module: str, leaf: str) -> str:
    return f"{module}.{leaf}" if module else leaf


def params_by_id(modules: Iterable[nn.Module]) -> dict[int, Any]:
    """FSDP2's record of each parameter that it shards, by the id of the sharded parameter."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    units: list[Any] = [inner for module in modules for inner in module.modules()]
    states = [unit._get_fsdp_state() for unit in units if isinstance(unit, kind)]
    # Older versions of PyTorch have one group for each module.
    groups = (
        group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if group is not None
    )
    return {id(found.sharded_param): found for group in groups for found in group.fsdp_params}


def reshard(params: Sequence[Tensor], modules: Sequence[nn.Module]) -> None:
    """Drops the gathered weights that FSDP keeps after a forward with no backward.

    They may stand in for the parameters, and the next forward would use them despite a load.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    units: list[Any] = [inner for module in modules for inner in module.modules()]
    if not modules and any(is_fsdp1(p) or local_tensors.is_dtensor(p) for p in params):
        # A parameter has no way back to its module.
        units = instances(nn.Module)
    for unit in units:
        if isinstance(unit, getattr(fsdp, "FSDPModule", ())):
            unit.reshard()  # type: ignore[union-attr]
        elif isinstance(unit, fsdp.FullyShardedDataParallel):
            handle = vars(unit).get("_handle")
            has_run = handle is not None and hasattr(handle.flat_param, "_full_param_padded")
            if has_run and handle._training_state.name == "IDLE" and not handle.needs_unshard():
                fsdp._runtime_utils._reshard(unit, handle, True)

"""Finds the weights that pipeline stages share, whose gradients the user sums after backward.

Those must stay in `grad` until the step. Stage 2 would have freed them, and at stage 1 an
all-reduce leaves no trace on a tensor that would get it sent again.
"""

import json
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from halfstep import _native
from halfstep._torch import local_tensors
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.placement import placed


def find_ties(world: _native.Communicator, parallel: Parallel, engine: _native.Engine) -> set[int]:
    """Collective. The indices of the engine's parameters that are tied, or may be."""
    params = engine.params()
    with raise_on_all_ranks(world):
        tensor = 0 if parallel.tensor is None else communicator.as_group(parallel.tensor).rank()
        keys = [_key(engine.name(index), param, tensor) for index, param in enumerate(params)]
        # One rank reports for each data group, so that the lists add up to one model.
        speaks = parallel.data is not None and communicator.as_group(parallel.data).rank() == 0
        own = _describe(params, keys) if speaks else []
    told = [json.loads(text) for text in _native.gather(world, json.dumps(own).encode())]
    items = [item for items in told for item in items]
    holders = Counter(key for key, _, _ in items)
    named = {key for key, has_name, _ in items if has_name and holders[key] > 1}
    # Megatron and DeepSpeed flag only the copy, so the original is found by its shape.
    shapes = {shape for _, _, shape in items if shape is not None}
    return {i for i, p in enumerate(params) if keys[i] in named or str(p.shape) in shapes}


def _key(name: str, param: Tensor, tensor_rank: int) -> str:
    mesh = getattr(param, "device_mesh", None) if local_tensors.is_dtensor(param) else None
    return repr(
        (name, placed(param)[1], tensor_rank, None if mesh is None else mesh.get_coordinate())
    )


def _describe(params: Sequence[Tensor], keys: list[str]) -> list[tuple[str, bool, str | None]]:
    named = (placed(param)[0] is not None for param in params)
    shapes = (str(param.shape) if param_attributes.is_copy(param) else None for param in params)
    return list(zip(keys, named, shapes, strict=True))

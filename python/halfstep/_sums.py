"""`accumulate_in_fp32`: sums the 16-bit gradients of micro-batches in a float32 `main_grad`."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _backward_hooks, _local, _sharding, _torch_comm
from halfstep.errors import ArgumentError
from halfstep.parallel import Choice, Parallel


def ranks_for(choice: Choice, chosen: Parallel | None, modules: Sequence[nn.Module]) -> Any:
    """DDP never sees the sums, and would miss what came under `no_sync`. So the step averages."""
    kind = nn.parallel.DistributedDataParallel
    ddp = next((m for module in modules for m in module.modules() if isinstance(m, kind)), None)
    if ddp is not None and (chosen is None or chosen.data is None):
        return replace(chosen or Parallel(ddp.process_group), data=ddp.process_group)
    if chosen is None and choice is None and _several_ranks():
        raise ArgumentError(
            "With accumulate_in_fp32 on several ranks, halfstep must average the sums. Pass the "
            "DDP module as model=, or use zero or Parallel(data=group) in place of DDP. If each "
            "rank trains alone, pass parallel=False."
        )
    return chosen


def _several_ranks() -> bool:
    return _torch_comm.is_running() and dist.get_world_size() > 1


def detach(params: Iterable[Tensor]) -> None:
    """Keeps an older optimizer from taking their gradients."""
    for param in params if _local.summed else ():
        if param in _local.summed:
            _local.summed.pop(param).remove()
            vars(param).pop("main_grad", None)


class Sums:
    """The parameters refer to it weakly, so that its hooks end with the optimizer."""

    def __init__(self, under_zero: bool) -> None:
        # DDP reads `grad` after all hooks, so there a gradient stays until the next one comes.
        self._lazy = _several_ranks() and not under_zero

    def attach(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if _sharding.is_fsdp1(param):
                raise ArgumentError(
                    "accumulate_in_fp32 cannot reach FSDP1's gradients. Keep float32 weights, with "
                    "a 16-bit param_dtype in its MixedPrecision."
                )
            if param not in _local.summed and getattr(param, "main_grad", None) is None:
                _local.summed[param] = self._hook(param)

    def _hook(self, param: Tensor) -> Any:
        myself, held = weakref.ref(self), weakref.ref(param)

        def hook(_: Tensor) -> None:
            if (sums := myself()) is not None and (tensor := held()) is not None:
                sums.gather([tensor])

        lazy = self._lazy and not _local.is_dtensor(param)
        method = param.register_hook if lazy else param.register_post_accumulate_grad_hook
        return _backward_hooks.register(param, method, hook)

    @torch.no_grad()
    def gather(self, params: Iterable[Any]) -> None:
        """Moves each 16-bit `grad` into its sum."""
        for param in params:
            grad = param.grad
            if grad is None or grad.itemsize != 2 or grad.is_sparse or param not in _local.summed:
                continue
            if getattr(param, "main_grad", None) is None:
                param.main_grad = grad.float()
            else:
                param.main_grad += grad
            param.grad = None

    def clear(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param in _local.summed:
                vars(param).pop("main_grad", None)

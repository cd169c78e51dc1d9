"""`accumulate_in_fp32`: sums the 16-bit gradients of micro-batches in a float32 `main_grad`."""

import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from halfstep import _hooks, _local, _sharding, _torch_comm
from halfstep.errors import ArgumentError, StepError
from halfstep.parallel import Choice, Parallel

_HOW_TO_AVERAGE = (
    "With accumulate_in_fp32 on several ranks, halfstep must average the sums. Pass the DDP module "
    "as model=, or use zero or Parallel(data=group) in place of DDP."
)


def ranks_for(
    choice: Choice, chosen: Parallel | None, ddp: DistributedDataParallel | None
) -> Parallel | None:
    """DDP never sees the sums, and would miss what came under `no_sync`. So the step averages."""
    if ddp is not None and (chosen is None or chosen.data is None):
        if ddp.parameters_to_ignore & dict(ddp.module.named_parameters()).keys():
            raise ArgumentError(
                "With accumulate_in_fp32, halfstep would also average the parameters that DDP "
                "ignores. Pass Parallel(data=group), and give those a group with a data_group."
            )
        return replace(chosen or Parallel(ddp.process_group), data=ddp.process_group)
    if chosen is None and choice is None and _torch_comm.several_ranks():
        raise ArgumentError(f"{_HOW_TO_AVERAGE} If each rank trains alone, pass parallel=False.")
    return chosen


class _Claim(NamedTuple):
    """An entry of `_local.summed`."""

    owner: object
    handle: RemovableHandle
    under_ddp: bool


def take_over(params: Sequence[Tensor], sums: "Sums | None") -> None:
    """Keeps an older optimizer from taking their gradients, and has `sums` do so, if given."""
    if sums is not None and any(map(_sharding.is_fsdp1, params)):
        raise ArgumentError(
            "accumulate_in_fp32 cannot reach FSDP1's gradients. Keep float32 weights, with a "
            "16-bit param_dtype in its MixedPrecision."
        )
    for param in params:
        if sums is None or not sums.has(param):
            _let_go(param)
            if sums is not None:
                sums.attach(param)


def _let_go(param: Tensor) -> None:
    if _local.summed and param in _local.summed:
        _local.summed.pop(param).handle.remove()
    if hasattr(vars(param).get("main_grad"), _local.IS_SUM):
        del vars(param)["main_grad"]


def _claimed_by(owner: object) -> list[Tensor]:
    return [param for param, claim in list(_local.summed.items()) if claim.owner is owner]


def _let_all_go(owner: object) -> None:
    for param in _claimed_by(owner):
        _let_go(param)


class Sums:
    """Nothing but its optimizer refers to it, and its hooks and sums end with it."""

    def __init__(self, under_zero: bool, under_ddp: bool) -> None:
        # DDP reads `grad` after all hooks, so there a gradient stays until the next one comes.
        self._lazy = not under_zero and (under_ddp or _torch_comm.several_ranks())
        self._under_ddp = under_ddp
        self._looked_for_ddp = under_ddp or not _torch_comm.several_ranks()
        self._token = object()
        weakref.finalize(self, _let_all_go, self._token).atexit = False

    def has(self, param: Tensor) -> bool:
        claim = _local.summed.get(param)
        return claim is not None and claim.owner is self._token

    def attach(self, param: Tensor) -> None:
        """A `main_grad` of the caller's is the caller's to fill."""
        if getattr(param, "main_grad", None) is not None:
            return
        if not (param.is_leaf and param.is_floating_point()):
            return
        held = weakref.ref(param)

        def hook(_: Tensor) -> None:
            _local.add_to_sum(held())

        lazy = self._lazy and not _local.is_dtensor(param)
        method = param.register_hook if lazy else param.register_post_accumulate_grad_hook
        handle = _hooks.register(param, method, hook)
        _local.summed[param] = _Claim(self._token, handle, self._under_ddp)

    def gather(self, params: Iterable[Tensor]) -> None:
        """Adds the gradients that no hook has yet."""
        for param in params:
            if param.grad is not None and self.has(param):
                _local.add_to_sum(param)

    def clear(self, params: Iterable[Tensor]) -> None:
        for param in filter(self.has, params):
            vars(param).pop("main_grad", None)

    def refuse_unseen_ddp(self) -> None:
        """For a local step. Its ranks would drift apart, each with the sums of its own batches."""
        # A parameter has no way back to its DDP, which may also be younger than the optimizer.
        for item in () if self._looked_for_ddp else gc.get_objects():
            is_ddp = issubclass(type(item), DistributedDataParallel) and "reducer" in vars(item)
            if is_ddp and any(map(self.has, item.parameters())):
                raise StepError(_HOW_TO_AVERAGE)
        self._looked_for_ddp = True

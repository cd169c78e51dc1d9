"""halfstep's kernels inside a live DeepSpeed or Megatron optimizer. Neither is imported here."""

import warnings

from halfstep.patching._deepspeed_fp16 import Fp16Patch
from halfstep.patching._deepspeed_zero import ZeroPatch
from halfstep.patching._megatron import CHAINED, FLOAT16, MegatronPatch
from halfstep.patching._patch import Patch, Unfit, class_name

__all__ = ["patch", "unpatch"]

# By exact class, since a subclass may step in some other way.
_PATCHES: dict[str, type[Patch]] = {
    "deepspeed.runtime.fp16.fused_optimizer.FP16_Optimizer": Fp16Patch,
    "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer": ZeroPatch,
    FLOAT16: MegatronPatch,
    CHAINED: MegatronPatch,
}


def patch(optimizer: object) -> bool:
    """Moves this optimizer's overflow check, norm, unscaling and clipping to halfstep's kernels.

    It takes DeepSpeed's `FP16_Optimizer` and ZeRO-1/2 optimizer, and Megatron's float16 optimizer,
    alone or chained. Returns whether it is patched now. If not, nothing has changed, and a warning
    says why.
    """
    if Patch.of(optimizer):
        return True
    try:
        _kind_for(optimizer)(optimizer).install()
    except Unfit as reason:
        warnings.warn(f"halfstep did not patch {class_name(optimizer)}: {reason}.", stacklevel=2)
        return False
    return True


def unpatch(optimizer: object) -> bool:
    """Undoes `patch`, between steps. Returns whether it removed a patch."""
    installed = Patch.of(optimizer)
    if not installed:
        return False
    try:
        installed.remove()
    except Unfit as reason:
        warnings.warn(f"halfstep did not unpatch {class_name(optimizer)}: {reason}.", stacklevel=2)
        return False
    return True


def _kind_for(optimizer: object) -> type[Patch]:
    if kind := _PATCHES.get(class_name(optimizer)):
        return kind
    for base in type(optimizer).__mro__:
        if f"{base.__module__}.{base.__qualname__}" in _PATCHES:
            raise Unfit(f"it is a subclass of {base.__name__}, and may step in some other way")
    known = ", ".join(name.rpartition(".")[2] for name in _PATCHES)
    raise Unfit(
        f"its class is none of {known}. Of a DeepSpeed engine, pass engine.optimizer. For a torch "
        "optimizer, use halfstep.wrap"
    )

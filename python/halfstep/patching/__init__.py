"""Runs halfstep's kernels inside a DeepSpeed or Megatron optimizer. Neither is imported here."""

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
    """Speeds up a DeepSpeed or Megatron optimizer in place. Call it between steps.

    The overflow check, the gradient norm, unscaling and clipping move to halfstep's kernels. The
    inner optimizer, its state and its checkpoints remain the library's.

    Args:
        optimizer: DeepSpeed's `engine.optimizer`, if it is an `FP16_Optimizer` or uses ZeRO stage 1
            or 2. Or the result of `get_megatron_optimizer`, if it is a
            `Float16OptimizerWithFloat16Params` or a `ChainedOptimizer` of them.

    Returns:
        Whether the optimizer is now patched. If not, it is unchanged and a warning says why.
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
    """Undoes `patch`. Call it between steps.

    Returns:
        Whether a patch was removed. If other code has since replaced a patched method, the patch
        stays and a warning says so.
    """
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

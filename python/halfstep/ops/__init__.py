"""The step's kernels on their own, for lists of tensors of mixed types and devices."""

from halfstep.ops._apex import multi_tensor_applier, multi_tensor_l2norm, multi_tensor_scale
from halfstep.ops._average import Averaging, average
from halfstep.ops._flat import flatten, group_by_dtype, unflatten
from halfstep.ops._kernels import RunningNorm, copy_, has_non_finite, scale_, total_norm

__all__ = [
    "Averaging",
    "RunningNorm",
    "average",
    "copy_",
    "flatten",
    "group_by_dtype",
    "has_non_finite",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "scale_",
    "total_norm",
    "unflatten",
]

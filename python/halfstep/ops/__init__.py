"""Norms, scaling, flat buffers and averages on lists of tensors. They need no optimizer.

An argument called `tensors` is one tensor or an iterable of them. They may mix floating and complex
dtypes, strides and devices. Sparse tensors and DTensors are refused: for the norm of a sharded
model, use `halfstep.clip_grad_norm_`. Only `average` communicates with other ranks.
"""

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

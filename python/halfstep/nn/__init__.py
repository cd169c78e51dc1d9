"""Deferred weight gradients for pipelines, and initial values that are the same in any layout.

A `DeferredLinear` computes its input's gradient at once, and leaves its weight's gradient in a
`GradientQueue`. A pipeline can then do that work while it would otherwise be idle. Each entry of
the queue keeps a copy of one micro-batch's input and output gradient, and `len(queue)` counts them.
"""

from halfstep.nn._init import normal_, scaled_normal_
from halfstep.nn._linear import DeferredLinear
from halfstep.optim.gradients.deferred_work import GradientQueue

__all__ = ["DeferredLinear", "GradientQueue", "normal_", "scaled_normal_"]

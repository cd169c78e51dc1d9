"""The parts of a parallel model that sit beside the optimizer."""

from halfstep.nn._init import normal_, scaled_normal_
from halfstep.nn._linear import DeferredLinear
from halfstep.optim.gradients.deferred_work import GradientQueue

__all__ = ["DeferredLinear", "GradientQueue", "normal_", "scaled_normal_"]

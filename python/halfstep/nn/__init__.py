"""The parts of a parallel model that sit beside the optimizer."""

from halfstep._deferred import GradientQueue
from halfstep.nn._init import normal_, scaled_normal_
from halfstep.nn._linear import DeferredLinear

__all__ = ["DeferredLinear", "GradientQueue", "normal_", "scaled_normal_"]

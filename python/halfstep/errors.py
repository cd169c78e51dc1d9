"""halfstep's errors. Each is also the built-in that torch would raise."""

import sys

from halfstep import _native


class Error(Exception):
    """The base of all of halfstep's errors."""


class ArgumentError(Error, ValueError):
    """A bad setting, parameter or saved state. Nothing has changed."""


class ArgumentTypeError(Error, TypeError):
    """An argument of the wrong type. Nothing has changed."""


class StepError(Error, RuntimeError):
    """A step that cannot be taken correctly. No weight, moment or step count has changed."""


class NonFiniteError(Error, RuntimeError):
    """Gradients stay non-finite and a lower loss scale cannot help. The step was skipped."""


class CommunicationError(Error, RuntimeError):
    """Another rank died, never arrived, or could not be reached."""


class CheckpointError(Error, RuntimeError, ValueError, OSError):
    """A checkpoint cannot be written, is damaged, or does not fit. Nothing has changed."""


class UnavailableError(Error, ImportError, RuntimeError):
    """A package is missing or too old, or an experimental feature is not enabled."""


_native.use_errors(sys.modules[__name__])

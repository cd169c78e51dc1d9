"""halfstep's errors. Each is also the built-in that torch would raise."""

import sys

from halfstep import _native


class Error(Exception):
    """The base class of all of halfstep's errors."""


class ArgumentError(Error, ValueError):
    """A setting, a parameter or saved state is invalid. The call changed nothing."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type. The call changed nothing."""


class StepError(Error, RuntimeError):
    """The step cannot be taken correctly. No weight, moment or step count has changed."""


class NonFiniteError(Error, RuntimeError):
    """Gradients stay NaN or infinite, and a lower loss scale cannot help. The step was skipped."""


class CommunicationError(Error, RuntimeError):
    """Another rank died, never arrived, or could not be reached."""


class CheckpointError(Error, RuntimeError, ValueError, OSError):
    """A checkpoint cannot be written, is damaged, or does not fit. Nothing has changed."""


class UnavailableError(Error, ImportError, RuntimeError):
    """A package is missing or too old, or an experimental feature is not enabled."""


_native.use_errors(sys.modules[__name__])

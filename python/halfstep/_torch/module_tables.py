"""The dicts in which a module keeps its own parameters, buffers and children."""

import inspect
import traceback
from collections.abc import Callable
from itertools import islice
from operator import attrgetter

from torch import Tensor, nn

parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")
children_of = attrgetter("_modules")
non_persistent_names = attrgetter("_non_persistent_buffers_set")

# The names under which torch.compile, FSDP1 and activation checkpointing keep the wrapped module.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# The last part of the state dict key of a module's `get_extra_state()`.
EXTRA_STATE = "_extra_state"


def set_parameters(module: nn.Module, table: dict[str, nn.Parameter | None]) -> None:
    module._parameters = table


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `module.to` does, so that FSDP and recurrent layers follow."""
    module._apply(convert)


def is_listing_for_zero_grad() -> bool:
    """Whether the caller, a method of a parameter dict, serves `Module.zero_grad`."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), 8)
    return any(frame.f_code is nn.Module.zero_grad.__code__ for frame, _ in frames)

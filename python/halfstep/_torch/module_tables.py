"""The dicts in which a module keeps its own parameters, buffers and children."""

from collections.abc import Callable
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

"""The private attributes of torch.optim.Optimizer."""

from operator import attrgetter
from typing import Any

state_dict_pre_hooks = attrgetter("_optimizer_state_dict_pre_hooks")
state_dict_post_hooks = attrgetter("_optimizer_state_dict_post_hooks")
load_pre_hooks = attrgetter("_optimizer_load_state_dict_pre_hooks")
load_post_hooks = attrgetter("_optimizer_load_state_dict_post_hooks")
PRIVATE_PREFIX = "_optimizer_"  # The start of the names of the attributes that hold hooks.


def note_step_called(optimizer: Any) -> None:
    optimizer._opt_called = True

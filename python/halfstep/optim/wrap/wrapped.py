"""halfstep's step around any torch optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from halfstep._params import Group
from halfstep._torch import local_tensors
from halfstep.distributed.parallel import raise_on_all_ranks
from halfstep.errors import ArgumentError
from halfstep.optim.engine import State
from halfstep.optim.keywords import Keywords, with_keywords
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.wrap import checks
from halfstep.optim.wrap.joint_groups import assign_groups
from halfstep.optim.wrap.standins import Inner, JointState
from halfstep.optim.wrap.update import WrappedUpdate, has_modes


@with_keywords
def wrap(optimizer: Inner | Sequence[Inner], **keywords: Unpack[Keywords]) -> "Wrapped":
    """Gives a torch optimizer float32 master weights, loss scaling, overflow checks and clipping.

    Build the optimizer as usual on the model's own parameters, and from then on use only the
    result. `offload`, `cautious_decay`, `moments` and `master_weights` must keep their defaults.

    Args:
        optimizer: a torch optimizer, or a list of them. A list shares one gradient norm and one
            decision to skip.

    Returns:
        A `Wrapped`, which is a `halfstep.Optimizer`.
    """
    return Wrapped(optimizer, **keywords)


class Wrapped(Optimizer):
    """The optimizer that `wrap` returns.

    If an inner optimizer has `train()` and `eval()`, the wrapper has them too and passes them on.

    Attributes:
        optimizers: the list of inner optimizers. Their own `step()` raises while the wrapper
            exists.
    """

    _RULE = "external"
    _update: WrappedUpdate

    def __init__(self, optimizer: Inner | Sequence[Inner], **keywords: Unpack[Keywords]) -> None:
        self.optimizers = checks.checked(optimizer)
        self._update = WrappedUpdate(self.optimizers)
        super().__init__(list(self.param_groups), {}, **keywords)
        self.defaults = self.optimizers[0].defaults
        checks.guard(self, self.optimizers, self._update.is_sharded)

    def _make_update(self) -> WrappedUpdate:
        return self._update

    def _complete(self, groups: list[Group]) -> None:
        """Only validates, as the inner optimizers completed the groups. A format adds defaults."""
        if "cautious_decay" in self.defaults:
            raise ArgumentError("A wrapped optimizer does its own decay, which cannot be cautious.")
        if self.defaults:
            raise ArgumentError(
                "A wrapped optimizer keeps its own state, in no low-precision format."
            )

    # `param_groups` and `state` ignore the empty values that torch's constructor assigns.

    @property
    def param_groups(self) -> list[Group]:
        """The groups of all inner optimizers, in order. You may assign to it."""
        return self._update.groups()

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if hasattr(self, "_engine"):
            assign_groups(self.optimizers, groups)

    @property  # type: ignore[override]
    def state(self) -> State:
        """The state of all inner optimizers, keyed by the model's parameters.

        You may assign to it. 16-bit state that you assign, or that dates from before `wrap`, is
        widened to float32.
        """
        return self._update.state()

    @state.setter
    def state(self, state: State) -> None:
        if not hasattr(self, "_engine"):
            return
        if len(self.optimizers) == 1:
            self.optimizers[0].state = state  # type: ignore[assignment]
        else:
            JointState.assign(self.optimizers, state)

    def add_param_group(self, param_group: Group) -> None:
        """Adds the group to the last inner optimizer."""
        if not hasattr(self, "_engine"):
            return
        inner = self.optimizers[-1]
        count = len(inner.param_groups)
        with self._adding_group():
            try:
                with raise_on_all_ranks(self._world()):
                    inner.add_param_group(param_group)
                    self._sync()
                self._place()
            except Exception:
                del inner.param_groups[count:]
                raise

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Raises `ArgumentError`. Read the inner optimizer's moments from `state[param]`."""
        raise ArgumentError("A wrapped optimizer keeps its own moments. Read its state[p].")

    def memory(self) -> dict[str, int]:
        """As `Optimizer.memory`. "moments" counts all tensors in the inner optimizers' state."""
        entries = (entry for entry in self.state.values() if isinstance(entry, dict))
        tensors = (value for entry in entries for value in entry.values() if torch.is_tensor(value))
        return super().memory() | {
            "moments": sum(local_tensors.weight_of(t).nbytes for t in tensors)
        }

    def __getattr__(self, name: str) -> Callable[[], object]:
        """Trainers look for `train` and `eval`, so the wrapper has them if an inner one does."""
        inners = vars(self).get("optimizers", ()) if name in ("train", "eval") else ()
        if not (calls := [getattr(inner, name) for inner in inners if has_modes(inner)]):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda: [call() for call in calls]

    def __getstate__(self) -> dict[str, Any]:
        self._update.drop_pretended_state()
        state = super().__getstate__()
        del state["state"], state["param_groups"]
        return state | {"optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "optimizers" not in state:  # A common way to reset a torch optimizer.
            for key, value in state.items():
                setattr(self, key, value)
            return
        super().__setstate__(state)
        checks.guard(self, self.optimizers, under_zero=False)

"""The view of an optimizer that checkpoints and master state dicts get."""

from dataclasses import dataclass

from halfstep import _native
from halfstep._params import Group
from halfstep.optim.averages import Averages
from halfstep.optim.distribution import Distribution
from halfstep.optim.engine import Engine, State


@dataclass(frozen=True)
class StateView:
    """Valid for one call, since the user may assign other groups or state to the optimizer."""

    engine: Engine
    groups: list[Group]
    state: State
    distribution: Distribution
    averages: Averages

    def bind(self) -> _native.Engine:
        """Returns the native engine, with the current weights, state and group settings."""
        self.distribution.wait_for_weights()
        native = self.engine.sync(self.groups, self.state)
        for index in range(len(native.params())):
            self.engine.bind_weight(index, self.groups, self.state)
        native.read_settings(self.groups)
        return native

    def show_changes(self) -> None:
        """Updates the optimizer's `state` after the core has written to it."""
        self.engine.show_changes(self.state)

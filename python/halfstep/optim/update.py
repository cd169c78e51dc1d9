"""How an optimizer's parameters are updated, and the state that this keeps beside the engine's.

This class is the fused update, which the engine makes by itself. `wrap` has the other kind.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from halfstep import _native, _params
from halfstep._params import Group
from halfstep.distributed.parallel import Parallel
from halfstep.optim import dcp
from halfstep.optim.engine import Engine, State
from halfstep.optim.formats import RULES, Format, format_of
from halfstep.optim.state_entries import with_fitted_master

Entry: TypeAlias = dict[str, Any]


class Update:
    def engine_state(self, state: State) -> State:
        """The mapping that views the engine's state, given the optimizer's `state`."""
        return state

    def other_state(self, param: Tensor) -> list[tuple[str, Tensor]]:
        """The tensors of state, shaped like the weight, that the engine does not hold."""
        return []

    def describe(self, groups: list[Group]) -> dict[str, object]:
        """What `repr` shows of the state's format. Groups may differ in it."""
        columns = zip(Format._fields, zip(*map(format_of, groups), strict=True), strict=False)
        return {key: ", ".join(map(str, dict.fromkeys(values))) for key, values in columns}

    # Set-up, on all ranks.

    def check_layout(self, parallel: Parallel | None, is_sharded: bool) -> None:
        """Raises if the update cannot work on these ranks' parts."""

    def follow_layout(self, engine: Engine) -> None:
        """Called after the ranks have partitioned the state."""

    # The step.

    def run(
        self, engine: Engine, world: _native.Communicator | None, pending: Sequence[int] | None
    ) -> None:
        """Updates the `pending` masters that the engine has left. None is a refused step."""

    # State dicts.

    def without_state(self, groups: list[Group], state: State) -> list[Tensor]:
        """The parameters that a step would give their first state."""
        params = _params.listed(groups)
        return [p for p in params if p.requires_grad and p.numel() and not state.get(p)]

    def prime(self, engine: Engine, groups: list[Group], state: State) -> None:
        """Makes the state of trainable parameters that have none, with no step."""
        if not any(state.values()) or self.without_state(groups, state):
            make_state(engine, groups, state)

    def prime_shards(
        self, engine: Engine, groups: list[Group], state: State, world: _native.Communicator
    ) -> None:
        """`prime` under ZeRO, for a dict that DCP gets. It may be collective."""
        self.prime(engine, groups, state)

    def add_optional_state(self, engine: Engine, groups: list[Group], state: State) -> None:
        """Makes the arrays that files may have, since DCP loads only those that it finds."""
        if engine.keeps_averages:
            for index in range(len(engine.params)):
                engine.bind_weight(index, groups, state)
            engine.native.start_averages(range(len(engine.params)))
            engine.show_changes(state)

    def entries(self, engine: Engine, state: State) -> tuple[list[Entry], dict[str, Any]]:
        """Each parameter's entry in a state dict, and that dict's further keys."""
        return [dict(state.get(param) or {}) for param in engine.params], {}

    def consolidate(
        self, engine: Engine, world: _native.Communicator, entries: list[Entry], rank: int | None
    ) -> Iterable[Entry]:
        """Collective. The entries as they would be without ZeRO, on `rank` or on all."""
        # One at a time, so that a rank that keeps none holds only one.
        for index, entry in enumerate(entries):
            if engine.native.shard(index) is None:
                yield entry
            else:
                parts = engine.native.whole_state(index)
                yield parts and entry | {k: v.to("cpu", copy=k == "step") for k, v in parts.items()}

    def lacks_entries(self) -> bool:
        """Whether some parameter's state is on other ranks alone."""
        return False

    def finish_dict(self, saved: dict[str, Any]) -> None:
        """May add to a rank's own state dict."""

    def start_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state dict to load in place of `saved`."""
        return saved

    def load(
        self, engine: Engine, groups: list[Group], state: dict[Tensor, Any], saved: dict[str, Any]
    ) -> dict[str, Any]:
        """Takes in all or nothing. Returns the attributes that the optimizer is to assign."""
        state = with_fitted_masters(engine, groups, state)
        engine.regroup(groups, state)
        return {"param_groups": groups, "state": defaultdict(dict, state)}


def make_state(engine: Engine, groups: list[Group], state: State) -> list[int]:
    """Makes the engine's state for trainable parameters with none, and returns those."""
    engine.rebuild(groups, state)
    fresh = [index for index, p in enumerate(engine.params) if p.requires_grad and not state.get(p)]
    engine.native.make_state(fresh)
    engine.expose({index: engine.native.state(index) for index in fresh}, state)
    dcp.reserve_run_key(groups)
    return fresh


def with_fitted_masters(engine: Engine, groups: list[Group], state: State) -> dict[Tensor, Any]:
    """Loaded entries as plain tensors, with their masters in the form that the engine keeps."""
    return {
        param: with_fitted_master(
            name, param, dcp.as_local(param, state[param]), RULES[engine.rule]
        )
        for group in engine.names.of(groups)
        for name, param in group
        if param in state
    }

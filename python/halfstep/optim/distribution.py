"""An optimizer's place among the ranks: who steps with it, and what it must wait for."""

from typing import Any

from halfstep import _native
from halfstep.distributed import communicator
from halfstep.distributed.forward_hooks import ForwardHooks
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.zero.shards import Shards
from halfstep.optim.engine import Engine


class Distribution:
    def __init__(self, parallel: Parallel | None) -> None:
        self.parallel = parallel
        """The ranks that step together. None if the step is local."""
        self.zero: Shards | None = None
        self.forward_hooks: ForwardHooks | None = None
        """The hooks that wait for weights. None if all are in place when a step returns."""
        self._world: _native.Communicator | None = None

    def use_ranks(self, parallel: Parallel | None) -> None:
        self.parallel, self._world = parallel, None

    def world(self) -> _native.Communicator:
        """The communicator of `parallel`, which connects on first use."""
        if self._world is None:
            ranks = self.parallel
            self._world = _native.Alone() if ranks is None else communicator.connect(ranks.group)
        return self._world

    @property
    def zero_stage(self) -> int:
        return 0 if self.zero is None else self.zero.stage

    def shard_tag(self) -> dict[str, Any] | None:
        """What a state dict says of this rank's shard. None if the state is whole."""
        return None if self.zero is None else self.zero.tag()

    def prepare_overlap(self, engine: Engine) -> None:
        """Collective. Hooks forward if weights arrive late, and reserves offload's space."""
        gathers = self.zero is not None and self.zero.gathers_late()
        if gathers or (engine.offload is not None and engine.offload.overlap):
            self.forward_hooks = ForwardHooks(engine.native, engine.names.modules(), gathers)
        if engine.offload is not None:
            with raise_on_all_ranks(self.world()):
                engine.native.reserve_state()

    def wait_for_weights(self) -> None:
        if self.forward_hooks is not None:
            self.forward_hooks.wait()

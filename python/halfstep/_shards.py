"""What ZeRO adds to an optimizer: its set-up, its hooks and the mark on its state dict."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from halfstep import _native, _torch_comm
from halfstep._backward_hooks import BackwardHooks
from halfstep._forward_hooks import ForwardHooks
from halfstep._groups import Group
from halfstep._link import Link
from halfstep._ties import find_ties
from halfstep.parallel import Parallel
from halfstep.zero import Zero


class Shards:
    def __init__(self, zero: Zero, link: Link) -> None:
        self.backward = BackwardHooks(link)
        self.forward: ForwardHooks | None = None
        self._zero = zero
        self._link = link
        self._rank, self._size = 0, 1

    def distribute(self, parallel: Parallel, groups: list[Group]) -> None:
        """Collective."""
        link, modules = self._link, self._link.names.modules()
        self.wait()
        world = _torch_comm.connect(parallel.group)
        self._rank, self._size = world.rank, world.size
        ties = find_ties(world, parallel, link.engine)
        # Backward goes through the order from its end, and a tie would hold up all after it.
        order = sorted(_forward_order(link.engine, modules), key=lambda index: index not in ties)
        link.distribute(parallel, groups, self._zero.native(order))
        params = link.engine.params()
        sharded = [p for index, p in enumerate(params) if link.engine.shard(index) is not None]
        self.backward.attach(sharded, held_back={id(params[index]) for index in ties})
        if self._zero.overlap_gather and sharded:
            self.forward = ForwardHooks(link, modules)

    def step(self, weights: list[Tensor], options: _native.StepOptions) -> None:
        engine = self._link.engine
        self.expect(weights)
        try:
            engine.step(options)
        finally:
            engine.release_sent()
            engine.forget_announced()

    def expect(self, weights: list[Tensor]) -> None:
        """Call before whatever may start to gather them."""
        if self.forward is not None:
            self.forward.expect(weights)

    def wait_for_uncovered(self) -> None:
        """After a step, for the weights that no forward hook would wait for."""
        if self.forward is not None:
            self.forward.wait_for_uncovered()

    def wait(self) -> None:
        if self.forward is not None:
            self.forward.wait()

    def mark(self) -> dict[str, Any] | None:
        """What says whose shard a state dict is. None if it is whole."""
        signature = self._link.engine.shard_signature()
        if signature is None:
            return None
        return {"rank": self._rank, "size": self._size, "partition": f"{signature:016x}"}


def _forward_order(engine: _native.Engine, modules: Sequence[nn.Module]) -> list[int]:
    """As the modules list the parameters, which groups often do not."""
    listed: list[Tensor] = [param for module in modules for param in module.parameters()]
    known = dict.fromkeys(i for p in listed if (i := engine.index_of(p)) is not None)
    return [*(i for i in range(len(engine.params())) if i not in known), *known]

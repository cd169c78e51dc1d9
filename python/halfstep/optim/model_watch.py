"""Notices when the modules that an optimizer was given train other tensors than it steps."""

from halfstep import _sharding
from halfstep._link import Link
from halfstep._names import model_tensors
from halfstep._torch import owners
from halfstep.errors import StepError

# A replaced parameter gets no more gradients, which shows at once in the number of weights that a
# step writes, unless it averages. Where zeroed gradients are kept, it takes this many steps.
_PERIOD = 32


class ModelWatch:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._weights = -1
        self._steps = 0
        # The names of the modules' weights that were never the optimizer's.
        self._left_out = set(self._unheld())

    def check(self, weights: int, always: bool) -> None:
        """Call before a step that may write so many weights."""
        self._steps += 1
        if always or weights != self._weights or self._steps % _PERIOD == 0:
            self._weights = -1
            self.refuse_replaced()
            self._weights = weights

    def refuse_replaced(self) -> None:
        if not self._lost():
            return
        # FSDP shows gathered copies after a forward, and would go on using them after the step.
        _sharding.reshard([], self._link.names.modules())
        lost = self._lost()
        new = [n for n, trains in self._unheld().items() if trains and n not in self._left_out]
        if lost and new:
            raise StepError(
                f"The model no longer has the optimizer's parameter '{lost[0]}', and nothing would "
                f"update its new '{new[0]}'. Build the optimizer after you shard the model or "
                "replace its parameters, or put the new ones in place of the old in param_groups."
            )

    def _lost(self) -> list[str]:
        if not (modules := self._link.names.modules()):
            return []
        present = set(map(id, owners.parameters_in(modules)))
        known = self._link.names.from_modules()
        return [name for param, name in known if id(param) not in present and param.requires_grad]

    def _unheld(self) -> dict[str, bool]:
        """By name, whether each weight that the optimizer lacks is trainable."""
        return {
            named.name: named.tensor.requires_grad
            for named in model_tensors(self._link.names.modules()).values()
            if named.kind == "weight" and self._link.engine.index_of(named.tensor) is None
        }

"""Notices when the modules that an optimizer was given train other tensors than it steps."""

from torch import Tensor

from halfstep._torch import fsdp, owners, registrations
from halfstep.distributed.names import model_tensors
from halfstep.errors import StepError
from halfstep.optim.engine import Engine

# A replacement shows at once in torch's registrations, or in the number of weights that a step
# writes. One that bypasses both is found within this many steps.
_PERIOD = 32


class ModelWatch:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._checked: tuple[int, int] | None = None
        self._steps = 0
        self._objection: str | None = None
        # The names of the modules' weights that were never the optimizer's, or are another's.
        self._left_out = set(self._unheld())

    def check(self, weights: int, always: bool) -> None:
        """Raises if the model has replaced parameters. The coming step may write `weights`."""
        objection, self._objection = self._objection, None
        if objection is not None:
            raise StepError(objection)
        self._steps += 1
        now = weights, registrations.count()
        if always or now != self._checked or self._steps % _PERIOD == 0:
            self._checked = None
            self.refuse_replaced()
            self._checked = now

    def refuse_next_step(self, objection: str) -> None:
        """Makes the next `check` raise `objection`, since an error there reaches all ranks."""
        self._objection = objection

    def refuse_replaced(self) -> None:
        if not self._lost():
            return
        # FSDP shows gathered copies after a forward, and would go on using them after the step.
        fsdp.reshard([], self._engine.names.modules())
        lost = self._lost()
        unheld = self._unheld() if lost else {}
        fresh = {n: id(p) for n, p in unheld.items() if p.requires_grad and n not in self._left_out}
        taken = owners.held_by_optimizers(set(fresh.values()))
        self._left_out.update(name for name, key in fresh.items() if key in taken)
        if new := [name for name in fresh if name not in self._left_out]:
            raise StepError(
                f"The model no longer has the optimizer's parameter '{lost[0]}', and nothing would "
                f"update its new '{new[0]}'. Build the optimizer after you shard the model or "
                "replace its parameters, or put the new ones in place of the old in param_groups."
            )

    def _lost(self) -> list[str]:
        if not (modules := self._engine.names.modules()):
            return []
        present = set(map(id, owners.parameters_in(modules)))
        known = self._engine.names.from_modules()
        return [name for param, name in known if id(param) not in present and param.requires_grad]

    def _unheld(self) -> dict[str, Tensor]:
        """The weights that the optimizer lacks, by name."""
        return {
            named.name: named.tensor
            for named in model_tensors(self._engine.names.modules()).values()
            if named.kind == "weight" and self._engine.native.index_of(named.tensor) is None
        }

"""Finds out when one rank stores its ZeRO shard and another rank does not.

`state_dict()` is no collective, so each rank leaves a note in the process group's store. Only a
rank that has pickled its shard reads the notes, and steps with no state dict nearby do nothing.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch.distributed as dist

from halfstep import _native
from halfstep._torch.store import store_of
from halfstep.errors import StepError

# The host can be this many steps ahead of a GPU, and so of the other ranks.
_GPU_LEAD = 3


class Receipt:
    """Lives as long as a shard's state dict or a copy of it does."""

    def __init__(self, taken: "_Taken") -> None:
        self._taken = taken

    def note_pickled(self) -> None:
        self._taken.pickled = True


@dataclass
class _Taken:
    """One call of `state_dict()` on this rank."""

    step: int
    pickled: bool = False
    announced: bool = False
    steps_since: int = 0
    next_check: int = 0
    receipt: Callable[[], Receipt | None] = field(default=lambda: None)


class ShardSaves:
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._store, self._rank = store_of(group), group.rank()
        # All ranks of a group build their optimizers in one order.
        number = self._store.add(f"halfstep/optimizers/{self._rank}", 1)
        self._prefix = f"halfstep/shards/{number}"
        self._open: list[_Taken] = []

    def note_taken(self, step: int) -> Receipt:
        """For the state dict that this rank has made after `step` steps."""
        taken = _Taken(step)
        receipt = Receipt(taken)
        taken.receipt = weakref.ref(receipt)
        self._open.append(taken)
        self._note(step, "taken")
        return receipt

    def check(self, engine: _native.Engine) -> None:
        """Call as each step begins. Raises, once, if a stored shard lacks its fellows."""
        for taken in list(self._open):
            alive = taken.receipt() is not None  # First, since another thread may be writing.
            taken.steps_since += 1
            if taken.pickled:
                self._check_pickled(taken, engine)
            elif not alive:
                self._open.remove(taken)
                self._note(taken.step, "dropped")

    def _check_pickled(self, taken: _Taken, engine: _native.Engine) -> None:
        if not taken.announced:
            taken.announced = True
            self._note(taken.step, "pickled")
        if taken.steps_since < taken.next_check:
            return
        # Another rank may hold its dict for long, and every look is a round trip.
        taken.next_check = 2 * taken.steps_since
        pickled, holding = self._read(taken.step)
        if not _lacking(engine, pickled):
            self._open.remove(taken)
            return
        if not _lacking(engine, pickled | holding):
            return
        if taken.steps_since <= 1 + (0 if engine.cuda_index() is None else _GPU_LEAD):
            engine.wait_for_others()  # Only then have they passed their chance to save.
            pickled, holding = self._read(taken.step)
        if lacking := _lacking(engine, pickled | holding):
            self._open = [other for other in self._open if other.step != taken.step]
            raise StepError(
                f"Rank {self._rank} stored its state_dict() of step {taken.step}, but rank "
                f"{min(lacking)} did not. Under ZeRO that dict is only one rank's shard, so the "
                "run cannot resume from it. Save it on every rank, or call "
                "consolidated_state_dict() or halfstep.save() on every rank."
            )

    def _note(self, step: int, event: str) -> None:
        # Some scripts save after the store's host has gone.
        with suppress(RuntimeError):
            self._store.append(f"{self._prefix}/{step}", f"{event}:{self._rank} ")

    def _read(self, step: int) -> tuple[set[int], set[int]]:
        """The ranks that have pickled their dict of `step`, and those that still may."""
        events: dict[str, Counter[int]] = {e: Counter() for e in ("taken", "dropped", "pickled")}
        for note in self._store.get(f"{self._prefix}/{step}").decode().split():
            event, rank = note.split(":")
            events[event][int(rank)] += 1
        return set(events["pickled"]), set(events["taken"] - events["dropped"])


def _lacking(engine: _native.Engine, ranks: set[int]) -> list[int]:
    """The owners of some range that none of `ranks` has. With `group_size`, a range has several."""
    for index in range(len(engine.params())):
        owners: dict[tuple[int, int], list[int]] = {}
        for rank, begin, end in engine.owners(index):
            if end > begin:
                owners.setdefault((begin, end), []).append(rank)
        for holders in owners.values():
            if ranks.isdisjoint(holders):
                return holders
    return []

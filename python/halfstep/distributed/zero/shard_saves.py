"""Finds out when one rank stores its ZeRO shard and another rank does not.

`state_dict()` is no collective, so each rank leaves a note in the process group's store. Only a
rank that has pickled its shard reads the notes, and steps with no state dict nearby do nothing.
"""

import logging
import os
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, TypeAlias

import torch.distributed as dist

from halfstep import _native
from halfstep._torch.process_groups import store_of
from halfstep.errors import StepError

# A shard is stored once both halves of its dict are. Either alone may be pickled for a log.
Part: TypeAlias = Literal["state", "groups"]

# The host can be this many steps ahead of a GPU, and so of the other ranks.
_GPU_LEAD = 3
# How long a rank that ends waits to hear from those whose shards are missing.
_PATIENCE = timedelta(seconds=3)
_END = "end"


@dataclass(eq=False)
class _Taken:
    """One call of `state_dict()` on this rank."""

    step: int
    holders: set[tuple[int, ...]]
    """The ranks that own each range. With `group_size`, a range has several."""
    thread: int = field(default_factory=threading.get_ident)
    parts: set[Part] = field(default_factory=set)
    pickled: bool = False
    pickled_at_once: bool = False
    """Whether the thread that took the dict pickled it before the next step."""
    copied: bool = False
    stale: bool = False
    """Whether the dict was dropped, or only views state that a step has overwritten."""
    steps_since: int = 0
    next_check: int = 0
    receipt: "Callable[[], Receipt | None]" = field(default=lambda: None)

    def lacking(self, ranks: set[int]) -> int | None:
        """An owner of some range that none of `ranks` has."""
        return min((min(own) for own in self.holders if ranks.isdisjoint(own)), default=None)


class Receipt:
    """Tracks a shard's state dict, and lives as long as that dict or a copy of it does."""

    def __init__(self, saves: "ShardSaves", taken: _Taken) -> None:
        self._saves, self._taken = saves, taken

    def note_handed_out(self) -> None:
        self._taken.copied = False

    def note_copied(self) -> None:
        self._taken.copied = True

    def note_pickled(self, part: Part) -> None:
        taken = self._taken
        taken.parts.add(part)
        if len(taken.parts) == 2 and not taken.pickled:
            taken.pickled_at_once = not taken.steps_since and taken.thread == threading.get_ident()
            self._saves.notes.write(taken.step, "pickled")
            taken.pickled = True


class _Notes:
    """The notes that the ranks leave in the store about one optimizer."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.store, self.rank = store_of(group), group.rank()
        self._process = os.getpid()
        # The store lives in torchrun's agent or in rank 0, and torch logs a read after its end.
        self.outlives_rank = (
            os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True" or dist.get_rank() == 0
        )
        # All ranks of a group build their optimizers in one order.
        number = self.store.add(f"halfstep/optimizers/{self.rank}", 1)
        self._prefix = f"halfstep/shards/{number}"

    def is_forked(self) -> bool:
        """Whether this is a forked child, which must not use its parent's store connection."""
        return os.getpid() != self._process

    def write(self, topic: int | str, event: str) -> None:
        # Some scripts save after the store's host has gone.
        with suppress(RuntimeError):
            if not self.is_forked():
                self.store.append(f"{self._prefix}/{topic}", f"{event}:{self.rank} ")

    def read(self, topic: int | str) -> dict[str, Counter[int]]:
        """How often each rank noted each event. This rank must have written on the topic."""
        events: dict[str, Counter[int]] = defaultdict(Counter)
        for note in self.store.get(f"{self._prefix}/{topic}").decode().split():
            event, rank = note.split(":")
            events[event][int(rank)] += 1
        return events


class ShardSaves:
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.notes = _Notes(group)
        self._open: list[_Taken] = []
        # Runs at exit, or once the optimizer and all its state dicts are gone.
        weakref.finalize(self, _check_at_end, self.notes, self._open)

    def note_taken(self, engine: _native.Engine, step: int, has_state: bool) -> Receipt:
        """Starts to track the state dict that this rank has made after `step` steps."""
        taken = _Taken(step, _holders(engine))
        receipt = Receipt(self, taken)
        taken.receipt = weakref.ref(receipt)
        self._open.append(taken)
        self.notes.write(step, "taken")
        if not has_state:
            self.notes.write(step, "pickled")  # This rank has no state to lose.
        return receipt

    def check(self, engine: _native.Engine) -> None:
        """Call as each step begins. Raises, once, if only some ranks saved their shards."""
        for taken in list(self._open):
            alive = taken.receipt() is not None  # First, since another thread may be writing.
            taken.steps_since += 1
            if taken.pickled:
                self._check_pickled(taken, engine)
                continue
            if not taken.stale and not (alive and taken.copied):
                taken.stale = True
                self.notes.write(taken.step, "stale")
            if not alive:
                self._open.remove(taken)
                self.notes.write(taken.step, "dropped")

    def _check_pickled(self, taken: _Taken, engine: _native.Engine) -> None:
        if taken.steps_since < taken.next_check:
            return
        # Another rank may hold its dict for long, and every look is a round trip.
        taken.next_check = 2 * taken.steps_since
        pickled, holding = self._read(taken)
        if taken.lacking(pickled) is None:
            self._open.remove(taken)
            return
        if not taken.pickled_at_once and taken.lacking(pickled | holding) is None:
            return
        if taken.steps_since <= 1 + (0 if engine.cuda_index() is None else _GPU_LEAD):
            engine.wait_for_others()  # The others are then past their chance to save.
            pickled, holding = self._read(taken)
        if (lacking := taken.lacking(pickled | holding)) is not None:
            self._open[:] = [other for other in self._open if other.step != taken.step]
            raise StepError(_message(self.notes.rank, taken.step, lacking))

    def _read(self, taken: _Taken) -> tuple[set[int], set[int]]:
        """The ranks that have pickled their dict of that step, and those that still may."""
        events = self.notes.read(taken.step)
        # In a script that saves in the background, any dict that is still held may yet be saved.
        lost = events["stale" if taken.pickled_at_once else "dropped"]
        return set(events["pickled"]), set(events["taken"] - lost)


def _check_at_end(notes: _Notes, still_open: list[_Taken]) -> None:
    """Logs unsaved shards at exit. Blames only ranks that have ended, as a slow one may save."""
    if notes.is_forked():
        return
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    timeout = notes.store.timeout
    notes.store.set_timeout(_PATIENCE)
    with suppress(RuntimeError):
        notes.write(_END, "ended")
        for taken in still_open if notes.outlives_rank else ():
            if taken.pickled and (lacking := _ended_unsaved(notes, taken, deadline)) is not None:
                logging.getLogger("halfstep").error("%s", _message(notes.rank, taken.step, lacking))
                _native.fail_at_exit()
                break
    notes.store.set_timeout(timeout)


def _ended_unsaved(notes: _Notes, taken: _Taken, deadline: float) -> int | None:
    while True:
        ended = set(notes.read(_END)["ended"])  # First, so that their other notes are all there.
        pickled = set(notes.read(taken.step)["pickled"])
        running = {rank for own in taken.holders for rank in own} - ended
        lacking = taken.lacking(pickled | running)
        if lacking is not None or taken.lacking(pickled) is None or time.monotonic() > deadline:
            return lacking
        time.sleep(0.05)


def _holders(engine: _native.Engine) -> set[tuple[int, ...]]:
    owners: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for index in range(engine.size()):
        for rank, begin, end in engine.owners(index):
            if end > begin:
                owners[index, begin, end].append(rank)
    return set(map(tuple, owners.values()))


def _message(rank: int, step: int, lacking: int) -> str:
    return (
        f"Rank {rank} stored its state_dict() of step {step}, but rank {lacking} did not. Under "
        "ZeRO that dict is only one rank's shard, so the run cannot resume from it. Save it on "
        "every rank, or call consolidated_state_dict() or halfstep.save() on every rank."
    )

"""The parts of a check, their outcomes, and the order in which they run."""

import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from pathlib import Path

from .commands import Command, Deadline, last_lines, read_log, run


class Status(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    INCOMPLETE = "incomplete"  # No test failed, but the time ran out before the last.
    SKIPPED = "skipped"
    REHEARSED = "rehearsed"  # It passed, but on the CPU.


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""  # One line of the summary.
    text: str = ""  # Printed above the summary: figures, or the evidence of a failure.
    counts: Mapping[str, int] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass(frozen=True)
class Job:
    """What a running part is given."""

    name: str
    logs: Path
    deadline: Deadline
    ended: Mapping[str, threading.Event] = field(default_factory=dict)  # Of each part in the run.

    def is_over(self, part: str) -> bool:
        return part not in self.ended or self.ended[part].is_set()

    def file(self, suffix: str) -> Path:
        return self.logs / f"{self.name}{suffix}"

    def within(self, seconds: float) -> "Job":
        return replace(self, deadline=self.deadline.within(seconds))

    def run(self, *commands: Command) -> Outcome:
        """Runs the commands in turn, up to the first that fails."""
        for command in commands:
            status = run(command, self.file(".log"), self.deadline)
            if status != 0:
                detail = "out of time" if status is None else f"exit status {status}"
                return Outcome(Status.FAILED, detail, last_lines(read_log(self.file(".log")), 25))
        return Outcome(Status.PASSED)


@dataclass(frozen=True)
class Part:
    name: str
    action: Callable[[Job], Outcome]
    needs: tuple[str, ...] = ()  # These parts are run too, and must pass.
    after: tuple[str, ...] = ()  # These parts end first, if they are run at all.
    uses: tuple[str, ...] = ()  # These parts are run too and end first, but may fail.


def select(parts: Sequence[Part], names: Collection[str]) -> list[Part]:
    """The named parts and what they need. `parts` lists a part after those that it needs."""
    wanted = set(names)
    for part in reversed(parts):
        if part.name in wanted:
            wanted.update(part.needs, part.uses)
    return [part for part in parts if part.name in wanted]


def run_parts(
    parts: Sequence[Part], logs: Path, deadline: Deadline, record: Callable[[str, Outcome], None]
) -> None:
    """Starts each part as soon as it may, and records each outcome as it comes."""
    ended = {part.name: threading.Event() for part in parts}
    usable: set[str] = set()

    def take_turn(part: Part) -> None:
        try:
            for name in (*part.needs, *part.uses, *part.after):
                if name in ended:
                    ended[name].wait()
            if lacking := [name for name in part.needs if name not in usable]:
                outcome = Outcome(Status.SKIPPED, f"{lacking[0]} did not pass")
            elif deadline.passed():
                outcome = Outcome(Status.SKIPPED, "no time was left")
            else:
                outcome = _attempt(part, Job(part.name, logs, deadline, ended))
            if outcome.status in (Status.PASSED, Status.REHEARSED):
                usable.add(part.name)
            record(part.name, outcome)
        finally:
            ended[part.name].set()

    in_threads([partial(take_turn, part) for part in parts])


def in_threads(calls: Sequence[Callable[[], object]]) -> None:
    with ThreadPoolExecutor(len(calls)) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def _attempt(part: Part, job: Job) -> Outcome:
    start = time.monotonic()
    try:
        outcome = part.action(job)
    except Exception as error:  # A fault in one part must not cost the others their results.
        outcome = Outcome(Status.FAILED, repr(error), traceback.format_exc())
    return replace(outcome, seconds=time.monotonic() - start)

"""Runs commands up to a deadline, with their output in a log."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Deadline:
    at: float  # On time.monotonic().
    grace: float = 5.0  # The seconds from SIGINT to SIGKILL.
    cancelled: threading.Event = field(default_factory=threading.Event)

    def passed(self) -> bool:
        return self.cancelled.is_set() or time.monotonic() >= self.at

    def within(self, seconds: float) -> "Deadline":
        return replace(self, at=min(self.at, time.monotonic() + seconds))


def run(
    command: Command, log: Path, deadline: Deadline, env: Mapping[str, str] | None = None
) -> int | None:
    """Appends the output to `log`. Returns the exit status, or None if the time ran out."""
    words = [str(word) for word in command]
    with log.open("a") as output:
        print("$", shlex.join(words), file=output, flush=True)
        try:
            process = subprocess.Popen(
                words,
                cwd=ROOT,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            print(error, file=output)
            return 127

    while process.poll() is None and not deadline.passed():
        _wait(process, 0.1)
    status = process.poll()
    if status is None:
        # On SIGINT Python prints its traceback. On SIGTERM it prints nothing.
        _signal_group(process, signal.SIGINT)
        _wait(process, deadline.grace)
    # Ranks that outlive their test would hold on to the card.
    _signal_group(process, signal.SIGKILL)
    _wait(process, 1)  # A process that is stuck in the driver may never end.
    return status


def read_log(log: Path) -> str:
    return log.read_text(errors="replace") if log.exists() else ""


def last_lines(text: str, count: int) -> str:
    return "\n".join(line[:200] for line in text.splitlines()[-count:])


def _wait(process: subprocess.Popen[bytes], seconds: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)

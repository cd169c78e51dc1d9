"""The summary of a check, and the archive that has it with all logs and figures."""

import json
import tarfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from .parts import Outcome, Status


class Report:
    def __init__(self, names: Sequence[str], logs: Path) -> None:
        self.logs = logs
        self.outcomes = dict.fromkeys(names, Outcome(Status.INCOMPLETE, "it has not ended"))
        self.start = time.monotonic()
        self.lock = threading.Lock()
        self._save()

    def record(self, name: str, outcome: Outcome) -> None:
        """The summary is saved each time, in case this process is killed."""
        with self.lock:
            self.outcomes[name] = outcome
            self._save()
            print(self._line(name), flush=True)

    def failed(self) -> bool:
        return any(outcome.status is Status.FAILED for outcome in self.outcomes.values())

    def text(self) -> str:
        """Failures, figures, then a line for each part: a cut-off output keeps the last."""
        shown = sorted(self.outcomes.items(), key=lambda item: item[1].status is not Status.FAILED)
        sections = [f"== {name}\n{outcome.text}\n" for name, outcome in shown if outcome.text]
        heading = f"== summary after {time.monotonic() - self.start:.0f} s"
        return "\n".join([*sections, heading, *map(self._line, self.outcomes)])

    def write_archive(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w:gz", compresslevel=6) as archive:
            archive.add(self.logs, "logs")

    def _line(self, name: str) -> str:
        outcome = self.outcomes[name]
        status, detail = outcome.status.value, outcome.detail
        return f"{name:<10}{outcome.seconds:5.0f} s  {status:<11}{detail}".rstrip()

    def _save(self) -> None:
        parts = {
            name: {
                "status": outcome.status.value.lower(),
                "detail": outcome.detail,
                "seconds": round(outcome.seconds, 1),
                "tests": outcome.counts,
            }
            for name, outcome in self.outcomes.items()
        }
        (self.logs / "summary.json").write_text(json.dumps(parts, indent=1))
        (self.logs / "summary.txt").write_text(self.text() + "\n")

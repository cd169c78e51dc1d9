"""Each test's result, in a file of JSON lines that several processes append to as they go."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .commands import last_lines, read_log
from .parts import Outcome, Status

RESULTS = ("passed", "failed", "skipped", "interrupted", "not reached")
SHOWN_FAILURES = 5


def _gist(failure: str) -> str:
    """The lines that state the error, since a dump of variables may follow them."""
    stated = re.findall(
        r"^(?:E  |[\w.]*(?:Error|Failed)\b|The process |The CUDA ).*", failure, re.M
    )
    return last_lines("\n".join(stated[:4]) or failure, 4)


class Tally:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, test: str, result: str, log: str, text: str = "") -> None:
        """A later result of a test replaces an earlier one. `log` names the process's log."""
        line = json.dumps({"test": test, "result": result, "log": log, "text": text})
        with self.path.open("ab", buffering=0) as file:  # One write, so that lines never mix.
            file.write(f"{line}\n".encode())

    def latest(self) -> dict[str, dict[str, str]]:
        lines = read_log(self.path).split("\n")[:-1]  # The last one may be half written.
        return {entry["test"]: entry for entry in map(json.loads, lines)}

    def outcome(self, tests: Sequence[str], errors: Sequence[str] = ()) -> Outcome:
        """`errors` are failures outside any test, each with its cause in its first line."""
        entries = self.latest()
        for test in tests:
            if test not in entries:
                self.add(test, "not reached", log="")
        entries = self.latest()
        found = Counter(entry["result"] for entry in entries.values())
        counts = {result: found[result] for result in RESULTS}
        detail = f"{len(entries)} tests: " + ", ".join(f"{n} {kind}" for kind, n in counts.items())

        failures = [entry for entry in entries.values() if entry["result"] == "failed"]
        evidence = [
            f"{entry['test']} ({entry['log']})\n{_gist(entry['text'])}"
            for entry in failures[:SHOWN_FAILURES]
        ]
        if errors:
            detail += f"; {errors[0].splitlines()[0]}"
        if failures or errors:
            status = Status.FAILED
        elif counts["interrupted"] or counts["not reached"]:
            status = Status.INCOMPLETE
        else:
            status = Status.PASSED if counts["passed"] else Status.SKIPPED
        return Outcome(status, detail, "\n".join([*errors[:1], *evidence]), counts)

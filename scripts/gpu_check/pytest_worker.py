"""A pytest plugin that makes a process one of several that share a list of tests.

Each worker collects the same tests, and runs those that it is the first to claim. It leaves when
its CUDA context is broken, so a sticky error or a crash costs one test.
"""

import faulthandler
import hashlib
import inspect
import json
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from .python_tests import SETTINGS_VARIABLE
from .tally import Tally

FIRST_FOLDER = "tests/python/gpu/"
STDERR = 2  # pytest replaces sys.stderr.


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Worker(**json.loads(os.environ.pop(SETTINGS_VARIABLE))))


def rank_count(item: pytest.Item) -> int:
    """How many processes the test starts through `ranks.on_ranks`."""
    launch = getattr(item, "function", None)
    if launch is None or not hasattr(launch, "rank_devices"):
        return 0
    size = inspect.getclosurevars(launch).nonlocals["size"]
    if callable(size):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        size = size(**{name: params.get(name) for name in inspect.signature(launch).parameters})
    return int(size)


def by_priority(items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """Time may run out, so a test's second case comes after the first cases of the others."""
    cases: Counter[str] = Counter()

    def priority(item: pytest.Item) -> tuple[bool, bool, int, int]:
        test, ranks = item.nodeid.partition("[")[0], rank_count(item)
        cases[test] += 1
        two_rank_zero = ranks == 2 and "zero" in item.nodeid
        return not test.startswith(FIRST_FOLDER), not two_rank_zero, max(ranks, 2), cases[test]

    return sorted(items, key=priority)


def cuda_error() -> str | None:
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None


@dataclass(eq=False)
class Worker:
    queue: str  # A folder with the list of tests and a file for each claim.
    results: str
    log: str
    with_ranks: bool | None  # Take only the tests that start ranks, only the others, or all.
    sample: int | None  # Take only this many tests.
    hang_seconds: float

    def __post_init__(self) -> None:
        self.tally = Tally(Path(self.results))
        self.reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.tally.add(report.nodeid, report.outcome, self.log, report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # A process that waits for the GPU runs no Python handler, but faulthandler still works.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGINT, STDERR, chain=True)

        ours = [item for item in session.items if self.with_ranks in (None, rank_count(item) > 0)]
        items = by_priority(ours)[: self.sample]
        listing = Path(self.queue, self.log)
        listing.write_text(json.dumps([item.nodeid for item in items]))
        listing.replace(Path(self.queue, "tests.json"))
        for item in items:
            if self.claim(item) and not self.run(item):
                break
        return True

    def claim(self, item: pytest.Item) -> bool:
        try:
            Path(self.queue, hashlib.sha256(item.nodeid.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def run(self, item: pytest.Item) -> bool:
        """Returns whether this process can still use the GPU."""
        self.reports.clear()
        self.tally.add(item.nodeid, "interrupted", self.log)  # This stands if the process ends.
        faulthandler.dump_traceback_later(self.hang_seconds, exit=True, file=STDERR)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        texts = [report.longreprtext for report in self.reports if not report.passed]
        outcomes = {report.outcome for report in self.reports}
        if (error := cuda_error()) is not None:
            texts.append(f"The CUDA context is broken after this test: {error}")
            outcomes.add("failed")
        faulthandler.cancel_dump_traceback_later()
        result = next(worst for worst in ("failed", "skipped", "passed") if worst in outcomes)
        self.tally.add(item.nodeid, result, self.log, "\n".join(texts))
        return error is None

"""Runs Python tests in several processes, and replaces each that ends early."""

import itertools
import json
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from .commands import last_lines, read_log, run
from .parts import Job, Outcome, in_threads
from .tally import Tally

SETTINGS_VARIABLE = "GPU_CHECK_WORKER"
# Processes outnumber cores, and OpenMP's idle threads would spin.
SHARED_CORES = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
# Descriptors are not captured, or a crash would take CUDA's and NCCL's last words with it.
PYTEST = (sys.executable, "-m", "pytest", "-v", "--tb=short", "--capture=sys", "-pno:cacheprovider")
PYTESTS_FRAMES = re.compile(r'^ *File ".*(/_?pytest/|/pluggy/|runpy|pytest_worker).*\n', re.M)


@dataclass(frozen=True)
class PythonTests:
    arguments: Sequence[str]  # pytest's, which pick the tests.
    workers: int
    with_ranks: bool | None = None  # Only the tests that start ranks, only the others, or all.
    sample: int | None = None  # Only this many tests.
    hang_seconds: float = 130  # A little more than ranks get, so that they can report first.
    # How many more workers join when each of these parts is over, and its cores are free.
    late_workers: Mapping[str, int] = field(default_factory=dict)

    def __call__(self, job: Job) -> Outcome:
        with tempfile.TemporaryDirectory() as queue:
            return _Pool(self, job, Path(queue)).run()


class _Pool:
    def __init__(self, suite: PythonTests, job: Job, queue: Path) -> None:
        self.suite, self.job, self.queue = suite, job, queue
        self.tally = Tally(job.file(".jsonl"))
        self.numbers = itertools.count(1)
        self.errors: list[str] = []
        self.drained = threading.Event()  # A worker has ended, and none was started in its place.

    def run(self) -> Outcome:
        workers: list[Callable[[], None]] = [self.keep_worker] * self.suite.workers
        for part, count in self.suite.late_workers.items():
            workers += [partial(self.keep_late_worker, part)] * count
        in_threads(workers)
        tests = self.tests()
        if tests is None and not self.errors:
            self.errors.append("the time ran out while pytest collected the tests")
        elif tests == [] and not self.tally.latest():
            self.errors.append("no test matches")
        return self.tally.outcome(tests or [], self.errors)

    def tests(self) -> list[str] | None:
        listing = self.queue / "tests.json"
        return json.loads(listing.read_text()) if listing.exists() else None

    def has_work(self) -> bool:
        tests = self.tests()
        unclaimed = tests is None or not self.tally.latest().keys() >= set(tests)
        return unclaimed and not self.job.deadline.passed()

    def keep_late_worker(self, part: str) -> None:
        while not self.drained.wait(0.2):
            if self.job.is_over(part):
                return self.keep_worker()

    def keep_worker(self) -> None:
        try:
            while self.has_work() and self.run_worker():
                pass
        finally:
            self.drained.set()

    def run_worker(self) -> bool:
        """Returns whether the worker began any test. If not, another would do no better."""
        log = self.job.file(f"-{next(self.numbers)}.log")
        settings = {
            "queue": str(self.queue),
            "results": str(self.tally.path),
            "log": log.name,
            "with_ranks": self.suite.with_ranks,
            "sample": self.suite.sample,
            "hang_seconds": self.suite.hang_seconds,
        }
        command = [*PYTEST, "-p", "gpu_check.pytest_worker", *self.suite.arguments]
        env = {**SHARED_CORES, SETTINGS_VARIABLE: json.dumps(settings)}
        status = run(command, log, self.job.deadline, env)

        own = [entry for entry in self.tally.latest().values() if entry["log"] == log.name]
        unfinished = [entry["test"] for entry in own if entry["result"] == "interrupted"]
        if status is not None:
            ending = last_lines(PYTESTS_FRAMES.sub("", read_log(log)), 25)
            for test in unfinished:
                text = f"{ending}\nThe process crashed or hung here: exit status {status}."
                self.tally.add(test, "failed", log.name, text)
            # With 1 pytest says that a test failed, and with 5 that none matched.
            if not unfinished and (status not in (0, 1, 5) or self.tests() is None):
                self.errors.append(f"pytest ended with status {status} in {log.name}\n{ending}")
        return not {entry["test"] for entry in own}.isdisjoint(self.tests() or [])

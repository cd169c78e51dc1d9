"""Runs GoogleTest programs in batches. A process stops at its first failure, so that a sticky CUDA
error cannot fail the tests that follow."""

import itertools
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .commands import Command, last_lines, read_log, run
from .parts import Job, Outcome, Status, in_threads
from .python_tests import SHARED_CORES
from .tally import Tally

NO_DEVICE = 77  # The exit status of a program that finds no GPU.
ENV = {**SHARED_CORES, "GTEST_COLOR": "no", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
RESULTS = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
Batch = tuple[Path, Sequence[str]]


@dataclass(frozen=True)
class CppTests:
    programs: Mapping[Path, str]  # The --gtest_filter of each.
    workers: int
    batch_size: int = 20
    batch_seconds: float = 90
    wrapper: Command = ()  # It starts each batch, as compute-sanitizer does.
    sample: int | None = None  # Only this many tests of each program.

    def __call__(self, job: Job) -> Outcome:
        return _Pool(self, job).run()


def listed_tests(listing: str) -> list[str]:
    tests, suite = [], ""
    for line in listing.splitlines():
        if match := re.match(r"(\S+\.)( +#.*)?$", line):
            suite = match[1]
        elif suite and (match := re.match(r"  (\S+)", line)):
            tests.append(suite + match[1])
    return tests


def results_in(output: str) -> list[tuple[str, str | None, str]]:
    """The name, result and output of each test that began, up to the first failure."""
    results: list[tuple[str, str | None, str]] = []
    for section in output.split("[ RUN      ] ")[1:]:
        name, _, text = section.partition("\n")
        end = re.search(rf"\[ +(OK|FAILED|SKIPPED) +\] {re.escape(name)}[ ,\n]", text)
        results.append((name, RESULTS[end[1]], text[: end.start()]) if end else (name, None, text))
        if results[-1][1] == "failed":
            break
    return results


class _Pool:
    def __init__(self, suite: CppTests, job: Job) -> None:
        self.suite, self.job = suite, job
        self.tally = Tally(job.file(".jsonl"))
        self.numbers = itertools.count(1)
        self.errors: list[str] = []
        self.without_device: list[str] = []
        self.batches: deque[Batch] = deque()

    def run(self) -> Outcome:
        names = []
        for program, pattern in self.suite.programs.items():
            tests, size = self.tests_of(program, pattern), self.suite.batch_size
            names += [f"{program.name}:{test}" for test in tests]
            self.batches.extend((program, tests[i : i + size]) for i in range(0, len(tests), size))
        in_threads([self.work] * self.suite.workers)
        outcome = self.tally.outcome(names, self.errors)
        if not self.without_device:
            return outcome
        status = Status.INCOMPLETE if outcome.status is Status.PASSED else outcome.status
        detail = f"{outcome.detail}; {', '.join(self.without_device)} found no GPU"
        return replace(outcome, status=status, detail=detail)

    def tests_of(self, program: Path, pattern: str) -> list[str]:
        if not program.exists():
            self.errors.append(f"{program.name} was not built")
            return []
        log = self.job.file(f"-{program.name}.log")
        command: Command = [program, "--gtest_list_tests", f"--gtest_filter={pattern}"]
        status = run(command, log, self.job.deadline.within(30), ENV)
        tests = listed_tests(read_log(log))
        if status == NO_DEVICE:
            self.without_device.append(program.name)
        elif status != 0 or not tests:
            ending = last_lines(read_log(log), 10)
            self.errors.append(f"{program.name} lists no tests that match {pattern}\n{ending}")
        return tests[: self.suite.sample]

    def work(self) -> None:
        while not self.job.deadline.passed():
            try:
                program, tests = self.batches.popleft()
            except IndexError:
                return
            if rest := self.run_batch(program, tests):
                self.batches.append((program, rest))

    def run_batch(self, program: Path, tests: Sequence[str]) -> list[str]:
        """Returns the tests that are left for a new process."""
        log = self.job.file(f"-{next(self.numbers)}.log")
        options = ["--gtest_fail_fast", f"--gtest_filter={':'.join(tests)}"]
        deadline = self.job.deadline.within(self.suite.batch_seconds)
        status = run([*self.suite.wrapper, program, *options], log, deadline, ENV)
        output = read_log(log)
        results = results_in(output)
        out_of_time = status is None and self.job.deadline.passed()
        if status is None and not out_of_time and len(results) > 1 and results[-1][1] is None:
            results.pop()  # The earlier tests took some of this one's time.

        how = "hung" if status is None else f"ended with status {status}"
        ending = f"{last_lines(output, 25)}\nThe process {how}."
        for name, result, text in results:
            if result is None:
                result, text = ("interrupted", text) if out_of_time else ("failed", ending)
            self.tally.add(f"{program.name}:{name}", result, log.name, text)
        # A sanitizer's findings, or a crash at exit, fail no test.
        unexplained = status and all(result in ("passed", "skipped") for _, result, _ in results)
        if unexplained or not (results or out_of_time):
            self.errors.append(f"{program.name} {how} in {log.name}\n{ending}")
        begun = {name for name, _, _ in results}
        return [test for test in tests if test not in begun] if results else []

"""What the check consists of. Timings have the card to themselves; then all tests share it."""

import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from .build import CPP_TESTS, NCCL_TESTS, Build
from .commands import ROOT, read_log
from .cpp_tests import CppTests
from .nvidia_tools import profile, sanitize
from .parts import Job, Outcome, Part, Status
from .python_tests import PythonTests

MODULE = (sys.executable, "-m")
TIMED = ("step", "benchmark", "ncu")
SANITIZERS = ("memcheck", "racecheck", "synccheck")
BYTES_FOR_1B = 64e9
REHEARSED_TESTS = 4
Action = Callable[[Job], Outcome]


@dataclass(frozen=True)
class Plan:
    build: Build
    rehearsal: bool = False  # Run a little of each part on the CPU.
    installed: bool = False  # Take the halfstep that Python finds, and build none.
    workload: str | None = None

    def parts(self) -> list[Part]:
        built = ("card",) if self.installed else ("build",)
        program = () if self.installed else ("build-cli",)
        on_card = partial(Part, needs=built, after=TIMED)
        in_cpp = partial(Part, needs=("build",), after=TIMED, uses=("build-cpp",))
        parts = [
            Part("card", self.card),
            Part("build", self.build.extension, needs=("card",)),
            Part("step", self.rehearsed(self.step), built),
            Part("benchmark", self.rehearsed(self.benchmark), built, after=("step",)),
            Part("ncu", self.gpu_only(self.ncu), built, after=("step", "benchmark")),
            Part("build-cli", self.build.program, needs=("build",)),
            Part("build-cpp", self.build.cpp_tests, needs=("build",), after=("build-cli",)),
            on_card("python", self.rehearsed(self.python), uses=program),
            on_card("ranks", self.rehearsed(self.ranks), uses=program),
            on_card("trainers", self.rehearsed(self.trainers)),
        ]
        if self.installed:
            return [part for part in parts if not part.name.startswith("build")]
        kernels = self.build.test_program(next(iter(CPP_TESTS)))
        actions = {"cpp": self.rehearsed(self.cpp), "nccl": self.rehearsed(self.nccl)}
        for tool in SANITIZERS:
            actions[tool] = self.gpu_only(partial(sanitize, tool=tool, program=kernels))
        return parts + [in_cpp(name, action) for name, action in actions.items()]

    def card(self, job: Job) -> Outcome:
        path = job.file(".json")
        if self.rehearsal:
            path.write_text(json.dumps({"architecture": "90"}))
            return Outcome(Status.REHEARSED, "no GPU is used, and the build is for sm_90")
        outcome = job.within(90).run([*MODULE, "gpu_check.card", path])
        if outcome.status is not Status.PASSED:
            return outcome
        facts = json.loads(path.read_text())
        detail = "{name}, sm_{architecture}, PyTorch {torch}".format(**facts)
        return replace(outcome, detail=detail)

    def step(self, job: Job) -> Outcome:
        outcome = job.within(45).run([*MODULE, "gpu_check.plain_step", self.device()])
        if "The self-test failed" in read_log(job.file(".log")):
            os.environ["HALFSTEP_SELF_TEST"] = (
                "0"  # So that the other parts show what else differs.
            )
        return outcome

    def benchmark(self, job: Job) -> Outcome:
        workload = self.workload
        if workload is None and self.rehearsal:
            workload = "tiny"
        elif workload is None:
            card = json.loads((job.logs / "card.json").read_text())
            workload = "1b" if card["bytes"] >= BYTES_FOR_1B else "gpt2"
        figures = job.file(".json")
        options = ["--device", self.device(), "--workload", workload, "--json", str(figures)]
        outcome = job.within(130).run([*MODULE, "benchmarks.gpu", *options])
        if outcome.status is not Status.PASSED:
            return outcome
        met = [target["met"] for target in json.loads(figures.read_text())["targets"].values()]
        detail = "" if self.rehearsal else f"{workload}: {sum(met)} of {len(met)} targets met"
        return replace(outcome, detail=detail, text=read_log(job.file(".log")).partition("\n")[2])

    def ncu(self, job: Job) -> Outcome:
        # Far larger than the caches, yet small enough for ncu to save and restore for each pass.
        workload = self.workload or "gpt2"
        return profile(job.within(60), [*MODULE, "benchmarks.gpu_profile", "--workload", workload])

    def python(self, job: Job) -> Outcome:
        tests = replace(self.pytest("tests/python", 6), with_ranks=False)
        return replace(tests, late_workers={"cpp": self.share(3)})(job)

    def ranks(self, job: Job) -> Outcome:
        tests = replace(self.pytest("tests/python", 3), with_ranks=True)
        return replace(tests, late_workers={"python": self.share(3)})(job)

    def trainers(self, job: Job) -> Outcome:
        # Versions that are too old are tried all the same, so the summary names them.
        requirements = (ROOT / "requirements-trainers.txt").read_text()
        required = re.findall(r"^(\w+)>=(.+)", requirements, re.M)
        try:
            versions = [
                f"{name} {importlib.metadata.version(name)} (needs {oldest})"
                for name, oldest in required
            ]
        except importlib.metadata.PackageNotFoundError as error:
            return Outcome(Status.SKIPPED, f"{error.name} is not installed")
        outcome = self.pytest("tests/slow/trainers", 1)(job)
        return replace(outcome, detail=f"{outcome.detail}; {', '.join(versions)}")

    def cpp(self, job: Job) -> Outcome:
        return self.gtest(CPP_TESTS, self.share(3))(job)

    def nccl(self, job: Job) -> Outcome:
        if not self.build.has_nccl():
            return Outcome(Status.SKIPPED, "NCCL was not found. Set NCCL_ROOT")
        return self.gtest({NCCL_TESTS: "*"}, 1)(job)

    def pytest(self, folder: str, sixteenths: int) -> PythonTests:
        if self.rehearsal:
            return PythonTests(["-m", "not gpu and not slow", folder], 1, sample=REHEARSED_TESTS)
        return PythonTests(["-m", "gpu and not slow", folder], self.share(sixteenths))

    def gtest(self, filters: dict[str, str], workers: int) -> CppTests:
        programs = {self.build.test_program(name): pattern for name, pattern in filters.items()}
        if self.rehearsal:
            return CppTests(dict.fromkeys(programs, "*"), workers, sample=REHEARSED_TESTS)
        return CppTests(programs, workers)

    def share(self, sixteenths: int) -> int:
        """Processes for that share of the cores. More than on 16 would only queue for the card."""
        return max(1, min(self.build.cores, 16) * sixteenths // 16)

    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def rehearsed(self, action: Action) -> Action:
        def on_cpu(job: Job) -> Outcome:
            outcome = action(job)
            passed = outcome.status is Status.PASSED
            return replace(outcome, status=Status.REHEARSED) if passed else outcome

        return on_cpu if self.rehearsal else action

    def gpu_only(self, action: Action) -> Action:
        return (lambda _: Outcome(Status.SKIPPED, "it needs a GPU")) if self.rehearsal else action

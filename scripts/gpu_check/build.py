"""Builds for the one card at hand: the extension first, so that figures come early."""

import importlib.util
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .commands import ROOT, Command
from .parts import Job, Outcome, Status

STAGE = ROOT / "build" / "gpu-stage"
# The test programs' folders below tests/cpp, and the filter that picks their tests on a GPU.
CPP_TESTS = {
    "backend/cuda/halfstep_cuda_tests": "*",
    "halfstep_tests": "*cuda*",
    "halfstep_parallel_tests": "*cuda*:*Gpu*:*Device*",
    "checkpoint/halfstep_checkpoint_tests": "*cuda*:*Stream*",
}
NCCL_TESTS = "halfstep_nccl_tests"


def wheel_nccl() -> str | None:
    """The folder of the NCCL that PyTorch's wheel brings."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    return next(iter(spec.submodule_search_locations or ()), None) if spec else None


@dataclass(frozen=True)
class Build:
    folder: Path
    cores: int

    @property
    def site(self) -> Path:
        """The folder that has the package with its extension."""
        return self.folder / "site"

    def test_program(self, name: str) -> Path:
        return self.folder / "tests" / "cpp" / name

    def has_nccl(self) -> bool:
        return "/src/comm/nccl.cpp" in (self.folder / "compile_commands.json").read_text()

    def extension(self, job: Job) -> Outcome:
        architecture = json.loads((job.logs / "card.json").read_text())["architecture"]
        generator = "Ninja" if shutil.which("ninja") else "Unix Makefiles"
        options = {
            "CMAKE_CUDA_ARCHITECTURES": f"{architecture}-real",
            # CMake takes this from the environment one configuration late, and then rebuilds.
            "CMAKE_CUDA_COMPILER_LAUNCHER": os.environ.get("CMAKE_CUDA_COMPILER_LAUNCHER", ""),
            "HALFSTEP_CLI": "ON",
            "HALFSTEP_MPI": "OFF",
            "HALFSTEP_PYTHON": "ON",
            "HALFSTEP_TESTS": "OFF",  # A missing GoogleTest must not cost the figures.
            "NCCL_ROOT": os.environ.get("NCCL_ROOT") or wheel_nccl() or "",
            "Python_EXECUTABLE": sys.executable,
        }
        configure: Command = ["cmake", "--preset", "cuda", "-B", self.folder, "-G", generator]
        defined = [f"-D{name}={value}" for name, value in options.items()]
        shutil.rmtree(self.site, ignore_errors=True)
        outcome = job.run([*configure, *defined], self._make(self.cores, "_native"))
        if outcome.status is Status.PASSED:
            package = shutil.copytree(ROOT / "python" / "halfstep", self.site / "halfstep")
            for library in self.folder.glob("python/bindings/_native.*.so"):
                shutil.copy(library, package)
        return outcome

    def program(self, job: Job) -> Outcome:
        """The `halfstep` program, which some Python tests run."""
        return job.run(self._make_beside_benchmark("halfstep_cli"))

    def cpp_tests(self, job: Job) -> Outcome:
        names = [*CPP_TESTS, NCCL_TESTS] if self.has_nccl() else [*CPP_TESTS]
        for name in names:  # If the build fails, no older program may be run in its place.
            self.test_program(name).unlink(missing_ok=True)
        options = ["-DHALFSTEP_TESTS=ON"]
        if (sources := STAGE / "googletest").is_dir():
            options += [
                f"-DHALFSTEP_GTEST_SOURCE={sources}",
                "-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON",
            ]
        make = self._make_beside_benchmark(*(Path(name).name for name in names))
        keep_going = ["--", "-k0" if shutil.which("ninja") else "-k"]
        return job.run(["cmake", "-S", ROOT, "-B", self.folder, *options], [*make, *keep_going])

    def _make(self, jobs: int, *targets: str) -> Command:
        return ["cmake", "--build", self.folder, "--parallel", str(jobs), "--target", *targets]

    def _make_beside_benchmark(self, *targets: str) -> Command:
        """Leaves cores free for the benchmark, whose host thread must stay ahead of the GPU."""
        return ["nice", *self._make(max(1, self.cores * 3 // 4), *targets)]

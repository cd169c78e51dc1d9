"""What the install tests share. They print times, and assert none."""

import contextlib
import importlib.metadata
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def run(*command, cwd, **environment):
    subprocess.run(command, cwd=cwd, env=os.environ | environment, check=True)


@contextlib.contextmanager
def timed(what):
    def cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, cpu = time.perf_counter(), cpu_seconds()
    yield
    print(f"{what}: {time.perf_counter() - start:.1f} s, {cpu_seconds() - cpu:.1f} CPU seconds")


def path_with_driver(folder, answer, status=0):
    """A PATH whose nvidia-smi prints `answer` when asked for compute capabilities."""
    program = folder / "driver" / "nvidia-smi"
    program.parent.mkdir()
    asked = '[ "$*" = "--query-gpu=compute_cap --format=csv,noheader" ] || exit 2'
    program.write_text(f"#!/bin/sh\n{asked}\nprintf '%s' '{answer}'\nexit {status}\n")
    program.chmod(0o755)
    return f"{program.parent}:{os.environ['PATH']}"


def requirements_in(site):
    (distribution,) = importlib.metadata.distributions(name="halfstep", path=[str(site)])
    return distribution.requires


def train(python, site, cuda, **environment):
    """Runs the program and a short training with the halfstep in `site`, from beside that."""
    folder = site.parent
    run(site / "bin" / "halfstep", "info", cwd=folder, **environment)
    assert any(requirement.startswith("torch") for requirement in requirements_in(site))
    script = shutil.copy(Path(__file__).with_name("train_briefly.py"), folder)
    expected = ("--expect-under", site, "--expect-cuda", cuda)
    run(python, script, *expected, cwd=folder, PYTHONPATH=str(site), **environment)

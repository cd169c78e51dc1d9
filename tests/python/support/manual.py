"""Runs and compiles the examples in a page of the manual, the present one or a released one."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[3]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# `make check ONLY=trainers` installs the first, and `ONLY=hosts` the second. The keys are file
# names, so they cover a guide and its reference page.
NEEDS = {
    "trainers.md": ("transformers", "accelerate", "lightning"),
    "frameworks.md": ("timm", "torchtitan"),
}
# What torchrun gives a single rank. Port 0 is any free one.
ONE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}


def blocks(text, language):
    return [code for kind, code in FENCED.findall(text) if kind == language]


@contextmanager
def sandbox(folder):
    """Examples may write files, draw random numbers and start a process group."""
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(devices=[]):
        patch.chdir(folder)
        torch.manual_seed(0)
        try:
            yield patch
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


def run_python_examples(name, text, folder):
    """A page's examples run in order, and a later one may use an earlier one's names."""
    for package in NEEDS.get(Path(name).name, ()):
        pytest.importorskip(package)
    names = {"__name__": "example"}
    with sandbox(folder) as patch:
        for code in blocks(text, "python"):
            if "init_process_group" in code:
                for variable, value in ONE_RANK.items():
                    patch.setenv(variable, value)
            exec(compile(code, name, "exec", dont_inherit=True), names)
            for key, value in names.items():
                if isinstance(value, torch.optim.Optimizer) and hasattr(value, "report"):
                    assert value.report is not None, f"{key} in {name} has taken no step"


def compile_cpp_examples(text):
    """A page's examples compile as one file."""
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include"]
    source = "".join(blocks(text, "cpp"))
    subprocess.run([*compiler, "-x", "c++", "-"], input=source, text=True, check=True)

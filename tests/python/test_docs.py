"""The manual's examples run, its commands exist, and its links lead somewhere."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from checkpoints import program

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# `make check ONLY=trainers` installs these.
NEEDS = {"trainers.md": ("transformers", "accelerate", "lightning")}
NEEDS["frameworks.md"] = ("timm", "torchtitan")  # And `ONLY=hosts` these.
# What torchrun gives a single rank. Port 0 is any free one.
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text()) if kind == language]


def pages_with(language=None):
    pages = [page for page in PAGES if language is None or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def commands(page):
    """The lines of shell blocks, and all code within sentences."""
    lines = [line for code in blocks(page, "sh") for line in code.splitlines()]
    spans = re.findall(r"`([^`]+)`", FENCED.sub("", page.read_text()))
    return [line.partition("#")[0] for line in lines] + spans


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """Examples may write files, draw random numbers and start a process group."""
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pages_with("python")
def test_python_examples_run(page, sandbox, monkeypatch):
    """A page's examples run in order, and a later one may use an earlier one's names."""
    for package in NEEDS.get(page.name, ()):
        pytest.importorskip(package)
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        if "init_process_group" in code:
            for name, value in ONE_RANK.items():
                monkeypatch.setenv(name, value)
        exec(compile(code, page.name, "exec", dont_inherit=True), names)
        for value in names.values():
            if isinstance(value, torch.optim.Optimizer):
                assert value.report.step > 0


@pages_with("cpp")
def test_cpp_examples_compile(page):
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include"]
    source = "".join(blocks(page, "cpp"))
    subprocess.run([*compiler, "-x", "c++", "-"], input=source, text=True, check=True)


@pages_with("console")
def test_the_program_prints_what_is_shown(page):
    for session in blocks(page, "console"):
        command, _, output = session.partition("\n")
        assert program(*command.removeprefix("$ halfstep ").split()).stdout == output


@pages_with()
def test_no_example_escapes_these_tests(page):
    languages = {kind for kind, _ in FENCED.findall(page.read_text())}
    assert languages <= {"python", "cpp", "console", "sh", "cmake"}


@pages_with()
def test_commands_exist(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for command in commands(page):
        if make := re.search(r"(?:^|\s)make ([a-z-]+)(?: ONLY=([\w-]+))?", command):
            target, part = make.groups()
            assert target in targets, command
            assert part is None or (ROOT / "scripts" / target / f"{part}.sh").exists(), command
        if own := re.match(r"halfstep ([a-z]+)", command):
            usage = program(own[1], "--help").stdout
            assert all(flag in usage for flag in re.findall(r"--\w+", command)), command
        folders = "benchmarks|examples|include|scripts|src|tests"
        for path in re.findall(rf"(?:^|\s)((?:{folders})/[\w./-]*)", command):
            assert "NAME" in path or (ROOT / path).exists(), command


@pages_with()
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, target

"""The examples in the manual of release 0.1 work with the present package and headers."""

import re
import subprocess

import pytest

from manual import ROOT, blocks, compile_cpp_examples, run_python_examples

RELEASE = "6fd07ece113f490b22ea494df81c9b6bdc0aceda"


def git(*words):
    command = ["git", "-C", ROOT, *words]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout


try:
    FILES = git("ls-tree", "-r", "--name-only", RELEASE).splitlines()
except (FileNotFoundError, subprocess.CalledProcessError):
    pytest.skip(
        f"the released manual is in commit {RELEASE[:7]}, which this copy of the sources lacks. "
        "Use a full git clone, or run: git fetch --unshallow",
        allow_module_level=True,
    )
PAGES = {
    name: git("show", f"{RELEASE}:{name}")
    for name in FILES
    if re.fullmatch(r"README\.md|docs/[^/]+\.md", name)
}


def pages_with(language):
    return pytest.mark.parametrize("name", [n for n in PAGES if blocks(PAGES[n], language)])


@pages_with("python")
def test_python_examples_still_run(name, tmp_path):
    run_python_examples(name, PAGES[name], tmp_path)


@pages_with("cpp")
def test_cpp_examples_still_compile(name):
    compile_cpp_examples(PAGES[name])

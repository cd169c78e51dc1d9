"""Each documented way to install halfstep gives something that trains, away from the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = (sys.executable, "-m", "pip")

# Every test here compiles the library from nothing.
pytestmark = pytest.mark.timeout(900)


def run(*command, cwd, **environment):
    subprocess.run(command, cwd=cwd, env=os.environ | environment, check=True)


def install_and_train(requirement, folder):
    # --target leaves this environment as it is, and --no-deps borrows its PyTorch.
    site = folder / "site"
    run(*PIP, "install", "--no-deps", "--target", site, requirement, cwd=folder)
    (distribution,) = importlib.metadata.distributions(name="halfstep", path=[str(site)])
    assert any(dependency.startswith("torch") for dependency in distribution.requires)

    script = shutil.copy(Path(__file__).with_name("train_briefly.py"), folder)
    run(sys.executable, script, "--expect-under", site, cwd=folder, PYTHONPATH=str(site))


def test_a_wheel_built_here_trains(tmp_path):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("halfstep-*.whl")
    install_and_train(wheel, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_the_last_commit_installs_from_git_and_trains(tmp_path):
    install_and_train(f"git+{ROOT.as_uri()}", tmp_path)


def cmake_build(source, build, *options):
    configure = ("-S", source, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release")
    run("cmake", *configure, *options, cwd=build.parent)
    run("cmake", "--build", build, cwd=build.parent)


def test_a_cpp_project_finds_the_installed_library_and_trains(tmp_path):
    library, prefix = tmp_path / "library", tmp_path / "prefix"
    cmake_build(ROOT, library)
    run("cmake", "--install", library, "--prefix", prefix, cwd=tmp_path)

    # The installation must need neither its build folder nor the place where it was first put.
    shutil.rmtree(library)
    prefix = prefix.rename(tmp_path / "moved")

    project = shutil.copytree(ROOT / "examples" / "cpp", tmp_path / "project")
    cmake_build(project, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run(tmp_path / "build" / "fit", cwd=tmp_path)

"""Each documented way to install halfstep gives something that trains, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from installing import ROOT, path_with_driver, requirements_in, run, timed, train

PIP = (sys.executable, "-m", "pip")
ONE_ARCHITECTURE = "CMAKE_CUDA_ARCHITECTURES=80-real"  # nvcc is slow.
# It is the packaging that is under test, and optimising takes half of the time.
UNOPTIMISED = "CMAKE_CXX_FLAGS_RELEASE=-O0"

# Every test here compiles the library from nothing.
pytestmark = pytest.mark.timeout(900)


def install(requirement, folder, **environment):
    # --target leaves this environment as it is, and --no-deps borrows its PyTorch.
    site = folder / "site"
    run(*PIP, "install", "--no-deps", "--target", site, requirement, cwd=folder, **environment)
    return site


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    build = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=ROOT)
    (archive,) = folder.glob("halfstep-*.tar.gz")
    return archive


def test_the_sdist_holds_the_sources_and_no_build_outputs(sdist):
    with tarfile.open(sdist) as archive:
        held = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    folders = ("cli", "cmake", "include", "python", "src")
    found = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    outputs = (".pyc", ".pyi", ".so", ".o", ".a", ".whl")
    assert {path.relative_to(ROOT) for path in found if path.suffix not in outputs} <= held
    assert [path for path in held if path.suffix in outputs] == []
    assert {path.parts[0] for path in held if len(path.parts) > 1} == {
        *folders,
        *("benchmarks", "docs", "examples", "scripts", "tests"),
    }


def test_a_wheel_from_the_sdist_includes_cuda_for_a_named_card_and_trains(tmp_path, sdist, nvcc):
    options = ("--no-deps", "--wheel-dir", tmp_path, f"-Ccmake.define.{ONE_ARCHITECTURE}")
    run(
        *PIP,
        "wheel",
        *options,
        f"-Ccmake.define.{UNOPTIMISED}",
        sdist,
        cwd=tmp_path,
        CUDACXX=str(nvcc),
    )
    (wheel,) = tmp_path.glob("halfstep-*.whl")
    train(sys.executable, install(wheel, tmp_path), cuda="ON")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_the_last_commit_installs_from_git_with_no_driver_and_trains(tmp_path, nvcc, monkeypatch):
    for name in ("CMAKE_CXX_COMPILER_LAUNCHER", "CMAKE_CUDA_COMPILER_LAUNCHER", "CUDAARCHS"):
        monkeypatch.delenv(name, raising=False)
    no_driver = path_with_driver(tmp_path, "", status=9)
    with timed("Installing from git, with no ccache"):
        site = install(f"git+{ROOT.as_uri()}", tmp_path, PATH=no_driver, CUDACXX=str(nvcc))
    assert not any("nanobind" in requirement for requirement in requirements_in(site))
    train(sys.executable, site, cuda="OFF")


def cmake_build(source, build, *options):
    configure = ("-S", source, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release")
    run("cmake", *configure, *options, cwd=build.parent)
    run("cmake", "--build", build, cwd=build.parent)


def install_library(folder, *options):
    """Returns the option by which a project finds it."""
    # At this depth, ccache shares the objects with the build of scripts/check/nvcc.sh.
    library, prefix = ROOT / "build" / "package", folder / "prefix"
    shutil.rmtree(library, ignore_errors=True)
    library.parent.mkdir(exist_ok=True)
    cmake_build(ROOT, library, f"-D{UNOPTIMISED}", *options)
    run("cmake", "--install", library, "--prefix", prefix, cwd=folder)

    # The installation must need neither its build folder nor the place where it was first put.
    shutil.rmtree(library)
    return f"-DCMAKE_PREFIX_PATH={prefix.rename(folder / 'moved')}"


@pytest.fixture(scope="module")
def without_cuda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    found_by = install_library(folder, "-DHALFSTEP_CUDA=OFF")
    run(folder / "moved" / "bin" / "halfstep", "info", cwd=folder)
    return [found_by]


@pytest.fixture(scope="module")
def with_cuda(tmp_path_factory, nvcc):
    options = ("-DHALFSTEP_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-D{ONE_ARCHITECTURE}")
    found_by = install_library(tmp_path_factory.mktemp("cuda"), "-DHALFSTEP_CLI=OFF", *options)
    return [found_by, f"-DCUDAToolkit_ROOT={nvcc.resolve().parents[1]}"]


def build_project(source, folder, options):
    cmake_build(shutil.copytree(source, folder / "project"), folder / "build", *options)
    return folder / "build"


@pytest.mark.parametrize("library", ["without_cuda", "with_cuda"])
def test_a_cpp_project_finds_the_installed_library_and_trains(request, tmp_path, library):
    build = build_project(ROOT / "examples" / "cpp", tmp_path, request.getfixturevalue(library))
    run(build / "fit", cwd=tmp_path)


@pytest.mark.parametrize(
    ("library", "advice"),
    [
        ("without_cuda", r"built without CUDA.*pip install .*HALFSTEP_CUDA=ON"),
        ("with_cuda", r"CUDA does not start.*needs a driver"),
    ],
)
def test_a_cuda_tensor_that_cannot_be_stepped_gets_advice(request, tmp_path, library, advice):
    source = Path(__file__).with_name("cuda_tensor")
    build = build_project(source, tmp_path, request.getfixturevalue(library))
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert re.search(advice, subprocess.check_output(build / "cuda_tensor", env=hidden, text=True))

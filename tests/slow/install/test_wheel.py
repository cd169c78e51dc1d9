"""The wheel that `make wheel` has left in dist/ works on other machines and other Pythons."""

import os
import platform
import subprocess
import sys
import zipfile
from io import BytesIO

import pytest
from elftools.elf.elffile import ELFFile
from installing import ROOT, requirements_in, run, timed, train

BUILD = ROOT / "build" / "wheel"
EXTENSION = "halfstep/_native.abi3.so"
# scripts/release-check/wheel.sh makes the second, with a PyTorch of its own.
PYTHONS = {"this": sys.executable, "another": str(BUILD / "python" / "bin" / "python")}

THREADS = """
import torch, halfstep
torch.set_num_threads(3)
p = torch.zeros(100_000, requires_grad=True)
p.grad = torch.ones_like(p)
opt = halfstep.AdamW([p])
opt.step()
assert opt.report.threads == 3
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
assert len(runtimes) == 1 and "/torch" in runtimes.pop()
"""


@pytest.fixture(scope="module")
def wheel():
    (found,) = (ROOT / "dist").glob(f"halfstep-*-abi3-*_{platform.machine()}.whl")
    return found


@pytest.fixture(scope="module")
def binaries(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return {name: ELFFile(BytesIO(data)) for name, data in files.items() if data[:4] == b"\x7fELF"}


def dynamic_entries(binary, tag):
    entries = binary.get_section_by_name(".dynamic").iter_tags(f"DT_{tag.upper()}")
    return {getattr(entry, tag) for entry in entries}


def test_it_is_for_python_3_10_and_glibc_2_28(wheel):
    assert wheel.name.endswith(f"-cp310-abi3-manylinux_2_28_{platform.machine()}.whl")


def test_only_the_extension_needs_an_openmp_runtime_and_none_is_inside(binaries):
    (program,) = binaries.keys() - {EXTENSION}
    assert program.endswith("/scripts/halfstep")
    assert "libgomp.so.1" in dynamic_entries(binaries[EXTENSION], "needed")
    assert "libgomp.so.1" not in dynamic_entries(binaries[program], "needed")


def test_no_library_is_looked_for_in_the_build_machines_folders(binaries):
    for binary in binaries.values():
        assert not dynamic_entries(binary, "rpath") | dynamic_entries(binary, "runpath")


def test_it_has_kernels_for_every_card(binaries):
    section = binaries[EXTENSION].get_section_by_name
    assert section(".nv_fatbin").data_size > 0
    assert b"architectures 75 80-real 90-real 100-real 120-real." in section(".rodata").data()


@pytest.fixture(scope="module", params=PYTHONS)
def installed(request, tmp_path_factory, wheel):
    """A Python, and the folder into which it has installed the wheel with nothing on its PATH."""
    python, folder = PYTHONS[request.param], tmp_path_factory.mktemp("wheel")
    version = subprocess.check_output([python, "--version"], text=True).strip()
    assert version.startswith("Python {}.{}.".format(*sys.version_info)) == (
        request.param == "this"
    )
    site = folder / "site"
    install = (python, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site)
    with timed(f"Installing the wheel and its dependencies but PyTorch into {version}"):
        run(*install, wheel, cwd=folder, PATH=str(folder))
        others = [name for name in requirements_in(site) if not name.startswith("torch")]
        run(*install, *others, cwd=folder, PATH=str(folder))
    return python, site


def test_it_trains_with_no_compiler(installed):
    python, site = installed
    assert list(site.glob("nanobind_backend*"))  # Or .venv's would be taken.
    train(python, site, cuda="ON", PATH=str(site))


def test_it_shares_torchs_openmp_runtime(installed):
    python, site = installed
    run(python, "-c", THREADS, cwd=site.parent, PYTHONPATH=str(site))


def test_errors_logs_and_checkpoints_work_on_old_and_new_libstdcxx(installed):
    """These use what scripts/wheel.sh links statically, and throw across nanobind-backend."""
    python, site = installed
    environment = {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}:{os.environ['PATH']}"}
    if python == sys.executable:
        oldest = BUILD / "runtime" / "lib" / "libstdc++.so.6"
        environment["LD_PRELOAD"] = str(oldest.resolve(strict=True))  # ld.so ignores a missing one.
    files = ("optim/test_errors.py", "optim/test_run_log.py", "checkpoint/test_series.py")
    tests = [ROOT / "tests" / "python" / name for name in files]
    run(python, "-m", "pytest", "-q", *tests, cwd=site.parent, **environment)

"""`python -m halfstep.run`, and the import hooks that it shares with `register()`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import halfstep
from halfstep.run.__main__ import main

STARTUP = Path(halfstep.__file__).parent / "run" / "startup"
PACKAGE = STARTUP.parents[2]


def python(*arguments, path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def test_children_keep_their_sitecustomize_and_import_no_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    (tmp_path / "job.py").write_text("""
import os, signal, sitecustomize, subprocess, sys
hooks = sum(hasattr(finder, "registers_halfstep") for finder in sys.meta_path)
heavy = sys.modules.keys() & {"torch", "halfstep"}
print(sys.argv[1:], sitecustomize.MINE, hooks, heavy, flush=True)
if sys.argv[1:]:
    subprocess.run([sys.executable, __file__], check=True)
    os.kill(os.getpid(), signal.SIGTERM)
""")
    done = python("-m", "halfstep.run", tmp_path / "job.py", "a b", "-h", path=[tmp_path, PACKAGE])
    assert done.stdout.splitlines() == ["['a b', '-h'] True 1 set()", "[] True 1 set()"], (
        done.stderr
    )
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")


def test_an_error_in_the_users_sitecustomize_is_shown_as_ever(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import no_such_module")
    done = python("-c", "pass", path=[STARTUP, tmp_path])
    assert done.stderr == python("-c", "pass", path=[tmp_path]).stderr != ""


def test_timm_gets_the_rules_when_it_is_imported_and_only_if_halfstep_is_there(tmp_path):
    for name, text in {
        "hosts/timm/__init__.py": "",
        "hosts/timm/optim.py": "N = 0",
        "ours/halfstep/__init__.py": "",
        "ours/halfstep/integrations/_timm.py": "import timm\ndef register(): timm.optim.N = 1",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    # Without the site's packages, so that only these stand-ins are found.
    program = "import sitecustomize, timm.optim as m; print(m.N, type(m.__loader__).__name__)"
    for folders, known in [(["hosts", "ours"], 1), (["hosts"], 0)]:
        done = python("-S", "-c", program, path=[STARTUP, *(tmp_path / name for name in folders)])
        assert (done.stdout, done.stderr) == (f"{known} SourceFileLoader\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [([], 2, "usage:"), (["--help"], 0, "usage:"), (["./absent"], 127, "cannot run './absent'")],
)
def test_a_wrong_command_line_is_explained(arguments, status, text, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(arguments) == status
    assert text in "".join(capsys.readouterr())

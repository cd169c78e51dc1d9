"""The trainers are optional."""

import subprocess
import sys

PROGRAM = """
import sys
import halfstep

packages = dict(Trainer="transformers", Accelerator="accelerate", LightningCallback="lightning")
assert not sys.modules.keys() & packages.values()
assert not hasattr(halfstep.integrations, "Other")
sys.modules.update(dict.fromkeys(packages.values()))  # As if they were not installed.
for name in packages:
    try:
        getattr(halfstep.integrations, name)
    except ImportError as error:
        assert isinstance(error, halfstep.Error)
        print(error)
"""


def test_no_trainer_is_imported_and_a_missing_one_is_named():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.removeprefix("halfstep.integrations.") for line in done.stdout.splitlines()] == [
        "Trainer needs the package transformers: pip install transformers accelerate",
        "Accelerator needs the package accelerate: pip install accelerate",
        "LightningCallback needs the package lightning: pip install lightning",
    ]

"""A long run, with its guard, log, overflows and saves, holds no more at its end than early on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# The smallest leak in each step would add 2.5 MB to the heap. One Python object for each save would
# add 32 blocks.
ALLOWED = {"resident": 1 << 20, "heap": 32 << 10, "python_blocks": 24, "threads": 0, "files": 0}


@pytest.mark.slow
def test_100_000_steps_show_no_growth_in_memory_threads_or_open_files(tmp_path):
    script = Path(__file__).with_name("long_run.py")
    printed = subprocess.check_output([sys.executable, script, tmp_path], text=True)
    _warming_up, early, *later, counts = map(json.loads, printed.splitlines())
    assert counts == {"steps": 100_000, "non_finite": 100, "spike": 100}
    log = tmp_path / "run.jsonl"
    assert log.read_bytes().count(b"\n") > 110_000
    log.unlink()  # It is tens of megabytes.

    for what, allowed in ALLOWED.items():
        assert max(sample[what] for sample in later) - early[what] <= allowed, printed

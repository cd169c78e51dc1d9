"""What `import halfstep` adds to `import torch`, each time in a fresh process."""

import statistics
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[1], False
import halfstep
print(middle - start, time.perf_counter() - middle)
"""


def _seconds(cache: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, cache], text=True)
    return [float(word) for word in output.split()]


def time_import(rounds: int) -> None:
    # An installed package has bytecode, and a source tree may not. The first run writes it.
    with tempfile.TemporaryDirectory() as cache:
        runs = [_seconds(cache) for _ in range(1 + rounds)][1:]
    torchs, ours = (statistics.median(column) for column in zip(*runs, strict=True))
    print(f"\n`import halfstep` adds {ours:.3f} s to the {torchs:.2f} s of `import torch`")

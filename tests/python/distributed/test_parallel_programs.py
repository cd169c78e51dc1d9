"""The example and the benchmark that need several ranks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import needs_fsdp2

ROOT = Path(__file__).resolve().parents[3]


def run_python(*arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **pipes) as run:
        try:
            output, errors = run.communicate(timeout=240)
        finally:
            run.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert run.returncode == 0, errors
    return output


@needs_fsdp2
@pytest.mark.slow
def test_the_example_learns_under_torchrun_with_fsdp_and_tensor_parallel():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = run_python(*torchrun, "examples/train_parallel.py", "--steps", "20")
    assert "2 FSDP x 2 tensor-parallel ranks" in output
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", output).groups())
    assert last < 0.7 * first
    assert "All replicas agree" in output


@pytest.mark.slow
def test_the_benchmark_of_the_replica_check_runs():
    output = run_python("-m", "benchmarks.replicas", "--workload", "tiny", "--rounds", "2")
    times = re.findall(r"(step|check_replicas\(\w+\)) +\S+ ms +(\S+)x", output)
    assert [name for name, _ in times] == ["step", "check_replicas(opt)", "check_replicas(model)"]
    assert float(times[0][1]) == pytest.approx(1)

"""How many threads the host's update gets, under a launcher and when told."""

import os
import subprocess
import sys

import pytest

import halfstep
from helpers import BF16, adamw, differences, make_params, snapshot, train

CORES = len(os.sched_getaffinity(0))
VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "LOCAL_WORLD_SIZE", "HALFSTEP_THREADS")
ONE_STEP = """
import sys, torch, halfstep
p = torch.zeros(100_000, device=sys.argv[1], requires_grad=True)
p.grad = torch.ones_like(p)
opt = halfstep.AdamW([p], offload=True)
opt.step()
print(opt.report.threads, torch.get_num_threads())
"""


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def host_update(device, offload):
    """A device whose parameters the host updates."""
    if device.type == "cuda" and not offload:
        pytest.skip("the GPU does the update")
    return device


def threads_of_a_step(device):
    opt = adamw(make_params(BF16, device))
    train(opt, [0])
    return opt.report.threads


def test_a_process_started_as_by_torchrun_takes_its_cores_and_leaves_torch_one(host_update):
    launched = os.environ | {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "1"}
    command = [sys.executable, "-c", ONE_STEP, str(host_update)]
    assert subprocess.check_output(command, env=launched, text=True).split() == [str(CORES), "1"]


@pytest.mark.parametrize("ranks", [1, 2, 4096])
def test_local_ranks_share_the_cores(host_update, monkeypatch, set_threads, ranks):
    set_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert threads_of_a_step(host_update) == max(CORES // ranks, 1)


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "LOCAL_WORLD_SIZE"])
def test_one_thread_that_the_user_chose_is_kept(host_update, monkeypatch, set_threads, variable):
    set_threads(1)
    monkeypatch.setenv(variable, "1")
    assert threads_of_a_step(host_update) == 1


def test_the_report_has_torchs_threads_or_none_if_a_gpu_updates(device, offload, set_threads):
    set_threads(3)
    assert threads_of_a_step(device) == (3 if offload or device.type == "cpu" else 0)


def test_halfstep_threads_overrules_torch_and_the_launcher(host_update, monkeypatch, set_threads):
    set_threads(1)
    for name, value in {"OMP_NUM_THREADS": 1, "LOCAL_WORLD_SIZE": 2, "HALFSTEP_THREADS": 5}.items():
        monkeypatch.setenv(name, str(value))
    assert threads_of_a_step(host_update) == 5


@pytest.mark.parametrize("value", ["0", "-2", "1.5", "many", "99999"])
def test_a_bad_halfstep_threads_is_named_and_changes_nothing(host_update, monkeypatch, value):
    opt = adamw(make_params(BF16, host_update))
    train(opt, [0])
    before = snapshot(opt)
    monkeypatch.setenv("HALFSTEP_THREADS", value)
    with pytest.raises(halfstep.ArgumentError, match=f"HALFSTEP_THREADS.*'{value}'"):
        train(opt, [1])
    assert not differences(snapshot(opt), before)

"""Which back ends there are, and that the choice among them changes no bit."""

import os
import subprocess
import sys

import pytest
import torch

import halfstep
from helpers import INF, adamw, differences, mixed_params, snapshot, train


def test_a_usable_gpu_is_reported_when_cuda_is_built_in():
    backends = halfstep.backends()
    assert isinstance(backends["cuda_built"], bool)
    if torch.version.cuda is None:
        pytest.skip("this PyTorch cannot tell whether there is a GPU")
    assert backends["cuda"] is (backends["cuda_built"] and torch.cuda.is_available())


def test_no_gpu_is_reported_when_all_are_hidden():
    command = [sys.executable, "-c", "import halfstep; print(halfstep.backends()['cuda'])"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output(command, env=hidden, text=True).strip() == "False"


def run(device, **options):
    params = mixed_params(device, [(3,), (71, 67), (70_001,)])
    opt = adamw(params, max_grad_norm=0.5, loss_scale=8.0, **options)
    train(opt, range(4), overflow_at={1})
    return opt


def test_offload_changes_nothing_for_parameters_on_the_cpu():
    plain, offloaded = run("cpu"), run("cpu", offload=True)
    assert not differences(snapshot(offloaded), snapshot(plain))
    assert offloaded.memory() == plain.memory()


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("norm_type", [1.0, 2.0, 3.0, INF])
def test_cuda_gives_the_cpus_bits(gpu, norm_type, offloaded):
    ours, cpus = run(gpu, norm_type=norm_type, offload=offloaded), run("cpu", norm_type=norm_type)
    assert ours.report.grad_norm == cpus.report.grad_norm
    assert not differences(snapshot(ours), snapshot(cpus))

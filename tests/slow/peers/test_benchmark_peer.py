"""The benchmark's peers on flat buffers do the same work as halfstep."""

import importlib
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("peer", ["deepspeed", "torch"])
def test_the_full_step_is_halfsteps(monkeypatch, dtype, peer):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    flat, contenders, workloads = (
        importlib.import_module(f"benchmarks.{name}")
        for name in ("flat", "contenders", "workloads")
    )
    torch.manual_seed(0)
    parameters = workloads.random_parameters(workloads.WORKLOADS["tiny"].shapes, dtype, "cpu")
    if peer == "torch":
        theirs = flat.FlatTorch(parameters)
    else:
        theirs = flat.FlatDeepSpeed(flat.find_cpu_adam(), parameters)
    ours = contenders.Halfstep(parameters)
    for _ in range(3):
        theirs.full_step()
        ours.step()
    assert ours.checked_report().clip_coef < 1
    masters = torch.cat([ours.optimizer.master(p).flatten() for p in parameters])
    moments = torch.cat([ours.optimizer.state[p]["exp_avg"].flatten() for p in parameters])
    torch.testing.assert_close(theirs.master.detach(), masters, rtol=1e-5, atol=1e-8)
    state = theirs.optimizer.state[theirs.master]
    torch.testing.assert_close(state["exp_avg"], moments, rtol=1e-5, atol=0)
    assert torch.equal(theirs.weights, theirs.master.to(dtype))

"""Training on a GPU gives the bits of the same run on the CPU."""

import pytest
import torch

import halfstep
from helpers import BF16, FP16, INF, differences
from ranks import GPU, on_ranks, rank
from sharded import Weights, whole_run

FORMATS = [
    (BF16, {}),
    (FP16, {}),
    (BF16, {"moments": "8bit", "master_weights": False}),
    (FP16, {"offload": True}),
]


def train(device, dtype, seed=0, **options):
    """Returns the norms, and the weights with their state. The third step overflows."""
    model = Weights(dtype).to(device)
    scale = halfstep.DynamicLossScale(init_scale=64, growth_interval=2) if dtype == FP16 else None
    opt = halfstep.AdamW(model, lr=0.01, max_grad_norm=1.0, loss_scale=scale, **options)
    norms = []
    for step in range(5):
        gradients = model.gradients(10 * step + seed)
        if step == 2 and seed == 0:
            gradients[2].fill_(INF)
        opt.backward(model(gradients))
        opt.step()
        opt.zero_grad()
        assert opt.report.skipped == (step == 2)
        norms.append(repr(opt.report.grad_norm))
    return norms, whole_run(model, opt)


def assert_same(ours, theirs):
    assert ours[0] == theirs[0]
    assert differences(ours[1], theirs[1]) == []


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_alone(gpu, dtype, options):
    assert_same(train(gpu, dtype, **options), train("cpu", dtype, **options))


@pytest.mark.parametrize("backend", ["nccl", "gloo", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize("stage", [2, 1])
@on_ranks(2, GPU)
def test_under_zero(stage, backend):
    on_host = halfstep.Parallel(torch.distributed.new_group(backend="gloo"))
    zero = halfstep.Zero(stage, bucket_bytes=8192)
    for dtype, options in FORMATS:
        ours = train("cuda", dtype, rank(), zero=zero, **options)
        with torch.device("cpu"):
            theirs = train("cpu", dtype, rank(), zero=zero, parallel=on_host, **options)
        assert_same(ours, theirs)

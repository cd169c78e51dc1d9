"""`Parallel(data=...)` averages gradients in place of DDP."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfstep import Parallel
from helpers import BF16, DTYPES, FP16, FP32, FP64, INF, close_to, exact_norm, noise, same_bits
from layouts import marked_experts
from ranks import collectives, from_all, on_ranks, rank
from unsplit import Net, clipping_adamw, loss_of


def averaging(params, **options):
    options = {"loss_scale": None, "max_grad_norm": None, **options}
    return clipping_adamw(params, parallel=Parallel(data=dist.group.WORLD), **options)


def ones(size, dtype=FP32):
    return nn.Parameter(torch.ones(size, dtype=dtype))


@on_ranks(2)
def test_two_ranks_get_the_same_bits_as_under_ddp():
    model, wrapped = Net(), DistributedDataParallel(Net())
    runs = [(model, averaging(model, max_grad_norm=0.05)), (wrapped, clipping_adamw(wrapped))]
    for step in range(3):
        for module, opt in runs:
            opt.zero_grad()
            loss_of(module, step, rank(), 2).backward()
            opt.step()
        assert runs[0][1].report.grad_norm == runs[1][1].report.grad_norm
    for ours, theirs in zip(model.parameters(), wrapped.parameters(), strict=True):
        assert same_bits(ours.grad.clone(), theirs.grad)
        assert same_bits(ours, theirs)


@on_ranks(4)
def test_gradients_of_every_dtype_and_size_are_summed_wide_in_rank_order():
    params = [ones(size, dtype) for size in (0, 1, 3, 70_001) for dtype in DTYPES]
    opt = averaging(params)
    for i, p in enumerate(params):
        p.grad = noise(p.shape, 10 * i + rank()).to(p.dtype)
    addresses = [p.grad.data_ptr() for p in params]
    opt.step()
    for i, p in enumerate(params):
        wide = FP32 if p.dtype in (FP16, BF16) else FP64
        total = sum(noise(p.shape, 10 * i + other).to(p.dtype).to(wide) for other in range(4))
        assert torch.equal(p.grad, (total / 4).to(p.dtype))
    assert [p.grad.data_ptr() for p in params] == addresses
    assert opt.report.grad_norm == close_to(exact_norm([p.grad for p in params]))


@on_ranks(2)
def test_gradients_whose_strides_differ_between_ranks_are_averaged_by_element():
    p = ones((3, 5))
    opt, grad = averaging([p]), torch.arange(15.0).view(3, 5)
    p.grad = grad.clone() if rank() == 0 else (3 * grad).t().contiguous().t()
    opt.step()
    assert torch.equal(p.grad, 2 * grad)


@on_ranks(4)
def test_large_fp16_gradients_do_not_overflow_in_the_sum():
    p = ones(100, FP16)
    opt = averaging([p])
    p.grad = torch.full_like(p, 40_000)
    opt.step()
    assert not opt.report.skipped
    assert p.grad.tolist() == [40_000] * 100
    assert opt.report.grad_norm == 400_000


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@on_ranks(3)
def test_a_parameter_used_on_one_rank_gets_the_mean_and_an_unused_one_is_left_alone(dtype):
    common, rare, unused = params = [ones(4, dtype) for _ in range(3)]
    twins = [ones(4, dtype) for _ in range(3)]
    opt, expected = averaging(params), clipping_adamw(twins, max_grad_norm=None, parallel=False)
    for user in (2, None, 0):
        opt.zero_grad()
        common.grad = torch.full_like(common, 1.0 + rank())
        rare.grad = torch.full_like(rare, 9.0) if rank() == user else None
        twins[0].grad = torch.full_like(common, 2.0)
        twins[1].grad = None if user is None else torch.full_like(rare, 3.0)
        opt.step()
        expected.step()
        assert opt.report.grad_norm == expected.report.grad_norm
        assert rare.grad.tolist() == [9] * 4 if rank() == user else rare.grad is None
    for p, twin in zip(params, twins, strict=True):
        assert same_bits(opt.master(p), expected.master(twin))
    assert same_bits(opt.state[rare]["exp_avg"], expected.state[twins[1]]["exp_avg"])
    assert opt.state[rare]["step"] == 2
    assert not opt.state.get(unused)


@on_ranks(3)
def test_an_overflow_on_one_rank_is_skipped_by_all():
    p = ones(5, FP16)
    opt = averaging([("w", p)], loss_scale="auto")
    opt.scale_loss(torch.zeros(()))
    p.grad = torch.full_like(p, INF if rank() == 1 else 1.0)
    opt.step()
    assert (opt.report.skipped, opt.loss_scale, p.tolist()) == (True, 2**15, [1] * 5)
    assert ("w", 1) in [(bad.name, bad.rank) for bad in opt.report.non_finite]


@on_ranks(2)
def test_many_tensors_are_averaged_in_as_few_collectives_as_one():
    counts = []
    for tensors in (1, 200):
        params = [ones(7) for _ in range(tensors)]
        opt = averaging(params)
        for p in params:
            p.grad = noise(7, rank())
        opt.step()
        before = collectives()
        opt.step()
        counts.append(collectives() - before)
    assert counts[0] == counts[1] > 1


@on_ranks(2)
def test_experts_without_a_data_group_are_not_averaged():
    model, _ = marked_experts()
    opt = averaging(model)
    for p in model.parameters():
        p.grad = torch.full_like(p, 1.0 + rank())
    opt.step()
    assert model.head.gain.grad.item() == 1.5
    assert model.head.experts[0].bias.grad.unique().item() == 1 + rank()


@on_ranks(2)
def test_weights_start_as_the_first_ranks():
    p = nn.Parameter(torch.full((1,), float(rank())))
    averaging([p])
    assert from_all(p.item()) == [0, 0]

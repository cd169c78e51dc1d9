"""A local step on several ranks: under DDP, under Join, and where nothing says what is meant."""

import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import halfstep
from halfstep import ArgumentError, Parallel, StepError
from helpers import BF16, FP16, FP32, close_to, exact_norm, noise
from ranks import collectives, from_all, my_group, on_ranks, rank

BOTH_CHOICES = r"parallel=False.*parallel=halfstep\.Parallel\(\)"


def net(dtype=FP32):
    torch.manual_seed(0)
    return nn.Linear(4, 2).to(dtype)


def loss_of(model, step, of_rank):
    batch = noise((6, 4), 10 * step + of_rank).to(next(model.parameters()).dtype)
    return model(batch).float().square().mean()


def train(model, opt, steps):
    for step in range(steps):
        opt.backward(loss_of(model, step, rank()))
        opt.step()
        opt.zero_grad()


def weights(model):
    return [p.tolist() for p in model.parameters()]


@on_ranks(2)
def test_a_decision_that_may_need_other_ranks_is_refused_until_the_layout_is_said():
    for dtype, keywords in (
        (FP32, {"max_grad_norm": 1.0}),
        (FP32, {"skip_spikes": True}),
        (FP16, {}),
    ):
        model = net()
        opt = halfstep.SGD(model, **keywords)
        model.to(dtype)  # "auto" finds this at the first backward.
        with pytest.raises(StepError, match=BOTH_CHOICES):
            train(model, opt, 1)
        assert weights(model) == weights(net(dtype))
    with pytest.raises(ArgumentError, match=BOTH_CHOICES):
        halfstep.clip_grad_norm_(model, 1.0)

    model, before = net(), collectives()
    train(model, halfstep.SGD(model, max_grad_norm=1.0, parallel=False), 1)
    train(model, opt := halfstep.SGD(model), 1)
    assert collectives() == before
    opt.max_grad_norm = 1.0
    with pytest.raises(StepError, match=BOTH_CHOICES):
        train(model, opt, 1)

    for name, param in model.named_parameters():
        halfstep.place(param, name=f"stage{rank()}.{name}")
    norms = from_all(exact_norm([p.grad for p in model.parameters()]))
    opt.step()
    assert opt.report.grad_norm == close_to(sum(norm**2 for norm in norms) ** 0.5)


@on_ranks(2)
def test_clipping_never_counts_copies_of_an_expert_twice():
    model = net()
    for param in model.parameters():
        param.allreduce, param.grad = False, torch.ones_like(param)
    with pytest.raises(StepError, match="data_group"):
        halfstep.clip_grad_norm_(model, 1.0)


@on_ranks(1)
def test_a_world_of_one_rank_is_in_no_doubt():
    model = net()
    train(model, halfstep.SGD(model, max_grad_norm=1.0), 1)


@on_ranks(2)
def test_ddp_is_found_if_it_comes_later_and_is_not_shown():
    model = net()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        opt = halfstep.SGD(model.parameters(), max_grad_norm=1.0)
        ddp = DDP(model)
        train(ddp, opt, 1)
        loss_of(ddp, 0, rank()).backward()
        before, norm = collectives(), exact_norm([p.grad for p in model.parameters()])
        assert halfstep.clip_grad_norm_(model.parameters(), 1e9).item() == close_to(norm)
        opt.step()
    assert collectives() == before
    assert opt.report.grad_norm == close_to(norm)


@on_ranks(2)
def test_ranks_under_ddp_that_would_round_or_scale_differently_are_refused():
    for keywords, word in (
        ({"master_weights": False, "seed": rank()}, "seed"),
        ({"moments": "bf16", "seed": rank(), "parallel": False}, "seed"),
        ({"moments": ("bf16", "8bit")[rank()]}, "formats.*8bit"),
        ({"moments": "bf16", "loss_scale": 2.0 + 2 * rank()}, "loss scale"),
    ):
        ddp = DDP(net(BF16))
        with pytest.raises(StepError, match=word):
            train(ddp, halfstep.AdamW(ddp, **keywords), 1)
        assert weights(ddp) == weights(net(BF16))

    ddp = DDP(net(BF16))
    train(ddp, opt := halfstep.AdamW(ddp, seed=rank()), 1)  # Exact state uses no seed.
    opt.param_groups[0]["moments"] = "bf16"
    with pytest.raises(StepError, match="seed"):
        train(ddp, opt, 1)


@on_ranks(2)
def test_ddp_inside_each_stage_of_a_pipeline_does_not_determine_the_layout():
    ddp = DDP(net(BF16), process_group=my_group([0], [1]))
    for keywords in ({"accumulate_in_fp32": True}, {}):
        opt = halfstep.SGD(ddp, max_grad_norm=1.0, **keywords)
        with pytest.raises(StepError, match=BOTH_CHOICES):
            train(ddp, opt, 1)
        opt.zero_grad()
    with pytest.raises(ArgumentError, match=BOTH_CHOICES):
        halfstep.clip_grad_norm_(ddp, 1.0)
    assert weights(ddp) == weights(net(BF16))
    train(ddp, halfstep.SGD(ddp, max_grad_norm=1.0, parallel=False), 1)
    train(ddp, halfstep.SGD(ddp), 1)


@on_ranks(2)
def test_with_exact_state_one_rank_alone_may_step_under_ddp():
    for keywords in ({}, {"parallel": False}, {"max_grad_norm": 1.0, "loss_scale": 4.0}):
        ddp = DDP(net())
        opt = halfstep.AdamW(ddp, **keywords)
        opt.backward(loss_of(ddp, 0, rank()))
        before = collectives()
        if rank() == 0:
            opt.step()
        assert collectives() == before


@on_ranks(2)
def test_the_process_is_not_searched_where_nothing_depends_on_it():
    plain, normed = net(), nn.Sequential(net(), nn.BatchNorm1d(2))
    searches = dict.fromkeys(("collect", "get_objects", "get_referrers"))
    with mock.patch.multiple(gc, **searches):
        train(DDP(plain), halfstep.SGD(plain.parameters()), 2)
        train(normed, halfstep.SGD(normed, zero=1), 2)


def uneven_reference(counts, make):
    model = net()
    opt = make(model.parameters())
    for step in range(max(counts)):
        (sum(loss_of(model, step, r) for r in (0, 1) if step < counts[r]) / 2).backward()
        opt.step()
        opt.zero_grad()
    return model, opt


@on_ranks(2)
def test_after_a_join_with_the_optimizer_all_ranks_have_the_whole_runs_state():
    for counts in ((1, 3), (2, 0)):
        ddp = DDP(net())
        scale = halfstep.DynamicLossScale(init_scale=4, growth_interval=2)
        opt = halfstep.AdamW(ddp, lr=0.1, loss_scale=scale)
        with Join([ddp, opt]):
            train(ddp, opt, counts[rank()])
        model, plain = uneven_reference(counts, lambda params: torch.optim.AdamW(params, lr=0.1))
        for ours, theirs in zip(ddp.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(ours, theirs)
            torch.testing.assert_close(opt.state[ours]["exp_avg"], plain.state[theirs]["exp_avg"])
        assert opt.loss_scale == 8
        train(ddp, opt, 1)
        assert halfstep.check_replicas(opt) == []


@on_ranks(2)
def test_a_join_also_brings_masters_and_a_wrapped_optimizer_up_to_date():
    ddp = DDP(net(BF16))
    opt = halfstep.wrap(torch.optim.Adam(ddp.parameters()), model=ddp)
    with Join([ddp, opt]):
        train(ddp, opt, 1 + 2 * rank())
    train(ddp, opt, 1)
    assert halfstep.check_replicas(opt) == []
    assert [entry["step"] for entry in opt.state.values()] == [4, 4]


@on_ranks(2)
def test_ddps_own_join_works_also_if_a_rank_has_no_data():
    ddp = DDP(net())
    opt = halfstep.SGD(ddp, lr=0.1)
    with ddp.join():
        train(ddp, opt, 2 * rank())
    model, _ = uneven_reference((0, 2), lambda params: torch.optim.SGD(params, lr=0.1))
    torch.testing.assert_close([*ddp.parameters()], [*model.parameters()])
    train(ddp, opt, 1)
    train(ddp, halfstep.SGD(ddp, parallel=Parallel()), 1)  # The join is over.


@on_ranks(2)
def test_a_join_that_would_hang_or_leave_a_rank_behind_is_refused():
    for keywords, way_out in (
        ({"accumulate_in_fp32": True}, "no backward"),
        ({"check_replicas_every": 2}, "no backward"),
        ({"loss_scale": "dynamic"}, r"Join\(\[ddp, optimizer\]\)"),
    ):
        ddp = DDP(net(BF16))
        opt = halfstep.SGD(ddp, **keywords)
        with pytest.raises(StepError, match=way_out), ddp.join():
            train(ddp, opt, 1 + rank())
        assert weights(ddp) == weights(net(BF16))
    with pytest.raises(ArgumentError, match=r"Join\(\[ddp, optimizer\]\)"):
        Join([opt, ddp])
    with pytest.raises(ArgumentError, match="no backward"):
        Join([ddp, halfstep.SGD(ddp, parallel=Parallel())])
    with pytest.raises(ArgumentError, match="no backward"):
        Join([halfstep.SGD(net(), zero=2)])


@on_ranks(2)
def test_without_ddp_a_rank_that_has_run_out_steps_with_no_backward():
    expected, _ = uneven_reference((1, 3), lambda params: torch.optim.SGD(params, lr=0.1))
    for keywords in ({"zero": 2}, {"parallel": Parallel(data=dist.group.WORLD)}):
        model = net()
        opt = halfstep.SGD(model, lr=0.1, **keywords)
        train(model, opt, 1 + 2 * rank())
        for _ in range(2 - 2 * rank()):
            opt.step()
            opt.zero_grad()
        torch.testing.assert_close([*model.parameters()], [*expected.parameters()])

"""What cannot be done right raises on every rank, and changes nothing."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import halfstep
from halfstep import ArgumentError, CommunicationError, Parallel, StepError, place
from helpers import BF16, INF, NAN, close_to, differences, exact_norm, noise, snapshot, step_raises
from layouts import run_pipeline
from ranks import CPU, die, on_ranks, rank
from unsplit import Net, clipping_adamw


def weight(size=4, **options):
    return nn.Parameter(torch.ones(size, **options))


def together(p, **options):
    return clipping_adamw([("w", p)], **{"parallel": Parallel(), **options})


def assert_still_in_step():
    """No rank is a collective ahead of the others."""
    p = weight()
    opt = together(p)
    p.grad = torch.ones(4)
    opt.step()
    assert opt.report.grad_norm == 2


ODD_ONE_OUT = {
    "shape": lambda: together(weight(5)),
    "dtype": lambda: together(weight(dtype=BF16)),
    "lr": lambda: together(weight(), lr=0.5),
    "invalid_lr": lambda: together(weight(), lr=-1.0),
    "max_grad_norm": lambda: together(weight(), max_grad_norm=None),
    "norm_type": lambda: together(weight(), norm_type=1),
    "clip_per_group": lambda: together(weight(), clip_per_group=True),
    "loss_scale": lambda: together(weight(), loss_scale="dynamic"),
    "max_skipped_steps": lambda: together(weight(), max_skipped_steps=3),
    "integer": lambda: together(torch.ones(4, dtype=torch.int32)),
    "group_count": lambda: clipping_adamw(
        [{"params": [("w", weight())]}, {"params": []}], parallel=Parallel()
    ),
    "group_name": lambda: clipping_adamw(
        [{"params": [("w", weight())], "name": "odd"}], parallel=Parallel()
    ),
}


@pytest.mark.parametrize("difference", ODD_ONE_OUT)
@on_ranks(2)
def test_a_rank_that_disagrees_is_refused_on_all_at_set_up(difference):
    build = ODD_ONE_OUT[difference] if rank() == 1 else lambda: together(weight())
    with pytest.raises(ArgumentError):
        build()
    assert_still_in_step()


@on_ranks(2)
def test_averaging_ranks_must_hold_the_same_parameters():
    params = [("w", weight()), ("extra", weight())][: 1 + rank()]
    with pytest.raises(ArgumentError):
        clipping_adamw(params, parallel=Parallel(data=dist.group.WORLD))
    assert_still_in_step()


@on_ranks(3)
def test_gaps_and_overlaps_are_refused_by_name():
    for offsets, total, complaint in [
        ((0, 4, 9), 13, "no rank holds"),
        ((0, 4, 4), 12, "no rank holds"),
        ((0, 3, 7), 11, "overlap"),
        ((0, 3, 8), 12, "overlap|no rank holds"),  # The sizes add up.
    ]:
        start = offsets[rank()]
        for where in ({"offset": (start,)}, {"flat_range": (start, start + 4)}):
            p = place(weight(), name="table", global_shape=(total,), **where)
            with pytest.raises(ArgumentError, match=complaint) as caught:
                clipping_adamw([p])
            assert "table" in str(caught.value)
    assert_still_in_step()


@pytest.mark.parametrize(
    "where",
    [
        {"global_shape": (8,), "offset": (5,)},
        {"global_shape": (8,), "offset": (-1,)},
        {"global_shape": (8,), "offset": (0, 0)},
        {"global_shape": (8,), "flat_range": (0, 3)},
        {"global_shape": (12,), "offset": (0,), "stride": (0, 3)},
        {"stack": (2, 2)},
    ],
    ids=str,
)
def test_a_placement_that_does_not_fit_its_tensor_is_refused(where):
    with pytest.raises(ArgumentError):
        clipping_adamw([place(weight(), **where)])


@on_ranks(2)
def test_a_tensor_parallel_mark_needs_its_group():
    for attribute in ("tensor_model_parallel", "model_parallel", "is_tensor_parallel"):
        p = weight()
        setattr(p, attribute, True)
        with pytest.raises(ArgumentError, match="tensor="):
            clipping_adamw([("w", p)])


@on_ranks(2)
def test_stages_with_the_same_names_and_seed_are_refused_until_named():
    torch.manual_seed(0)
    stage = nn.Sequential(nn.Linear(12, 12), nn.Tanh())  # In torch 2.6 no output may be a view.
    if rank() == 0:
        stage.register_forward_pre_hook(lambda _, tokens: torch.eye(12)[tokens[0]])
    opt = clipping_adamw(stage, parallel=Parallel())
    run_pipeline([stage])(0, opt.scale_loss)
    before = [p.clone() for p in stage.parameters()]
    with pytest.raises(StepError, match=r"place\(") as caught:
        opt.step()
    assert "0.weight" in str(caught.value) or "0.bias" in str(caught.value)
    assert all(map(torch.equal, before, stage.parameters()))

    for name, p in stage.named_parameters():
        place(p, name=f"stage{rank()}.{name}")
    opt = clipping_adamw(stage)
    opt.step()
    squares = (
        torch.tensor(exact_norm([p.grad for p in stage.parameters()]), dtype=torch.float64) ** 2
    )
    dist.all_reduce(squares)
    assert opt.report.grad_norm == close_to(squares.sqrt().item())


@on_ranks(2)
def test_tied_gradients_that_were_not_summed_are_refused_at_the_first_telling_step():
    p = weight()
    opt = together(p)
    for value in (INF, 0.0):
        p.grad = torch.full((4,), value)
        opt.step()
    before = snapshot(opt)
    p.grad = torch.full((4,), 1.0 + rank())
    with pytest.raises(StepError, match=r"place\("):
        opt.step()
    assert differences(snapshot(opt), before) == []


@on_ranks(2)
def test_copies_of_an_expert_without_a_data_group_are_refused():
    p = weight()
    p.allreduce = False
    opt = clipping_adamw([("expert", p)])
    p.grad = noise(4, 0)
    with pytest.raises(StepError, match="data_group"):
        opt.step()
    assert p.tolist() == [1] * 4


@pytest.mark.parametrize(
    "fault", ["sparse", "lr", "loss_scale", "grad_multiplier", "max_grad_norm"]
)
@on_ranks(3)
def test_an_error_in_one_ranks_step_is_raised_on_all_and_the_run_goes_on(fault):
    p = weight()
    opt = together(p, loss_scale=2)

    def step(fault=None):
        opt.override_loss_scale(8 if fault == "loss_scale" else None)
        opt.param_groups[0]["lr"] = NAN if fault == "lr" else 0.01
        opt.max_grad_norm = 2.0 if fault == "max_grad_norm" else 1.0
        opt.scale_loss(torch.zeros(()))
        p.grad = torch.ones(4).to_sparse() if fault == "sparse" else torch.ones(4)
        opt.step(grad_multiplier=0.5 if fault == "grad_multiplier" else 1.0)

    step()
    before = snapshot(opt)
    complaint = {"loss_scale": "scale"}.get(fault, fault)
    kind = halfstep.Error if fault in ("sparse", "lr") else StepError
    with step_raises(opt, kind, complaint):
        step(fault if rank() == 1 else None)
    assert differences(snapshot(opt), before) == []
    if fault == "loss_scale":  # That rank's pin holds until a step ends.
        assert_still_in_step()
    else:
        step()
        assert (opt.report.grad_norm, opt.state[p]["step"]) == (1, 2)


@on_ranks(2)
def test_a_loss_that_no_rank_scaled_is_refused():
    p = weight()
    opt = together(p, loss_scale="dynamic")
    p.sum().backward()
    with step_raises(opt, StepError, "backward"):
        opt.step()


@on_ranks(2)
def test_all_ranks_give_up_on_one_ranks_endless_nans():
    p = place(weight(), name=f"stage{rank()}")
    opt = clipping_adamw([p], max_skipped_steps=2)
    p.grad = torch.full((4,), NAN if rank() == 1 else 1.0)
    opt.step()
    with step_raises(opt, halfstep.NonFiniteError, "stage1"):
        opt.step()


@on_ranks(2)
def test_clip_grad_norm_tells_every_rank_of_a_nan_in_one_replica():
    p = weight()
    p.grad = torch.full((4,), NAN if rank() == 1 else 1.0)
    with pytest.raises(RuntimeError, match="finite"):
        halfstep.clip_grad_norm_([p], 1.0, parallel=Parallel(), error_if_nonfinite=True)
    assert not halfstep.clip_grad_norm_([p], 1.0, parallel=Parallel()).isfinite()


@pytest.mark.parametrize("how", ["dies", "is late"])
@pytest.mark.parametrize("when", ["set-up", "step"])
@on_ranks(2, CPU)
def test_a_missing_rank_is_an_error_within_the_timeout(when, how):
    # In torch 2.6, gloo's collectives keep the timeout that their group was made with.
    dist.barrier()
    group, p = dist.new_group(timeout=timedelta(seconds=8)), weight()
    p.grad = torch.ones(4)
    if when == "step":
        call = together(p, parallel=Parallel(group)).step
    else:

        def call():
            together(p, parallel=Parallel(group))

    store = dist.distributed_c10d._get_default_store()  # A death would break a barrier.
    if rank() == 1:
        store.wait(["ready"])
        return die() if how == "dies" else None
    store.set("ready", "")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
    start = time.monotonic()
    with pytest.raises(CommunicationError) as caught:
        call()
    assert time.monotonic() - start < 20
    assert isinstance(caught.value, RuntimeError)
    assert p.tolist() == [1] * 4


@on_ranks(2)
def test_wrappers_leave_no_trace_in_names():
    model = Net()
    plain = [name for name, _ in model.named_parameters()]
    model["first"] = checkpoint_wrapper(model.first)
    opt = clipping_adamw(torch.compile(DistributedDataParallel(model), backend="eager"))
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    assert sorted(opt.grad_norms()) == sorted(plain)

"""Ranks that drift apart in small ways get an error or the right result, and never a hang."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import halfstep
from halfstep import ArgumentError, Parallel, StepError, place
from helpers import close_to, step_raises
from ranks import on_ranks, rank


def weight(value=1.0, gradient=1.0, **attributes):
    p = nn.Parameter(torch.full((4,), value))
    p.grad = None if gradient is None else torch.full((4,), gradient)
    vars(p).update(attributes)
    return p


@on_ranks(2)
def test_a_group_that_one_rank_refuses_is_added_on_none():
    opt = halfstep.AdamW([("w", weight())], parallel=Parallel())
    with pytest.raises(ArgumentError, match="lr"):
        opt.add_param_group({"params": [("b", weight())], "lr": -1.0 if rank() == 1 else 0.1})
    opt.step()
    assert (len(opt.param_groups), opt.report.grad_norm) == (1, 2)


@on_ranks(2)
def test_a_cast_after_set_up_is_refused_on_a_stage_without_gradients_too():
    p = weight(gradient=None)
    opt = halfstep.AdamW([(f"stage{rank()}", p)], parallel=Parallel())
    p.data = p.data.bfloat16()
    p.grad = torch.ones_like(p) if rank() == 1 else None
    with step_raises(opt, StepError, "changed since"):
        opt.step()
    assert p.tolist() == [1] * 4


@pytest.mark.parametrize("role", ["data", "tensor"])
@on_ranks(2)
def test_a_subgroup_that_only_one_member_names_is_refused(role):
    parallel = Parallel(**{role: dist.group.WORLD if rank() == 0 else None})
    with pytest.raises(ArgumentError, match=f"{role} group"):
        halfstep.AdamW([("w", weight())], parallel=parallel)


@on_ranks(2)
def test_replicas_that_would_be_clipped_in_different_groups_are_refused():
    groups = [{"params": [("a", weight())]}, {"params": [("b", weight())]}]
    groups[rank()]["params"].append(("c", weight()))
    with pytest.raises(ArgumentError, match=r"'c'.*clipped in group"):
        halfstep.AdamW(groups, max_grad_norm=1, clip_per_group=True, parallel=Parallel())


@on_ranks(2)
def test_a_tied_copy_with_another_weight_decay_is_refused():
    p = weight(shared=rank() == 1)
    with pytest.raises(ArgumentError, match="weight_decay"):
        halfstep.AdamW([("w", p)], weight_decay=0.1 * rank(), parallel=Parallel())


@on_ranks(2)
def test_marked_copies_and_experts_are_compared_among_their_replicas():
    copy, expert = weight(1.0 + rank(), shared=True), weight(1.0 + rank(), allreduce=False)
    groups = [
        {"params": [("copy", copy)]},
        {"params": [("expert", expert)], "data_group": dist.group.WORLD},
    ]
    assert [found.name for found in halfstep.check_replicas(groups)] == ["copy", "expert"]


@on_ranks(2)
def test_clipping_counts_a_replicated_expert_once():
    groups = [{"params": [weight(allreduce=False)], "data_group": dist.group.WORLD}]
    assert halfstep.clip_grad_norm_(groups, 10).item() == 2


@on_ranks(2)
def test_clipping_gives_every_rank_the_mean_of_a_gradient_that_one_had():
    used, unused = weight(gradient=2.0 if rank() == 0 else None), weight(gradient=None)
    norm = halfstep.clip_grad_norm_([used, unused], 10, parallel=Parallel(data=dist.group.WORLD))
    assert (norm.item(), used.grad.tolist(), unused.grad) == (2, [1] * 4, None)


@on_ranks(2)
def test_clipping_follows_a_later_placement():
    p = weight()
    assert halfstep.clip_grad_norm_([p], 10, parallel=Parallel()).item() == 2
    place(p, name=f"stage{rank()}")
    assert halfstep.clip_grad_norm_([p], 10, parallel=Parallel()).item() == close_to(8**0.5)


@on_ranks(2)
def test_ranks_that_clip_by_different_norms_are_refused():
    p = weight()
    with pytest.raises(ArgumentError, match="norm_type"):
        halfstep.clip_grad_norm_([p], 1, norm_type=1 + rank(), parallel=Parallel())
    assert p.grad.tolist() == [1] * 4


@pytest.mark.parametrize("zero", [0, 1])
@on_ranks(2)
def test_a_rule_that_changes_on_one_rank_is_refused_on_all(zero):
    model = torch.nn.Linear(4, 4)
    opt = halfstep.AdamW(model, zero=zero, parallel=halfstep.Parallel())
    before = model.weight.detach().clone()
    if rank() == 1:
        opt.param_groups[0]["rule"] = "lion"
    model(torch.ones(4)).sum().backward()
    with step_raises(opt, halfstep.ArgumentError, "the rule of 'weight' cannot change"):
        opt.step()
    assert torch.equal(model.weight, before)

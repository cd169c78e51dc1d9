"""`check_replicas` finds one flipped bit, and tells every rank the same."""

import pytest
import torch

import halfstep
from helpers import BF16, FP16, make_param, noise
from layouts import in_layouts, make_share
from ranks import device_type, on_ranks, rank
from unsplit import clipping_adamw, local


def flip(tensor, on_rank):
    """Flips the last element's lowest bit. A second call undoes it."""
    if rank() == on_rank:
        local(tensor).view(-1).view(torch.uint8)[-tensor.element_size()] ^= 1


def mismatches(*arguments):
    return [(m.name, m.tensor, list(m.ranks)) for m in halfstep.check_replicas(*arguments)]


class Quantised(torch.Tensor):
    def __new__(cls, codes):
        self = cls._make_wrapper_subclass(cls, codes.shape, dtype=BF16)
        self.codes = codes
        return self

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        assert op is torch.ops.aten.detach.default
        return cls(args[0].codes)


@on_ranks(2)
def test_a_frozen_quantised_weight_is_compared_by_its_inner_tensors():
    model = torch.nn.Module()
    codes = torch.ones(3, 5, dtype=torch.int8)
    model.weight = torch.nn.Parameter(Quantised(codes), requires_grad=False)
    assert mismatches(model) == []
    flip(codes, 1)
    assert mismatches(model) == [("weight", "weight", [0, 1])]


def after_one_step(name):
    share = make_share(name)
    opt = share.optimizer()
    share.backward(0, share.unsplit())
    opt.step()
    return share.model, opt


@in_layouts("averaged")
def test_a_flipped_bit_in_a_weight_or_a_moment_is_named_with_its_rank(name):
    model, opt = after_one_step(name)
    p = model.second.up.weight
    for culprit, label in enumerate(["weight", "exp_avg", "exp_avg_sq"]):
        tensor = opt.state[p].get(label, p)
        flip(tensor, culprit)
        expected = [("second.up.weight", label, [culprit])]
        assert mismatches(opt) == expected
        assert mismatches(model) == (expected if label == "weight" else [])
        flip(tensor, culprit)
    assert mismatches(opt) == []


@in_layouts("replicated_experts")
def test_an_expert_is_compared_with_its_own_replicas_only(name):
    model, opt = after_one_step(name)
    flip(model.head.experts[0].weight, on_rank=3)
    flip(model.embed.weight, on_rank=0)
    assert sorted(mismatches(opt)) == [
        ("embed.weight", "weight", [0]),
        ("head.experts.0.weight", "weight", [1, 3]),
    ]


@in_layouts("fsdp2_hybrid")
def test_a_shard_is_compared_with_the_same_shard_of_the_other_replica(name):
    model, opt = after_one_step(name)
    flip(model.first.up.weight, on_rank=2)
    assert mismatches(opt) == mismatches(model) == [("first.up.weight", "weight", [0, 2])]


@in_layouts("pipeline_tied")
def test_an_embedding_tied_across_stages_is_compared(name):
    stage, opt = after_one_step(name)
    if rank() == 1:
        flip(stage.head.out.weight, on_rank=1)
    assert mismatches(opt) == [("embed.weight", "weight", [0, 1])]


@in_layouts("ddp")
def test_replicas_are_compared_under_plain_ddp(name):
    model, opt = after_one_step(name)
    flip(model.module.head.gain, on_rank=1)
    assert mismatches(opt) == mismatches(model) == [("head.gain", "weight", [0, 1])]


@pytest.mark.parametrize(
    ("dtype", "label"), [(FP16, "master"), (BF16, "master_remainder")], ids=["fp16", "bf16"]
)
@on_ranks(3)
def test_a_master_that_differs_below_the_weights_precision_is_found(dtype, label):
    p = make_param((70, 71), dtype, device_type())
    opt = clipping_adamw([("w", p)], loss_scale=None, parallel=halfstep.Parallel())
    assert mismatches(opt) == []
    p.grad = noise(p.shape, 0).to(dtype)
    opt.step()
    flip(opt.state[p][label], on_rank=2)
    assert mismatches(opt) == [("w", label, [2])]


@on_ranks(3)
def test_swapped_elements_differ_and_another_order_in_memory_does_not():
    model = torch.nn.Linear(3, 2, bias=False)
    values = torch.arange(6.0).view(2, 3)
    model.weight.data = [values, values.flip(0), values.t().contiguous().t()][rank()]
    assert mismatches(model) == [("weight", "weight", [1])]


def test_a_process_with_no_other_ranks_has_no_mismatch():
    model = torch.nn.Linear(3, 2)
    assert mismatches(model) == mismatches(clipping_adamw(model)) == []


@pytest.mark.parametrize("stage", [0, 1])
@on_ranks(2)
def test_any_change_to_8_bit_moments_is_found(stage):
    p = make_param((71, 71), BF16, device_type())
    # With sets of one rank, each has all of the state, and the other as its replica.
    zero = halfstep.Zero(stage, group_size=1)
    opt = clipping_adamw([("w", p)], moments="8bit", zero=zero, parallel=halfstep.Parallel())
    p.grad = noise(p.shape, 0).to(BF16)
    opt.step()
    codes = opt.state[p]["exp_avg_codes"].view(-1)
    codes[:3] = torch.tensor([5, 5, 5])
    assert mismatches(opt) == []
    for label in ("exp_avg_sq_codes", "exp_avg_scales"):
        flip(opt.state[p][label], on_rank=1)
        assert mismatches(opt) == [("w", label, [0, 1])]
        flip(opt.state[p][label], on_rank=1)
    if rank() == 1:  # This leaves their sum, also if weighted by place.
        codes[:3] = torch.tensor([6, 3, 6])
    assert mismatches(opt) == [("w", "exp_avg_codes", [0, 1])]


@on_ranks(2)
def test_a_modules_experts_are_compared_where_its_optimizer_says_that_they_are_the_same():
    model = torch.nn.Linear(2, 2, bias=False)
    model.weight.allreduce = False
    opt = halfstep.SGD([{"params": [model.weight], "data_group": torch.distributed.group.WORLD}])
    opt.param_groups[0]["params"][0].data.fill_(rank())
    assert [mismatch.name for mismatch in halfstep.check_replicas(model)] == ["weight"]

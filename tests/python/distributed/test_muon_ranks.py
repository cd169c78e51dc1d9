"""Muon on several ranks gives one process's update."""

import pytest
import torch
from torch import nn

import halfstep
from halfstep import ArgumentError, Parallel, Zero
from helpers import BF16, close_to, differences, set_grads, step
from layouts import LAYOUTS, make_share, runnable
from orthogonal import ROUNDING, distance
from ranks import device_type, from_all, on_ranks, rank
from sharded import BUCKET, Weights, whole_run
from unsplit import ADAMW, MAX_NORM, Net, local

# Two of a kind, a single row, fewer elements than ranks, a stack, a kernel, and more than a bucket.
SHAPES = ((40, 24), (40, 24), (1, 33), (2, 1), (3, 9, 14), (6, 5, 3, 3), (131, 167), (5000,), (7,))


def make_run(seed=0, dtype=BF16, **options):
    model = Weights(dtype, SHAPES, seed)
    w = list(model.w)
    groups = [
        {"params": w[:5], "stacked": True},
        {"params": w[5:6]},
        {"params": w[6:7], "blocks": (100, 31), "ns_steps": 3},
        {"params": w[7:], "rule": "adamw"},
    ]
    return model, halfstep.Muon(groups, 0.02, model=model, max_grad_norm=1.0, **options)


def train(model, opt, seeds, only=None):
    for seed in seeds:
        opt.backward(model(model.gradients(seed, only)))
        opt.step()
        opt.zero_grad()


def assert_same(run, single):
    ours, theirs = whole_run(*run), whole_run(*single)
    if device_type() == "cpu":
        assert differences(ours, theirs) == []
    else:  # Other batches may round otherwise.
        torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=2e-3, check_device=False)


@pytest.mark.parametrize("size", [1, 2, 3])
@on_ranks(lambda size: size)
def test_zero_and_replicas_have_the_bits_of_one_process(size):
    layouts = [{"zero": Zero(stage, bucket_bytes=BUCKET)} for stage in (1, 2)]
    for options in ({}, {"moments": "8bit", "master_weights": False}):
        runs = [make_run(**options, **own) for own in (*layouts, {"parallel": Parallel()})]
        single = make_run(parallel=False, **options)
        for run in (*runs, single):
            train(*run, range(2))
            train(*run, [2], only=[1, 6, 7])
            train(*run, [3])
        for run in runs:
            assert run[1].report.grad_norm == single[1].report.grad_norm
            assert_same(run, single)
            assert halfstep.check_replicas(run[1]) == []


@on_ranks(2)
def test_zero_deals_matrices_by_their_cost():
    # The square has half the elements of the eight others, and more than their cost.
    model = Weights(BF16, [(128, 128), *[(32, 128)] * 8])
    opt = halfstep.Muon(model.parameters(), zero=1)
    train(model, opt, [0])
    held = sum(state["momentum_buffer"].numel() for state in opt.state.values() if state)
    assert from_all(held) in ([128 * 128, 2 * 128 * 128], [2 * 128 * 128, 128 * 128])


def muon_of(model, to_adamw=("head.out.weight",), **options):
    parts = model if isinstance(model, list) else [model]
    head = [p for part in parts for name, p in part.named_parameters() if name in to_adamw]
    return halfstep.Muon(model, 0.02, adamw=ADAMW, max_grad_norm=MAX_NORM, head=head, **options)


class Beside:
    """A layout, and the whole model in one process, with the same gradients."""

    def __init__(self, name, **options):
        self.share = make_share(name)
        self.finder = self.share.unsplit()
        to_adamw = ("head.out.weight", "module.head.out.weight")
        to_adamw += ("second.up.weight",) * (name == "placed")  # It is cut into flat ranges.
        self.opt = muon_of(self.share.model, to_adamw, parallel=self.share.parallel, **options)
        self.whole = Net(self.share.tied)
        self.single = muon_of(self.whole, to_adamw, parallel=False)

    def flat(self, get):
        values = [get(p) for p in self.whole.parameters()]
        return torch.cat([*(value.detach().flatten() for value in values), torch.zeros(1)])

    def step(self, seed):
        set_grads(self.whole.parameters(), seed)
        gradients, before = self.flat(lambda p: p.grad), self.flat(lambda p: p)
        for p in self.share.held:
            gradient = torch.zeros_like(p)
            local(gradient).copy_(gradients[self.finder.positions(p)].view_as(local(p)))
            self.share.give(p, gradient)
        self.opt.step()
        assert self.opt.report.grad_norm == close_to(step(self.single).grad_norm)
        after = self.flat(lambda p: p)
        for p in self.share.held:
            if len(at := self.finder.positions(p)):
                found, exact = local(p).flatten() - before[at], (after - before)[at]
                assert distance(found, exact) < (1e-4 if device_type() == "cpu" else ROUNDING)

    def assert_momentum_is_sharded_and_right(self):
        zeros = torch.zeros_like
        exact = self.flat(lambda p: self.single.state[p].get("momentum_buffer", zeros(p)))
        for p in self.share.held:
            found = self.opt.state.get(p, {}).get("momentum_buffer", zeros(local(p)))
            torch.testing.assert_close(found.flatten(), exact[self.finder.positions(p)])


MARKED = "marked-tensor_model_parallel"
SPLIT = [
    [
        "ddp",
        "tensor",
        "sequence",
        "pipeline_tied",
        "pipeline_chunks",
        "pipeline_empty_stage",
        "own_experts",
    ],
    ["fsdp2"],
    ["fsdp2_and_tensor", "fsdp2_hybrid", "placed", MARKED],
]


@pytest.mark.parametrize("names", [*map(runnable, SPLIT)], ids=["2 ranks", "3 ranks", "4 ranks"])
@on_ranks(lambda names: LAYOUTS[names[0]][0] if names else 1)
def test_each_layout_gives_the_update_of_one_process(names):
    for name in names:
        beside = Beside(name)
        for seed in range(2):
            beside.step(seed)
        beside.assert_momentum_is_sharded_and_right()


@on_ranks(lambda names, **_: LAYOUTS[names[0]][0])
def pass_on(names, folder, done):
    for count, name in enumerate(names, start=done):
        beside = Beside(name, **({"zero": 2} if name == "averaged" else {}))
        for seed in range(count):
            set_grads(beside.whole.parameters(), seed)
            beside.single.step()
        halfstep.load(folder, beside.opt, beside.share.model)
        beside.step(count)
        halfstep.save(folder, beside.opt, beside.share.model)


def test_a_run_passes_through_layouts_by_checkpoints(tmp_path):
    model, done = Net(), 0
    halfstep.save(tmp_path, muon_of(model), model)
    for names in map(runnable, [["averaged", "fsdp2"], ["fsdp2_and_tensor", MARKED], ["tensor"]]):
        pass_on(names=names, folder=tmp_path, done=done)
        done += len(names)
    resumed, opt = Net(), muon_of(model)
    halfstep.load(tmp_path, muon_of(resumed), resumed)
    for seed in range(done):
        set_grads(model.parameters(), seed)
        opt.step()
    for p, twin, first in zip(*(m.parameters() for m in (resumed, model, Net())), strict=True):
        assert distance(p - first, twin - first) < ROUNDING


@on_ranks(4)
def test_a_split_that_hides_its_matrix_is_refused():
    refused = {"marked-model_parallel": "partition_dim", "fsdp1-flat": "FSDP1", "placed": "flat"}
    for name, message in refused.items():
        share = make_share(name)
        with pytest.raises(ArgumentError, match=message):
            muon_of(share.model, parallel=share.parallel)


@on_ranks(3)
def test_a_middle_stage_has_no_head_and_stages_that_show_none_must_name_it():
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(8, 12 if name == "end" else 8) for name in names})

    stages = [nn.ModuleDict({"tokens": nn.Embedding(12, 8)}), layers("a", "b"), layers("c", "end")]
    opt = halfstep.Muon(stages[rank()], parallel=Parallel())
    assert len(opt.param_groups[0]["params"]) == [0, 2, 1][rank()]
    with pytest.raises(ArgumentError, match="cannot tell which is the output head"):
        halfstep.Muon(layers(f"layer_{rank()}"), parallel=Parallel())


@on_ranks(2)
def test_the_steps_may_change_in_mid_run():
    beside = Beside("tensor")
    for count in (5, 2):
        for opt in (beside.opt, beside.single):
            opt.param_groups[0]["ns_steps"] = count
        beside.step(count)

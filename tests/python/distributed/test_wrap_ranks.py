"""wrap on several ranks gives what a loop with float32 masters gives in one process."""

import copy
from itertools import cycle

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import halfstep
from halfstep import ArgumentError, Parallel, Zero
from helpers import BF16, FP16, FP32, INF, close_to, exact_norm, make_param, noise
from layouts import in_layouts, make_share
from ranks import (
    device_type,
    from_all,
    my_group,
    needs_fsdp2,
    on_ranks,
    rank,
    this_device,
    world_size,
)
from sharded import Wire
from wrapping import MATRICES, RULES, ByHand, Matrices, assert_same, train, whole


def start(rule, dtype=BF16, seed=0, model=None, **options):
    model = model or Matrices(dtype, seed=seed)
    hand = ByHand(model.w, RULES[rule], max_grad_norm=1.0)
    scale = halfstep.DynamicLossScale(init_scale=16, growth_interval=2) if dtype == FP16 else None
    inner = RULES[rule](list(model.w))
    opt = halfstep.wrap(inner, model=model, max_grad_norm=1.0, loss_scale=scale, **options)
    return model, opt, hand


def train_apart(model, opt, seeds, hand, multiplier=1.0):
    """Each rank has gradients of its own, with an exact mean."""
    for seed in seeds:
        gradients = model.gradients(seed)
        opt.backward(model([g + (2 * rank() + 1 - world_size()) / 2 for g in gradients]))
        opt.step(grad_multiplier=multiplier)
        opt.zero_grad()
        assert opt.report.grad_norm == close_to(hand.step([g * multiplier for g in gradients]))


@on_ranks(2)
def test_zero_equals_masters_kept_by_hand():
    for stage in (1, 2):
        for rule, dtype in zip(RULES, cycle([FP32, FP16, BF16])):
            model = Matrices(dtype)
            if rule == "rmsprop":
                model.w[0] = nn.Parameter(model.w[0].detach().t())
            model, opt, hand = start(rule, dtype, model=model, zero=stage)
            train_apart(model, opt, range(2), hand, 0.5)
            hand.check(opt, model.w)
            for p in model.w:
                ((owner, elements),) = opt.owners(p).items()
                assert elements == range(p.numel())
                assert bool(opt.state.get(p)) == (owner == rank() and rule != "sgd")


@on_ranks(4)
def test_whole_tensors_are_partitioned_evenly_within_sets_and_may_arrive_late():
    Wire(late=True)
    shapes = [(8, 8)] * 4 + [(16, 16)] * 3 + [(64, 16)] * 3
    for zero, share in ((Zero(1, overlap_gather=True), 1024), (Zero(2, 2, True), 2048)):
        model, opt, hand = start("muon", model=Matrices(shapes=shapes), zero=zero)
        # It asks the model for its weights while they are yet to be sent.
        opt.optimizers[0].register_step_post_hook(lambda *_, m=model: list(m.parameters()) and None)
        for seed in range(2):
            train_apart(model, opt, [seed], hand)
            assert_same([*model.parameters()], [m.to(BF16) for m in hand.masters])
        hand.check(opt, model.w)
        assert opt.memory()["moments"] == opt.memory()["masters"] == 4 * share
        assert halfstep.check_replicas(opt) == []


@on_ranks(2)
def test_ddp_and_averaging_and_a_replica_whose_state_has_drifted():
    for through_ddp in (True, False):
        model = Matrices(FP16)
        seen = DistributedDataParallel(model) if through_ddp else model
        seen.gradients = model.gradients
        hand = ByHand(model.w, RULES["two"], max_grad_norm=1.0)
        parallel = None if through_ddp else Parallel(data=dist.group.WORLD)
        inner = RULES["two"](list(model.w))
        opt = halfstep.wrap(inner, model=seen, max_grad_norm=1.0, loss_scale=4, parallel=parallel)
        train_apart(seen, opt, range(2), hand, 2.0)
        hand.check(opt, model.w)
        assert halfstep.check_replicas(opt) == []
        opt.state[model.w[3]]["exp_avg"][0, 0] += rank()
        assert [(m.name, m.tensor) for m in halfstep.check_replicas(opt)] == [("w.3", "exp_avg")]


@on_ranks(2)
def test_a_skip_or_an_inner_error_on_one_rank_reaches_all():
    for zero in (1, 2):
        model, opt, hand = start("rmsprop", FP16, zero=zero)
        train_apart(model, opt, [0], hand)
        hook = opt.optimizers[0].register_step_pre_hook(lambda *_: 1 / (1 - rank()) and None)
        gradients = model.gradients(1)
        gradients[2][0] = INF if rank() == 0 else 0
        opt.backward(model(gradients))
        opt.step()
        opt.zero_grad()
        assert [(bad.name, bad.rank) for bad in opt.report.non_finite] == [("w.2", 0)]
        hand.check(opt, model.w)

        with pytest.raises([RuntimeError, ZeroDivisionError][rank()], match="division by zero"):
            train(model, opt, [2])
        hook.remove()
        opt.zero_grad()
        assert halfstep.check_replicas(opt) == []
        train(model, opt, [3])
        assert halfstep.check_replicas(opt) == []


@on_ranks(2)
def test_edits_unused_parameters_and_new_groups_under_zero():
    for stage in (1, 2):
        model, opt, hand = start("two", zero=stage)
        train_apart(model, opt, [0], hand)
        for weights in (model.w, hand.masters):
            weights[1].data.fill_(9)
            weights[3].data.zero_()
        gradients = model.gradients(1)
        opt.backward(model([gradients[0] * 2 if rank() else None, gradients[1], *[None] * 3]))
        late = make_param((30, 4), BF16, device_type(), rank())
        if stage == 2:
            with pytest.raises(ArgumentError, match="before backward or after the step"):
                opt.add_param_group({"params": [late]})
        opt.step()
        opt.zero_grad()
        hand.step([*gradients[:2], *[None] * 3])

        with pytest.raises(ValueError, match="more than one"):
            opt.add_param_group({"params": [model.w[4] if rank() else late]})
        model.w.append(late)
        opt.add_param_group({"params": [late], "lr": 0.2})
        hand.masters.append(
            nn.Parameter(make_param((30, 4), BF16, device_type(), 0).detach().float())
        )
        hand.optimizers[1].add_param_group({"params": hand.masters[-1:], "lr": 0.2})
        train_apart(model, opt, [2, 3], hand)
        hand.check(opt, model.w)


def resume_everywhere(folder, rule, dtype):
    pair = my_group([0, 1], [2])
    model, opt, _ = start(rule, dtype, zero=1)
    train(model, opt, range(2))
    halfstep.save(folder, opt, model)
    weights, consolidated = whole(model, opt)
    shard = copy.deepcopy(opt.state_dict())
    only_one = opt.consolidated_state_dict(rank=1)
    assert_same(only_one["state"], consolidated["state"] if rank() == 1 else {})
    train(model, opt, range(2, 4))
    expected = whole(model, opt)

    layouts = [{"zero": 1}, {"zero": 2, "parallel": Parallel(pair)}, {"parallel": False}]
    for layout in layouts:
        for way in ("folder", "consolidated", "shard"):
            model, opt, _ = start(rule, dtype, seed=1, **layout)
            if way == "folder":
                halfstep.load(folder, opt, model, group=layout.get("parallel") or None)
            elif way == "consolidated" or layout is layouts[0]:
                model.load_state_dict(weights)
                opt.load_state_dict(consolidated if way == "consolidated" else shard)
            else:
                with pytest.raises(ArgumentError, match="ZeRO shard"):
                    opt.load_state_dict(shard)
                continue
            train(model, opt, range(2, 4))
            assert_same(whole(model, opt), expected)


@on_ranks(3)
def test_it_resumes_exactly_on_another_number_of_ranks(tmp_path):
    for rule, dtype in (("two", FP16), ("adafactor", BF16)):
        resume_everywhere(tmp_path, rule, dtype)


@needs_fsdp2
@on_ranks(2)
def test_fsdp2_steps_whole_matrices_and_resumes_in_another_layout(tmp_path):
    def matrices(rule, seed):
        """torch's Muon cannot step a DTensor of one row."""
        return Matrices(shapes=[(9, 7), (2, 33)] if rule == "muon" else MATRICES, seed=seed)

    def sharded(rule, seed):
        model = matrices(rule, seed)
        hand = ByHand(model.w, RULES[rule], max_grad_norm=1.0)
        fsdp.fully_shard(model, mesh=init_device_mesh(device_type(), (2,)))
        opt = halfstep.wrap(RULES[rule](list(model.parameters())), model=model, max_grad_norm=1.0)
        return model, opt, hand

    def cuts(saved):
        entries = saved["state"].values()
        return [{key: getattr(t, "placements", None) for key, t in e.items()} for e in entries]

    def masters(model, opt):
        found = [opt.master(p) for p in model.parameters()]
        return [m.full_tensor() if hasattr(m, "full_tensor") else m for m in found]

    for rule in ("rmsprop", "factored", "muon"):
        # Muon multiplies in bfloat16, where sums in another order differ in the third digit.
        slack = {"rtol": 0, "atol": 2e-3 if rule == "muon" else 1e-6}
        model, opt, hand = sharded(rule, 0)
        train_apart(model, opt, range(2), hand)
        torch.testing.assert_close(masters(model, opt), [*map(torch.detach, hand.masters)], **slack)
        halfstep.save(tmp_path, opt, model)
        weights, saved = whole(model, opt)
        train(model, opt, [2, 3])

        for way in ("folder", "dict"):
            again, resumed, _ = sharded(rule, 1)
            if way == "folder":
                halfstep.load(tmp_path, resumed, again)
            else:
                again.load_state_dict(weights)
                resumed.load_state_dict(saved)
            assert cuts(resumed.state_dict()) == cuts(saved)
            train(again, resumed, [2, 3])
            assert_same(whole(again, resumed), whole(model, opt))

        plain, under_zero, _ = start(rule, model=matrices(rule, 1), zero=1)
        halfstep.load(tmp_path, under_zero, plain)
        train(plain, under_zero, [2])
        halfstep.save(tmp_path, under_zero, plain)
        halfstep.load(tmp_path, resumed, again)
        train(again, resumed, [3])
        torch.testing.assert_close(masters(again, resumed), masters(model, opt), **slack)


@in_layouts("local_shards-grad", "own_experts")
def test_shards_and_experts_with_parameter_attributes_are_stepped_and_resume(name, tmp_path):
    def build():
        share = make_share(name)
        share.model.to(BF16)
        for p, held in zip(share.model.parameters(), share.held, strict=True):
            if held is not p:
                held.data = held.to(BF16)
        opt = halfstep.wrap(RULES["rmsprop"](share.model.parameters()), model=share.model)
        return share, opt

    share, opt = build()
    hand = ByHand(share.held, RULES["rmsprop"])
    for seed in range(3):
        if seed == 2:
            halfstep.save(tmp_path, opt, share.model)
            share, opt = build()
            halfstep.load(tmp_path, opt, share.model)
        gradients = [noise(p.shape, seed).to(BF16) for p in share.held]
        for p, gradient in zip(share.held, gradients, strict=True):
            p.grad = gradient
        if name == "own_experts":  # Equal gradients would give the experts away as replicas.
            share.model.head.experts[0].weight.grad *= 1 + rank()
        opt.step()
        hand.step(gradients)
    assert_same([*map(opt.master, share.model.parameters())], hand.masters)
    assert_same(share.held, [master.to(BF16) for master in hand.masters])


class Unit(Matrices):
    """Of two ranks' shards, each has one of the small matrices, and nothing of the other."""

    def __init__(self, seed):
        super().__init__(FP16, [(1, 3), (21, 10), (2, 2)], seed)


class Units(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.first, self.second = Unit(seed), Unit(seed + 10)

    def forward(self, gradients):
        return self.first(gradients[:3]) + self.second(gradients[3:])


@on_ranks(4)
def test_fp16_in_fsdp1_with_replicas_clipping_by_group_an_overflow_and_a_resume(tmp_path):
    shards, replicas = my_group([0, 1], [2, 3]), my_group([0, 2], [1, 3])

    def rule(params):
        groups = [
            {"params": params[:2] + params[3:4]},
            {"params": params[2:3] + params[4:], "lr": 0.1},
        ]
        return optim.RMSprop(groups, lr=1e-2, momentum=0.9)

    def build(seed):
        model = fsdp.FullyShardedDataParallel(
            Units(seed),
            process_group=shards,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Unit]),
            device_id=this_device(),
            use_orig_params=True,
        )
        opt = halfstep.wrap(
            rule(list(model.parameters())),
            model=model,
            parallel=Parallel(data=replicas),
            max_grad_norm=1.0,
            clip_per_group=True,
            loss_scale=halfstep.DynamicLossScale(init_scale=64, growth_interval=3),
        )
        return model, opt

    def gradients_of(seed):
        return Unit(0).gradients(seed) + Unit(0).gradients(seed + 50)

    def step(model, opt, seed):
        own = [g + (rank() - 1.5) for g in gradients_of(seed)]
        if seed == 1 and rank() == 3:
            own[0][0, 0] = 4096  # It overflows once scaled, and lands in rank 2's shard.
        opt.backward(model(own))
        for unit in (model.first, model.second):
            assert unit._handle.flat_param._full_param_padded.untyped_storage().size() == 0
        opt.step(grad_multiplier=0.5)
        opt.zero_grad()
        return opt.report

    def joined(model, part_of):
        """Each parameter's whole, from the first replica's shards, once the second agrees."""
        parts = from_all([part_of(p).detach().clone() for p in model.parameters()])
        assert_same(parts[:2], parts[2:])
        return [torch.cat(pair) for pair in zip(*parts[:2], strict=True)]

    def check(model, opt):
        assert_same(joined(model, opt.master), [m.flatten() for m in hand.masters])
        assert_same(joined(model, lambda p: p), [m.flatten().half() for m in hand.masters])
        for key in ("square_avg", "momentum_buffer"):
            ours = joined(model, lambda p, k=key: opt.state[p][k] if p.numel() else torch.empty(0))
            assert_same(ours, [hand.state(m)[key].flatten() for m in hand.masters])

    hand = ByHand(Units(0).parameters(), rule, max_grad_norm=1.0, clip_per_group=True)
    model, opt = build(0)
    assert [p.numel() == 0 for p in model.parameters()].count(True) == 2
    scales = []
    for seed in range(6):
        if seed == 3:
            halfstep.save(tmp_path, opt, model)
            model, opt = build(1)
            with torch.no_grad():
                model(gradients_of(0))
            halfstep.load(tmp_path, opt, model)
        report = step(model, opt, seed)
        scales.append(report.loss_scale)
        assert report.skipped == (seed == 1)
        if not report.skipped:
            halves = [g / 2 for g in gradients_of(seed)]
            assert report.grad_norm == close_to(hand.step(halves))
            norms = [exact_norm(halves[i] for i in group) for group in ((0, 1, 3), (2, 4, 5))]
            assert [*report.group_norms.values()] == close_to(norms)
        check(model, opt)
    assert scales == [64, 64, 32, 32, 32, 64]

"""In every layout, the norm, the moments and the weights are those of the unsplit model."""

import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

import halfstep
from helpers import BF16, FP16, INF, NAN, close_to, noise, same_bits
from layouts import in_layouts, make_share, shard, square_mesh
from ranks import collectives, device_type, from_all, on_ranks, rank, world_size
from unsplit import MAX_NORM, ROUNDING, Net, clipping_adamw, local

NORM_TYPES = (1.0, 2.0, 3.0, INF)


def train(share, opt, unsplit, steps):
    for step in steps:
        norm = share.backward(step, unsplit, opt.scale_loss)
        opt.step()
        opt.zero_grad()
        unsplit.step()
        report = opt.report
        assert not report.skipped
        assert report.grad_norm == close_to(norm, ROUNDING)


def copy_of_run(share, opt):
    weights = [local(p) for p in share.held]
    state = [tensor for entry in opt.state_dict()["state"].values() for tensor in entry.values()]
    return [local(tensor).clone() for tensor in weights + state]


def same_run(a, b):
    return all(same_bits(x, y) for x, y in zip(a, b, strict=True))


@in_layouts()
def test_training_with_a_growing_loss_scale_follows_the_unsplit_model(name):
    share = make_share(name)
    unsplit = share.unsplit()
    opt = share.optimizer(loss_scale=halfstep.DynamicLossScale(init_scale=256, growth_interval=2))
    train(share, opt, unsplit, range(3))
    unsplit.assert_weights_and_moments(opt)
    assert from_all((opt.report.grad_norm, opt.loss_scale)) == world_size() * [
        (opt.report.grad_norm, 512)
    ]
    assert halfstep.check_replicas(opt) == []


@pytest.mark.parametrize("norm_type", [1.0, 3.0, INF])
@in_layouts("alone", "fsdp2_hybrid", "placed")
def test_other_norms_really_clip(name, norm_type):
    share = make_share(name)
    unsplit, opt = share.unsplit(norm_type), share.optimizer(norm_type=norm_type)
    train(share, opt, unsplit, range(2))
    assert opt.report.clip_coef < 1
    unsplit.assert_weights_and_moments(opt)


@in_layouts(but=["replicated_experts"])  # Only an optimizer's groups can name a data_group.
def test_clip_grad_norm_clips_as_in_one_process(name):
    share = make_share(name)
    unsplit = share.unsplit()
    for step, norm_type in enumerate(NORM_TYPES):
        unsplit.norm_type = norm_type
        expected = share.backward(step, unsplit)
        norm = halfstep.clip_grad_norm_(share.model, MAX_NORM, norm_type, share.parallel)
        assert (type(norm), norm.dtype, norm.shape) == (torch.Tensor, torch.float64, ())
        assert norm.item() == close_to(expected, ROUNDING)
        unsplit.clip()
        unsplit.assert_gradients(share.gradient)
        for p in share.held:
            p.grad = None


@in_layouts()
def test_grad_norms_are_unscaled_and_of_whole_parameters(name):
    share = make_share(name)
    unsplit, opt = share.unsplit(), share.optimizer(loss_scale=64)
    total = share.backward(0, unsplit, opt.scale_loss)
    norms = opt.grad_norms()
    for key, norm in norms.items():
        assert norm == close_to(unsplit.norm_of(share.names.get(key, [key])), ROUNDING), key
    silent = 0
    if rank() == 1:  # The rank that counts a tied copy reports it, under its name there.
        silent = len(share.held) if share.frozen else name.startswith("marked_tie")
    assert len(norms) == len(share.held) - silent
    opt.step()  # Asking did not spoil the gradients.
    assert opt.report.grad_norm == close_to(total, ROUNDING)


@in_layouts("fsdp2_and_tensor", "fsdp1-original", "pipeline_empty_stage", "replicated_experts")
def test_each_rank_resumes_from_its_own_state_dict_bit_for_bit(name):
    share = make_share(name)
    unsplit, opt = share.unsplit(), share.optimizer(loss_scale="dynamic")
    train(share, opt, unsplit, range(2))
    file, weights = io.BytesIO(), [local(p).clone() for p in share.held]
    before = collectives()
    torch.save(opt.state_dict(), file)
    assert collectives() == before
    share.backward(2, unsplit, opt.scale_loss)
    opt.step()
    opt.zero_grad()
    expected = copy_of_run(share, opt)

    for p, weight in zip(share.held, weights, strict=True):
        local(p).copy_(weight)
    resumed = share.optimizer(loss_scale="dynamic")
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    assert not any("data_group" in group for group in saved["param_groups"])
    resumed.load_state_dict(saved)
    share.backward(2, unsplit, resumed.scale_loss)
    resumed.step()
    assert resumed.report.step == 3
    assert same_run(copy_of_run(share, resumed), expected)


@in_layouts("fsdp2_hybrid", "fsdp1-flat", "tensor", "pipeline_tied", "placed", "own_experts")
def test_a_nan_on_any_one_rank_makes_all_skip_and_name_it(name):
    share = make_share(name)
    unsplit, opt = share.unsplit(), share.optimizer(loss_scale="dynamic")
    train(share, opt, unsplit, [0])
    before = copy_of_run(share, opt)
    for culprit in range(world_size()):
        share.backward(1, unsplit, opt.scale_loss)
        if rank() == culprit:
            local(share.held[1].grad).view(-1)[-1] = NAN
        opt.step()
        opt.zero_grad()
        report = opt.report
        assert (report.skipped, report.reason) == (True, "non_finite")
        found = from_all(report.non_finite)
        assert [(bad.rank, bad.nans, bad.infs) for bad in found[culprit]] == [(culprit, 1, 0)]
        # A GPU has yet to hear of other ranks, unless it averages gradients.
        assert report.non_finite in [found[culprit]] + [[]] * (device_type() == "cuda")
        assert opt.loss_scale == 2.0 ** (15 - culprit)
        assert same_run(copy_of_run(share, opt), before)
    train(share, opt, unsplit, [1])
    unsplit.assert_weights_and_moments(opt)


@in_layouts("fsdp2_and_tensor", "fsdp1-original", "pipeline_tied", "placed")
def test_a_step_makes_one_collective_and_a_skipped_step_two(name):
    share = make_share(name)
    unsplit, opt = share.unsplit(), share.optimizer()
    train(share, opt, unsplit, [0])
    for skipped in (False, True, False):
        share.backward(1, unsplit)
        if skipped and rank() == 0:
            local(share.held[0].grad).fill_(INF)
        before = collectives()
        opt.step()
        assert opt.report.skipped == skipped
        assert collectives() - before == 1 + (skipped and device_type() == "cpu")
        opt.zero_grad()
    if device_type() == "cuda":  # A GPU's second collective comes two steps later.
        before = collectives()
        opt.step()
        assert collectives() - before == 2


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@on_ranks(4)
def test_sharded_16_bit_weights_have_the_masters_of_one_process(dtype):
    whole, model = Net().to(dtype), shard(Net().to(dtype), square_mesh())
    scale = 128 if dtype == FP16 else None
    opts = [clipping_adamw(whole, loss_scale=scale, parallel=False)]
    opts.append(clipping_adamw(model, loss_scale=scale))
    pairs = list(zip(whole.parameters(), model.parameters(), strict=True))
    for step in range(3):
        for i, (p, part) in enumerate(pairs):
            p.grad = noise(p.shape, 100 * step + i).to(dtype)
            part.grad = distribute_tensor(p.grad.clone(), part.device_mesh, part.placements)
        for opt in opts:
            opt.scale_loss(torch.zeros(()))
            opt.step()
        assert opts[1].report.grad_norm == close_to(opts[0].report.grad_norm)
    for p, part in pairs:
        master = opts[1].master(part)
        assert isinstance(master, DTensor)
        assert master.placements == part.placements
        torch.testing.assert_close(master.full_tensor(), opts[0].master(p), rtol=0, atol=1e-7)


@in_layouts("sequence")
def test_partial_gradients_are_summed_in_place(name):
    share = make_share(name)
    unsplit, opt = share.unsplit(), share.optimizer()
    share.backward(0, unsplit)
    weight = share.model.first.norm.weight
    assert weight.grad.placements[0].is_partial()
    opt.step()
    assert weight.grad.placements == weight.placements
    unsplit.assert_gradients(share.gradient)


@in_layouts("main_grad")
def test_zero_grad_zeroes_main_grad_in_place(name):
    share = make_share(name)
    opt = share.optimizer()
    share.backward(0, share.unsplit())
    buffers = [p.main_grad for p in share.held]
    opt.zero_grad()
    for p, buffer in zip(share.held, buffers, strict=True):
        assert p.main_grad is buffer
        assert not buffer.any()


@in_layouts("local_shards-grad")
def test_a_local_shard_takes_its_slice_of_a_whole_gradient(name):
    share = make_share(name)
    unsplit, opt = share.unsplit(), share.optimizer()
    norm = unsplit.backward(0)
    for p, whole in zip(share.model.parameters(), unsplit.model.parameters(), strict=True):
        p.grad = whole.grad.float()
    opt.step()
    unsplit.step()
    assert opt.report.grad_norm == close_to(norm, ROUNDING)
    unsplit.assert_weights_and_moments(opt)


@in_layouts("fsdp2", "fsdp1-flat", "fsdp1-original")
def test_sharded_parameters_need_neither_names_nor_their_module(name):
    share = make_share(name)
    unsplit, opt = share.unsplit(), clipping_adamw(share.model.parameters())
    train(share, opt, unsplit, range(2))
    unsplit.assert_weights_and_moments(opt)
    expected = share.backward(2, unsplit)
    norm = halfstep.clip_grad_norm_(share.model.parameters(), MAX_NORM)
    assert norm.item() == close_to(expected, ROUNDING)


@on_ranks(2)
def test_a_group_added_later_is_placed_and_clipped_by_its_own_global_norm():
    first, later = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
    halfstep.place(later, name="later", global_shape=(4,), offset=(2 * rank(),))
    opt = clipping_adamw([("first", first)], parallel=halfstep.Parallel(), clip_per_group=True)
    first.grad = torch.tensor([3.0, 4.0])
    opt.step()
    opt.add_param_group({"params": [("later", later)]})
    later.grad = torch.full((2,), 6.0)
    opt.step()
    assert opt.report.group_norms == {0: 5, 1: 12}
    assert opt.report.grad_norm == 13
    assert opt.report.group_clip_coefs[1] == close_to(MAX_NORM / 12, 1e-6)


@on_ranks(4)
def test_two_groups_of_ranks_step_apart_and_number_their_own_ranks():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    p = halfstep.place(torch.nn.Parameter(torch.zeros(2)), stack=(rank() // 2, 2))
    opt = clipping_adamw([("w", p)], parallel=halfstep.Parallel(group))
    p.grad = torch.full((2,), NAN if rank() == 3 else 1.0)
    opt.step()
    if rank() % 2:
        named = [("w", 1)] if rank() == 3 or p.is_cpu else []  # A GPU has yet to hear of others.
        assert [(bad.name, bad.rank) for bad in opt.report.non_finite] == named
    else:
        assert (opt.report.skipped, opt.report.grad_norm) == (False, 2)

"""Master weights: what they keep, how they are rounded, and how they yield to the user's edits."""

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    NAN,
    adamw,
    assert_within,
    differences,
    make_model,
    make_param,
    make_params,
    rounded,
    same_bits,
    set_grads,
    snapshot,
    step,
    train,
    wide,
    with_reference,
)


def filled(values, dtype, device):
    return torch.nn.Parameter(torch.tensor(values, dtype=dtype, device=device))


def every_value(dtype, device):
    return torch.arange(-32_768, 32_768, dtype=torch.int16, device=device).view(dtype)


def every_finite_value(dtype, device):
    values = every_value(dtype, device)
    return values[values.isfinite()]


def half_ulp(weight):
    """Half the gap from each weight to the next one of larger magnitude."""
    info = torch.finfo(weight.dtype)
    return wide(weight).abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps / 2


def idle_step(opt, params):
    """A step with a learning rate of zero, which only takes up edits and rewrites the weights."""
    opt.set_lr(0.0)
    set_grads(params, 99)
    assert not step(opt).skipped


def test_steps_far_below_the_weights_precision_add_up(device, half):
    p = filled([1.0] * 19, half, device)
    copy = filled([1.0] * 19, FP32, device)
    opt = adamw([p, copy], lr=1e-5, weight_decay=0.0)
    p.grad, copy.grad = torch.ones_like(p), torch.ones_like(copy)
    for _ in range(2000):
        opt.step()
    assert same_bits(opt.master(p), copy)
    # Each step rounds once, by at most 2^-25 just under 1.
    assert_within(copy, torch.full((19,), 0.98, dtype=FP64), 2000 * 2.0**-25)
    assert same_bits(p, rounded(opt.master(p), half))


def test_a_16_bit_run_has_the_very_bits_of_an_fp32_run(device, half):
    params = make_params(half, device)
    copies = [p.detach().float().requires_grad_() for p in params]
    opt, fp32 = (adamw(ps, weight_decay=0.1, max_grad_norm=1.0) for ps in (params, copies))
    for seed in range(50):
        set_grads(params, seed)
        for p, copy in zip(params, copies, strict=True):
            copy.grad = p.grad.float()
        assert step(opt).grad_norm == step(fp32).grad_norm
    assert all(same_bits(opt.master(p), copy) for p, copy in zip(params, copies, strict=True))


def test_every_finite_16_bit_weight_passes_through_a_step_unchanged(device, half):
    values = every_finite_value(half, device)
    p = torch.nn.Parameter(values.clone())
    opt = adamw([p])
    assert same_bits(opt.master(p), values.float())
    idle_step(opt, [p])
    assert torch.equal(opt.master(p), values.float())
    assert torch.equal(p, values)


def test_every_16_bit_gradient_is_read_exactly(device, half):
    values = every_finite_value(half, device)
    magnitudes = values.float().abs()
    values = values[(magnitudes >= 2.0**-124) & (magnitudes < 2.0**63)]
    p = make_param(values.shape, half, device)
    p.grad = values
    opt = adamw([p], betas=(0.0, 0.999))
    step(opt)
    assert same_bits(opt.state[p]["exp_avg"], values.float())


@pytest.mark.parametrize("nudge", [-1, 0, 1])
def test_every_fp16_tie_and_its_neighbours_round_to_nearest_even(device, nudge):
    weights = every_value(FP16, device)[32_768 : 32_768 + 0x7C00].float()
    ties = (weights[:-1] + weights[1:]) / 2
    masters = (ties.view(torch.int32) + nudge).view(FP32)
    masters = torch.cat([masters, -masters])
    p = torch.nn.Parameter(masters.half())
    opt = adamw([p])
    idle_step(opt, [p])
    opt.state[p]["master"].copy_(masters)
    idle_step(opt, [p])
    assert same_bits(opt.master(p), masters)
    assert same_bits(p, masters.half())


def test_a_bf16_tie_rounds_away_from_zero(device):
    # With betas of 0 and no eps a step moves each weight by exactly lr: half the gap at 1.
    p = filled([1.0, -1.0, 1 + 2.0**-7, -1 - 2.0**-7] * 9, BF16, device)
    start = p.detach().float()
    opt = adamw([p], lr=2.0**-8, betas=(0.0, 0.0), eps=0.0, weight_decay=0.0)
    p.grad = -p.detach().sign()
    step(opt)
    assert torch.equal(opt.master(p), start + start.sign() * 2.0**-8)
    assert torch.equal(p.float(), start + start.sign() * 2.0**-7)


def test_fp16_weight_saturates_while_its_master_goes_on_and_comes_back(device):
    p = filled([65_000.0, -65_000.0] * 11, FP16, device)
    _, reference = with_reference([p], lr=1000.0, betas=(0.0, 0.0), weight_decay=0.0)
    outward = -p.detach().sign()
    for grad, weight in [(outward, 65_504), (-outward, 64_992)]:
        for _ in range(4):
            p.grad = grad
            reference.step_both()
        reference.check()
        assert p.abs().tolist() == [weight] * 22


def test_a_nan_weight_stays_nan_and_spares_its_neighbours(device, half):
    p = make_param((64,), half, device)
    opt = adamw([p])
    train(opt, range(3))
    p.data[:8] = NAN
    p.data.view(torch.int16)[8:24] = 0x7FFF  # A full mantissa, which carries when rounded.
    p.data.view(torch.int16)[24:40] = -1
    train(opt, range(2))
    assert p.isnan().tolist() == [True] * 40 + [False] * 24


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_moments_of_idle_rows_reach_zero_without_turning_subnormal(device, dtype):
    p = make_param((5, 9), dtype, device)
    opt = adamw([p], betas=(0.9, 0.95))
    train(opt, [0])
    p.grad[1:] = 0
    moments = [opt.state[p]["exp_avg"], opt.state[p]["exp_avg_sq"]]
    for i in range(2000):
        opt.step()
        if i % 20 == 0:
            assert not any(((m != 0) & (m.abs() < 2.0**-125)).any() for m in moments)
    assert not any(m[1:].any() for m in moments)
    assert all(m[0].all() for m in moments)


EDITS = {
    "copy": lambda p: p.data.copy_(make_param(p.shape, p.dtype, p.device, seed=7)),
    "zero": lambda p: p.data.zero_(),
    "negative_zero": lambda p: p.data.fill_(-0.0),
    "halve": lambda p: p.data.mul_(0.5),
    "negate": lambda p: p.data.neg_(),
    "prune": lambda p: p.data.mul_(p.data.abs() > 0.5),
    "largest": lambda p: p.data.fill_(torch.finfo(p.dtype).max),
    "init": lambda p: torch.nn.init.constant_(p, 5.0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps_is_kept_to_half_a_unit_in_the_last_place(device, dtype, edit):
    p = make_param((1001,), dtype, device)
    opt = adamw([p])
    train(opt, range(3))
    EDITS[edit](p)
    edited = p.detach().clone()
    assert_within(opt.master(p), edited, half_ulp(edited))
    idle_step(opt, [p])
    assert torch.equal(p, edited)
    assert_within(opt.master(p), edited, half_ulp(edited))


def test_an_edit_of_some_elements_leaves_the_other_masters_whole(device, half):
    p = make_param((1001,), half, device)
    opt = adamw([p])
    train(opt, range(3))
    before = opt.master(p)
    p.data[::2] = 0
    idle_step(opt, [p])
    assert same_bits(opt.master(p)[1::2], before[1::2])


def test_training_goes_on_from_zeroed_weights(device, dtype):
    p = make_param((1001,), dtype, device)
    _, reference = with_reference([p])
    reference.train(range(3))
    p.data.zero_()
    reference.slots[p].weight = wide(p)
    reference.train(range(3, 6))
    reference.check()


def test_weights_loaded_before_the_first_step_are_the_starting_point(device, dtype):
    model = make_model(dtype, device)
    _, reference = with_reference(model)
    model.load_state_dict(make_model(dtype, device, seed=1).state_dict())
    reference.train(range(2))
    reference.check()


def test_weights_loaded_in_mid_run_are_the_new_starting_point(device, dtype):
    model, other = make_model(dtype, device), make_model(dtype, device, seed=1)
    _, reference = with_reference(model)
    reference.train(range(3))
    model.load_state_dict(other.state_dict())
    for p, slot in reference.slots.items():
        slot.weight, slot.weight_error = wide(p), half_ulp(p)
    reference.train([3])
    reference.check()


def test_refresh_masters_makes_each_master_its_weight_and_nothing_else(device, half):
    params = make_params(half, device)
    opt = adamw(params)
    opt.refresh_masters()
    train(opt, range(3))
    params[1].data.mul_(3)
    before = snapshot(opt)
    opt.refresh_masters()
    assert all(same_bits(opt.master(p), p.float()) for p in params)
    changed = {key for _, key in differences(snapshot(opt), before)}
    assert changed == {"master" if half == FP16 else "master_remainder"}


@pytest.mark.parametrize("steps", [0, 2])
def test_master_is_a_detached_copy_in_full_precision(device, dtype, steps):
    p = make_param((5, 7), dtype, device)
    opt = adamw([p])
    train(opt, range(steps))
    before = snapshot(opt)
    master = opt.master(p)
    assert master.dtype == (FP64 if dtype == FP64 else FP32)
    assert (master.shape, master.device, master.requires_grad) == (p.shape, p.device, False)
    master.zero_()
    assert not differences(snapshot(opt), before)


def test_master_of_a_foreign_parameter_is_refused(device):
    opt = adamw(make_params(BF16, device))
    with pytest.raises(halfstep.ArgumentError):
        opt.master(make_param((3,), BF16, device))

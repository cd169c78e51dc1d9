"""Steps that must be skipped, and runs that must stop."""

import math
import warnings

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    INF,
    NAN,
    adamw,
    differences,
    drain_reports,
    make_params,
    mixed_params,
    named,
    needs_grad_dtype,
    params_of,
    same_bits,
    set_grads,
    snapshot,
    step,
    train,
    with_reference,
)


def culprits(report):
    return [(entry.name, entry.nans, entry.infs, entry.too_large) for entry in report.non_finite]


def bad_steps(opt, count):
    """Steps with a NaN in the second parameter, and lets any error arrive."""
    for _ in range(count):
        set_grads(params_of(opt), 0, scale=0.0)
        params_of(opt)[1].grad.fill_(NAN)
        step(opt)
    drain_reports(opt)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_grad_norm": 1.0},
        {"max_grad_norm": 1.0, "norm_type": 1.0},
        {"max_grad_norm": 1.0, "norm_type": 3.0},
        {"max_grad_norm": 1.0, "norm_type": INF},
        {"loss_scale": 4.0},
    ],
    ids=str,
)
def test_one_non_finite_element_anywhere_skips_the_step_and_is_named(device, dtype, options):
    params = make_params(dtype, device, [(1,), (7,), (64,), (20_011,)])
    opt = adamw(named(params), max_skipped_steps=None, **options)
    train(opt, [0])
    before = snapshot(opt)
    for name, p in named(params):
        size = p.numel()
        for index in {0, size // 2, max(size - 5, 0), size - 1}:
            for value in (NAN, -NAN, INF, -INF):
                p.grad[index] = value
                report = step(opt)
                p.grad[index] = 1.0
                is_nan = math.isnan(value)
                assert (report.skipped, report.reason) == (True, "non_finite")
                assert culprits(report) == [(name, int(is_nan), int(not is_nan), 0)]
                assert math.isnan(report.grad_norm) if is_nan else report.grad_norm == INF
    assert not differences(snapshot(opt), before)


def test_every_nan_bit_pattern_is_counted(device, half):
    (p,) = make_params(half, device, [(65_536,)])
    p.grad = torch.arange(-32_768, 32_768, dtype=torch.int16, device=device).view(half)
    (entry,) = step(adamw([p], max_grad_norm=1.0)).non_finite
    assert (entry.nans, entry.infs) == (p.grad.isnan().sum().item(), 2)


@pytest.mark.parametrize("norm_type", [1.0, 2.0, INF])
def test_opposite_infinities_do_not_cancel(device, dtype, norm_type):
    params = make_params(dtype, device)
    opt = adamw(named(params), norm_type=norm_type)
    set_grads(params, 0)
    params[1].grad[0, :2] = torch.tensor([INF, -INF])
    report = step(opt)
    assert report.skipped
    assert report.grad_norm == INF
    assert culprits(report) == [("layer1.weight", 0, 2, 0)]


def test_all_bad_tensors_are_listed_with_their_counts(device):
    params = mixed_params(device, [(100,)])
    opt = adamw(named(params))
    set_grads(params, 0)
    params[0].grad[:3] = NAN
    params[0].grad[-2:] = INF
    params[3].grad[10:17] = -INF
    report = step(opt)
    assert culprits(report) == [("layer0.weight", 3, 2, 0), ("layer3.weight", 0, 7, 0)]
    assert [entry.rank for entry in report.non_finite] == [0, 0]


@needs_grad_dtype
def test_nan_in_an_fp32_gradient_of_a_16_bit_weight_is_found(device, half):
    (p,) = make_params(half, device, [(101,)])
    p.grad_dtype = FP32
    set_grads([p], 0)
    p.grad[-1] = NAN
    assert culprits(step(adamw(named([p])))) == [("layer0.weight", 1, 0, 0)]


def test_a_bad_group_stops_the_good_ones_too(device):
    good, bad = make_params(FP32, device), make_params(BF16, device)
    opt = adamw([{"params": good}, {"params": bad}], max_grad_norm=1.0, clip_per_group=True)
    train(opt, [0])
    before = snapshot(opt)
    bad[2].grad[3, 3] = NAN
    assert culprits(step(opt)) == [("param_groups[1][2]", 1, 0, 0)]
    assert not differences(snapshot(opt), before)


def test_a_skipped_first_step_leaves_weights_and_counts_at_their_start(device, dtype):
    params = make_params(dtype, device)
    before = [p.detach().clone() for p in params]
    opt, reference = with_reference(params, weight_decay=0.5)
    bad_steps(opt, 1)
    assert all(map(same_bits, params, before))
    reference.train([1])
    reference.check()


def test_skipped_steps_leave_no_trace_in_the_run(device):
    skipping, clean = adamw(mixed_params(device)), adamw(mixed_params(device))
    train(skipping, range(8), overflow_at={0, 3, 4})
    train(clean, [1, 2, 5, 6, 7])
    assert all(state["step"].item() == 5 for state in skipping.state.values())
    assert (skipping.report.skipped, skipping.report.reason) == (False, None)
    assert not skipping.report.non_finite
    assert not differences(snapshot(skipping), snapshot(clean))


def test_a_scheduler_does_not_warn_after_a_skipped_first_step(device):
    opt = adamw(make_params(BF16, device))
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, gamma=0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(opt, [0], overflow_at={0})
        scheduler.step()
    assert opt.report.skipped
    assert opt.get_lr() == 5e-3


@pytest.mark.parametrize("value", [2.0**64, -1e30, 3e38])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("norm_type", [1.0, 2.0, INF])
def test_unclipped_gradient_whose_square_overflows_is_skipped(device, norm_type, dtype, value):
    params = make_params(dtype, device)
    opt = adamw(named(params), norm_type=norm_type)
    train(opt, [0])
    before = snapshot(opt)
    params[2].grad[-1, -1] = value
    report = step(opt)
    assert (report.skipped, report.reason) == (True, "non_finite")
    assert culprits(report) == [("layer2.weight", 0, 0, 1)]
    assert not differences(snapshot(opt), before)


@pytest.mark.parametrize(
    ("options", "multiplier"), [({"max_grad_norm": 1e35}, 1.0), ({}, 1e25)], ids=str
)
def test_overflow_is_judged_on_the_gradient_that_adam_would_see(device, options, multiplier):
    params = make_params(FP32, device)
    opt = adamw(named(params), **options)
    set_grads(params, 0, scale=1e-10)
    params[0].grad[0] = 1e25 / multiplier
    assert culprits(step(opt, grad_multiplier=multiplier)) == [("layer0.weight", 0, 0, 1)]


@pytest.mark.parametrize(("value", "loss_scale"), [(2.0**63, None), (2.0**70, 2.0**20)])
def test_large_gradient_whose_unscaled_square_fits_is_applied(device, value, loss_scale):
    params = make_params(FP32, device)
    _, reference = with_reference(params, loss_scale=loss_scale)
    for p in params:
        p.grad = torch.full_like(p, value)
    reference.step_both()
    reference.check()


def test_fp64_gradient_beyond_the_range_of_fp32_is_skipped_and_named(device):
    params = make_params(FP64, device)
    opt = adamw(named(params), max_grad_norm=1.0)
    set_grads(params, 0)
    params[0].grad[1] = 1e300
    report = step(opt)
    assert report.skipped
    assert [entry.name for entry in report.non_finite] == ["layer0.weight"]


@pytest.mark.parametrize(("dtype", "harmless"), [(BF16, 99), (FP16, 114)], ids=str)
def test_nan_on_every_step_ends_the_run_with_the_tensor_named(device, dtype, harmless):
    # In fp16 the first 16 or so skips only bring the scale from 65536 down to 1.
    opt = halfstep.AdamW(named(make_params(dtype, device)))
    bad_steps(opt, harmless)
    with pytest.raises(halfstep.NonFiniteError, match=r"layer1\.weight") as caught:
        bad_steps(opt, 1 if dtype == BF16 else 2)
    assert "layer0" not in str(caught.value)
    assert opt.loss_scale > 0


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize("loss_scale", [None, 128.0])
def test_error_comes_on_the_last_allowed_skip_and_changes_nothing(device, loss_scale, limit):
    opt = adamw(make_params(BF16, device), max_skipped_steps=limit, loss_scale=loss_scale)
    train(opt, [0])
    before = snapshot(opt)
    bad_steps(opt, limit - 1)
    with pytest.raises(halfstep.NonFiniteError):
        bad_steps(opt, 1)
    assert not differences(snapshot(opt), before)


def test_a_good_step_restarts_the_count_of_skips(device):
    opt = adamw(make_params(BF16, device), max_skipped_steps=3)
    for seed in range(4):
        bad_steps(opt, 2)
        train(opt, [seed])
    bad_steps(opt, 2)
    with pytest.raises(halfstep.NonFiniteError):
        bad_steps(opt, 1)


def test_skips_count_only_once_the_scale_is_at_its_floor(device):
    scale = halfstep.DynamicLossScale(init_scale=1024.0, min_scale=32.0)
    opt = adamw(make_params(FP16, device), loss_scale=scale, max_skipped_steps=2)
    bad_steps(opt, 5 + 1)  # Five cuts, then one skip at the floor.
    assert opt.loss_scale == 32.0
    with pytest.raises(halfstep.NonFiniteError):
        bad_steps(opt, 1)


def test_skips_count_under_a_frozen_scale(device):
    opt = adamw(make_params(FP16, device), loss_scale="dynamic", max_skipped_steps=2)
    opt.override_loss_scale(256.0)
    with pytest.raises(halfstep.NonFiniteError):
        bad_steps(opt, 2)


def test_with_no_limit_skips_go_on_and_the_scale_never_reaches_zero(device):
    opt = adamw(make_params(FP16, device), loss_scale="dynamic", max_skipped_steps=None)
    bad_steps(opt, 200)
    assert opt.loss_scale == 2.0**-126


def test_training_can_go_on_after_the_error(device):
    opt, reference = with_reference(make_params(BF16, device), max_skipped_steps=1)
    with pytest.raises(halfstep.NonFiniteError):
        bad_steps(opt, 1)
    reference.train(range(3))
    reference.check()

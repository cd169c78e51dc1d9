"""Long runs against a float64 reference and against torch's AdamW."""

import pytest
import torch

import halfstep
from helpers import (
    DTYPES,
    FP32,
    FP64,
    Reference,
    adamw,
    assert_within,
    close_to,
    differences,
    make_model,
    make_params,
    mixed_params,
    model_loss,
    needs_grad_dtype,
    same_bits,
    set_grads,
    snapshot,
    step,
    train,
    with_reference,
)

SMALL = ((3,), (19, 27))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_200_steps_match_the_float64_reference(device, dtype, max_grad_norm):
    params = make_params(dtype, device, SMALL)
    _, reference = with_reference(params, weight_decay=0.1, max_grad_norm=max_grad_norm)
    for seed in range(200):
        set_grads(params, seed, scale=2.0 ** (seed % 9 - 7))  # Norms on both sides of the limit.
        reference.step_both()
        if seed in (0, 1, 9, 199):
            reference.check()


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_200_steps_match_torch_adamw_on_fp32_copies(device, dtype, max_grad_norm):
    params = make_params(dtype, device, SMALL)
    precise = FP64 if dtype == FP64 else FP32
    copies = [p.detach().to(precise, copy=True).requires_grad_() for p in params]
    ours = adamw(params, weight_decay=0.1, max_grad_norm=max_grad_norm)
    theirs = torch.optim.AdamW(copies, lr=1e-2, weight_decay=0.1)
    # torch sums the 516 squares in the copies' dtype; the root halves that sum's error.
    norm_error = 8 * torch.finfo(precise).eps
    reference = Reference(ours, max_grad_norm, clip_error=norm_error)

    for seed in range(200):
        set_grads(params, seed, scale=2.0 ** (seed % 9 - 7))
        for p, copy in zip(params, copies, strict=True):
            copy.grad = p.grad.to(precise, copy=True)
        norm = torch.nn.utils.clip_grad_norm_(copies, max_grad_norm or torch.inf)
        theirs.step()
        reference.step()
        assert step(ours).grad_norm == close_to(norm.item(), norm_error)

    # Each lies within the bound of the exact result, so they lie within two of each other.
    for p, copy in zip(params, copies, strict=True):
        slot, a, b = reference.slots[p], ours.state[p], theirs.state[copy]
        assert a["step"].item() == b["step"].item() == 200
        assert_within(ours.master(p), copy, 2 * slot.weight_error)
        assert_within(a["exp_avg"], b["exp_avg"], 2 * slot.exp_avg_error)
        assert_within(a["exp_avg_sq"], b["exp_avg_sq"], 2 * slot.exp_avg_sq_error)


@needs_grad_dtype
def test_200_steps_match_the_reference_for_every_pair_of_weight_and_gradient_dtypes(device):
    params = mixed_params(device, shapes=[(83,)] * len(DTYPES))
    for i, p in enumerate(params):
        p.grad_dtype = DTYPES[i % len(DTYPES)]
    _, reference = with_reference(params, weight_decay=0.1, max_grad_norm=1.0)
    reference.train(range(200))
    assert len({(p.dtype, p.grad.dtype) for p in params}) == 16
    reference.check()


@needs_grad_dtype
def test_gradient_dtype_may_change_between_steps(device, dtype):
    params = make_params(dtype, device)
    opt, reference = with_reference(params)
    for seed, grad_dtype in enumerate(DTYPES):
        opt.zero_grad()
        for p in params:
            p.grad_dtype = grad_dtype
        reference.train([seed])
    reference.check()


@pytest.mark.parametrize(
    "options",
    [
        {"maximize": True, "weight_decay": 0.1},
        {"betas": (0.0, 0.0)},
        {"betas": (0.3, 0.95)},
        {"eps": 0.1},
        {"eps": 1e-15},
        {"weight_decay": 0.0},
        {"lr": 1.0, "weight_decay": 0.5},
        {"loss_scale": 1000.0, "max_grad_norm": 3.0},
    ],
    ids=str,
)
def test_each_hyper_parameter_acts_as_in_the_formula(device, options):
    _, reference = with_reference(mixed_params(device), **options)
    reference.train(range(5))
    reference.check()


def test_bias_correction_is_right_late_in_a_run(device, dtype):
    params = make_params(dtype, device)
    opt, reference = with_reference(params, betas=(0.999, 0.99999))
    train(opt, [0])
    for p in params:
        opt.refresh_masters()
        opt.state[p]["exp_avg"].zero_()
        opt.state[p]["exp_avg_sq"].zero_()
        opt.state[p]["step"].fill_(100_000)
        reference.slot(p).step = 100_000
    reference.train(range(3))
    reference.check()


def test_zero_learning_rate_moves_moments_but_not_weights(device, dtype):
    params = make_params(dtype, device)
    before = [p.detach().clone() for p in params]
    _, reference = with_reference(params, lr=0.0, weight_decay=0.1)
    reference.train(range(3))
    reference.check()
    assert all(map(same_bits, params, before))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_grad_multiplier_acts_before_the_norm_and_the_clip(device, dtype, max_grad_norm):
    params = make_params(dtype, device)
    _, reference = with_reference(params, max_grad_norm=max_grad_norm)
    for seed, multiplier in enumerate([1 / 3, 1e-3, 7.0, 1.0]):
        set_grads(params, seed)
        reference.step_both(grad_multiplier=multiplier)
    reference.check()


def test_step_never_writes_gradients(device):
    params = mixed_params(device)
    opt = adamw(params, max_grad_norm=0.1, loss_scale=8.0)
    set_grads(params, 0)
    grads = [p.grad for p in params]
    before = [g.clone() for g in grads]
    step(opt)
    assert all(p.grad is g for p, g in zip(params, grads, strict=True))
    assert all(map(same_bits, grads, before))


def test_speed_hints_from_torch_change_no_bit(device):
    plain = adamw(mixed_params(device))
    train(plain, range(2))
    for hint in ("foreach", "fused", "capturable"):
        hinted = adamw(mixed_params(device), **{hint: True})
        train(hinted, range(2))
        assert not differences(snapshot(hinted), snapshot(plain))


def test_a_model_trains_with_the_default_loss_scale(device, dtype):
    model = make_model(dtype, device)
    opt = halfstep.AdamW(model, lr=2e-2, max_grad_norm=1.0)
    first = model_loss(model).item()
    for _ in range(100):
        opt.backward(model_loss(model))
        opt.step()
        opt.zero_grad()
    assert model_loss(model).item() < first / 50

"""The loss scale inside the optimizer."""

import pytest
import torch

import halfstep
from halfstep import DynamicLossScale
from helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    NAN,
    adamw,
    close_to,
    differences,
    drain_reports,
    every_trace,
    exact_norm,
    make_model,
    make_param,
    make_params,
    mixed_params,
    model_loss,
    set_grads,
    snapshot,
    step,
    train,
    with_reference,
)


@every_trace
def test_optimizer_follows_the_recorded_trace_bit_for_bit(device, trace):
    p = make_param((3,), FP16, device)
    scale = DynamicLossScale(trace["policy"], **trace["settings"])
    opt = adamw([p], loss_scale=scale, max_skipped_steps=None)
    carried = trace["settings"]["init_scale"]
    for overflow, expected in zip(trace["overflow"], trace["scale_after"], strict=True):
        p.grad = torch.full_like(p, INF if overflow == "1" else 1.0)
        report = step(opt)
        assert report.skipped == (overflow == "1")
        assert (report.loss_scale, report.next_loss_scale) == (carried, expected)
        assert opt.loss_scale == scale.scale == expected
        carried = expected
    assert opt.state[p]["step"].item() == trace["overflow"].count("0")
    if "raises_at" in trace:
        p.grad.fill_(INF)
        with pytest.raises(halfstep.NonFiniteError, match=r"param_groups\[0\]\[0\]"):
            step(opt)
            drain_reports(opt)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_power_of_two_scales_give_the_same_bits(device, max_grad_norm):
    runs = []
    for loss_scale in (1.0, 2.0**8, 2.0**12, DynamicLossScale(init_scale=2.0, growth_interval=1)):
        opt = adamw(make_params(FP16, device), max_grad_norm=max_grad_norm, loss_scale=loss_scale)
        norms = []
        for seed in range(10):
            train(opt, [seed])
            norms.append(opt.report.grad_norm)
        runs.append((norms, snapshot(opt)))
    for norms, state in runs[1:]:
        assert norms == runs[0][0]
        assert not differences(state, runs[0][1])


@pytest.mark.parametrize("policy", ["torch", "deepspeed_fp16", "deepspeed", "megatron", "internlm"])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_the_step_on_which_the_scale_grows_is_unscaled_by_the_old_one(
    device, policy, max_grad_norm
):
    scale = DynamicLossScale(policy, init_scale=8.0, growth_interval=2)
    opt, reference = with_reference(
        make_params(FP16, device), loss_scale=scale, max_grad_norm=max_grad_norm
    )
    reference.train(range(5))
    assert opt.loss_scale == 32.0
    reference.check()


def test_the_automatic_scale_is_dynamic_only_with_an_fp16_parameter(device, dtype):
    opt = halfstep.AdamW(make_params(BF16, device) + make_params(dtype, device))
    assert isinstance(opt.loss_scale, float)
    assert opt.loss_scale == (65536.0 if dtype == FP16 else 1.0)
    train(opt, [0], overflow_at={0})
    assert opt.loss_scale == (32768.0 if dtype == FP16 else 1.0)


def test_the_automatic_scale_notices_a_model_cast_to_fp16_before_the_first_backward(device):
    model = make_model(FP32, device)
    opt = halfstep.AdamW(model)
    model.half()
    assert opt.scale_loss(torch.ones((), device=device)).item() == 65536.0


def test_the_automatic_scale_notices_an_fp16_group_added_later(device):
    opt = halfstep.AdamW(make_params(FP32, device))
    opt.add_param_group({"params": make_params(FP16, device)})
    assert opt.scale_loss(torch.ones((), device=device)).item() == 65536.0


@pytest.mark.parametrize(
    ("setting", "start", "after_overflow"),
    [(None, 1.0, 1.0), (128, 128.0, 128.0), (0.5, 0.5, 0.5), ("dynamic", 65536.0, 32768.0)],
)
def test_only_a_dynamic_scale_moves_on_overflow(device, dtype, setting, start, after_overflow):
    opt = adamw(make_params(dtype, device), loss_scale=setting)
    assert opt.loss_scale == start
    train(opt, [0], overflow_at={0})
    assert opt.loss_scale == after_overflow


def test_a_16_bit_loss_is_scaled_in_fp32(device, half):
    opt = adamw(make_params(half, device), loss_scale=65537.0)
    scaled = opt.scale_loss(torch.tensor(3.0, dtype=half, device=device))
    assert (scaled.dtype, scaled.item()) == (FP32, 3 * 65537.0)


def test_an_fp64_loss_keeps_its_digits(device):
    opt = adamw(make_params(FP32, device), loss_scale=4.0)
    loss = torch.tensor(1 + 2.0**-40, dtype=torch.float64, device=device)
    assert opt.scale_loss(loss).item() == 4 + 2.0**-38


def test_a_scale_rescues_gradients_that_fp16_would_lose(device):
    norms = []
    for loss_scale in (None, 2.0**16):
        p = make_param((16,), FP16, device)
        opt = adamw([p], loss_scale=loss_scale)
        opt.backward(p.float().sum() * 2.0**-30)
        opt.step()
        norms.append(opt.report.grad_norm)
    assert norms == [0.0, 4 * 2.0**-30]


def test_micro_batches_accumulate_under_one_scale(device):
    p = make_param((4,), FP16, device)
    opt = adamw([p], loss_scale=DynamicLossScale(init_scale=64.0, growth_interval=1))
    for _ in range(3):
        opt.backward(p.sum())
    assert p.grad.tolist() == [3.0] * 4
    opt.step()
    assert opt.report.grad_norm == 6.0


def test_backward_can_retain_the_graph(device):
    p = make_param((4,), FP32, device)
    opt = adamw([p], loss_scale=4.0)
    loss = (p * p).sum()
    opt.backward(loss, retain_graph=True)
    opt.backward(loss)
    assert torch.equal(p.grad, 4 * p)
    with pytest.raises(RuntimeError, match="second time"):
        opt.backward(loss)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_backward_can_create_a_graph_and_step_takes_its_gradients(device):
    p = make_param((4,), FP32, device)
    opt = adamw([p], loss_scale=4.0)
    opt.backward((p * p).sum(), create_graph=True)
    (second,) = torch.autograd.grad(p.grad.sum(), p)
    assert second.tolist() == [2.0] * 4
    expected = exact_norm([2 * p.detach()])
    opt.step()
    assert opt.report.grad_norm == close_to(expected)


@pytest.mark.parametrize("loss_scale", ["auto", "dynamic", 128.0])
def test_plain_backward_under_a_scale_is_refused(device, loss_scale):
    model = make_model(FP16, device)
    opt = adamw(model, loss_scale=loss_scale)
    for _ in range(2):  # On the first step, and after a proper one.
        model_loss(model).backward()
        before, scale = snapshot(opt), opt.loss_scale
        with pytest.raises(halfstep.StepError, match="backward"):
            opt.step()
        assert not differences(snapshot(opt), before)
        assert opt.loss_scale == scale
        opt.zero_grad()
        opt.backward(model_loss(model))
        opt.step()
        opt.zero_grad()


def test_plain_backward_is_refused_even_while_a_dynamic_scale_is_one(device):
    model = make_model(FP16, device)
    opt = adamw(model, loss_scale=DynamicLossScale(init_scale=1.0))
    model_loss(model).backward()
    with pytest.raises(halfstep.StepError):
        opt.step()


@pytest.mark.parametrize("loss_scale", [None, 1.0, "auto"])
def test_plain_backward_is_fine_without_a_scale(device, loss_scale):
    model = make_model(BF16, device)
    opt = adamw(model, loss_scale=loss_scale)
    model_loss(model).backward()
    opt.step()
    assert opt.report.grad_norm == close_to(exact_norm(p.grad for p in model.parameters()))


def test_a_step_refused_for_another_reason_can_be_retried_without_a_new_backward(device):
    model = make_model(FP16, device)
    opt = adamw(model, loss_scale=8.0)
    opt.backward(model_loss(model))
    opt.param_groups[0]["lr"] = -1.0
    with pytest.raises(halfstep.ArgumentError):
        opt.step()
    opt.set_lr(0.1)
    opt.step()
    assert (opt.report.step, opt.report.skipped) == (1, False)


def test_an_override_freezes_the_policy_until_it_is_lifted(device):
    scale = DynamicLossScale(init_scale=16.0, growth_interval=2)
    opt, reference = with_reference(make_params(FP16, device), loss_scale=scale)
    reference.train([0])
    opt.override_loss_scale(128.0)
    reference.train(range(1, 5))
    train(opt, [5], overflow_at={5})
    assert opt.loss_scale == opt.report.loss_scale == opt.report.next_loss_scale == 128.0

    opt.override_loss_scale(None)
    assert opt.loss_scale == 16.0
    reference.train([6])  # The second clean step that the policy has seen.
    assert opt.loss_scale == 32.0
    reference.check()


@pytest.mark.parametrize("loss_scale", [8.0, DynamicLossScale(init_scale=8.0)], ids=type)
def test_an_override_between_backward_and_step_waits_for_that_step(device, loss_scale):
    p = make_param((4,), FP16, device)
    opt = adamw([p], loss_scale=loss_scale)
    for override, carried, following in [(64.0, 8.0, 64.0), (None, 64.0, 8.0)]:
        opt.zero_grad()
        opt.backward(p.sum())
        opt.override_loss_scale(override)
        opt.backward(p.sum())
        opt.step()
        assert (opt.report.grad_norm, opt.report.loss_scale) == (4.0, carried)
        assert opt.loss_scale == following


def test_an_override_gives_a_scale_to_an_optimizer_that_had_none(device):
    params = make_params(BF16, device)
    opt, reference = with_reference(params)
    opt.override_loss_scale(32.0)
    set_grads(params, 0, 32.0)
    with pytest.raises(halfstep.StepError):
        opt.step()
    assert reference.step_both().loss_scale == 32.0
    reference.check()


@pytest.mark.parametrize("value", [0.0, -2.0, INF, NAN])
def test_a_bad_override_is_refused(device, value):
    opt = adamw(make_params(FP16, device), loss_scale=8.0)
    with pytest.raises(halfstep.ArgumentError, match="scale"):
        opt.override_loss_scale(value)
    assert opt.loss_scale == 8.0


def test_a_scale_that_has_already_run_hands_its_counters_to_the_optimizer(device):
    scale = DynamicLossScale(init_scale=16.0, growth_interval=3)
    for overflow in (True, False, False):
        scale.update(overflow)
    opt = adamw(make_params(FP16, device), loss_scale=scale)
    train(opt, [0])
    assert (opt.report.loss_scale, opt.loss_scale, scale.scale) == (8.0, 16.0, 16.0)


def scaler_run(opt, model, scaler, unscale_first):
    for seed in range(6):
        opt.zero_grad()
        scaler.scale(model_loss(model, seed) * (INF if seed == 2 else 1.0)).backward()
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()


@pytest.mark.parametrize("unscale_first", [False, True])
def test_torchs_grad_scaler_on_fp32_weights_gives_the_same_bits(device, unscale_first):
    settings = {"init_scale": 256.0, "growth_interval": 2}
    model, twin = make_model(FP32, device), make_model(FP32, device)
    outside = adamw(model, max_grad_norm=0.5, loss_scale="auto")
    scaler = torch.amp.GradScaler(device.type, **settings)
    scaler_run(outside, model, scaler, unscale_first)

    inside = adamw(twin, max_grad_norm=0.5, loss_scale=DynamicLossScale(**settings))
    for seed in range(6):
        inside.zero_grad()
        inside.backward(model_loss(twin, seed) * (INF if seed == 2 else 1.0))
        inside.step()
    assert scaler.get_scale() == inside.loss_scale == 512.0
    assert outside.report.grad_norm == inside.report.grad_norm
    assert not differences(snapshot(outside), snapshot(inside))


def test_one_scale_covers_all_dtypes(device):
    _, reference = with_reference(mixed_params(device), loss_scale=1024.0, max_grad_norm=1.0)
    reference.train(range(3))
    reference.check()

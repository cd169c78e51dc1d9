"""accumulate_in_fp32, a GradScaler and torch.compile, in one process."""

import gc
import pickle

import pytest
import torch
from torch import nn, optim

import halfstep
from halfstep import StepError
from helpers import (
    BF16,
    FP16,
    FP32,
    close_to,
    exact_norm,
    make_model,
    make_param,
    model_loss,
    noise,
)
from wrapping import ByHand, Matrices, assert_same, whole

KINDS = ("fused", "wrapped")


def sgd(kind, model, **options):
    """At a learning rate of 1 with momentum, its first buffer is the gradient that it used."""
    if kind == "fused":
        return halfstep.SGD(model, lr=1.0, momentum=0.5, **options)
    return halfstep.wrap(
        optim.SGD(model.parameters(), lr=1.0, momentum=0.5), model=model, **options
    )


def used(opt, model):
    return [opt.state[p]["momentum_buffer"].cpu() for p in model.parameters()]


def micro_batches(model, count):
    dtype = model.w[0].dtype
    return [
        [noise(p.shape, 10 * batch + i).to(dtype) for i, p in enumerate(model.w)]
        for batch in range(count)
    ]


def fp32_sums(batches):
    return [sum(g.float() for g in column) for column in zip(*batches, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_64_micro_batches_give_the_fp32_sum(kind, half, device):
    model = Matrices(half).to(device)
    opt = sgd(kind, model, accumulate_in_fp32=True, loss_scale=4)
    batches = micro_batches(model, 64)
    for batch in batches:
        opt.backward(model(batch))
        assert all(p.main_grad.dtype == FP32 for p in model.w)
    expected = [total / 64 for total in fp32_sums(batches)]
    assert opt.grad_norms()["w.1"] == close_to(64 * exact_norm(expected[1:2]))
    opt.step(grad_multiplier=1 / 64)
    assert opt.report.grad_norm == close_to(exact_norm(expected))
    assert_same(used(opt, model), expected)
    assert not torch.equal(sum(batch[1] for batch in batches).float() / 64, expected[1])


def test_a_step_a_skip_and_zero_grad_each_end_the_sums():
    model = Matrices()
    opt = sgd("fused", model, accumulate_in_fp32=True)
    first, second = micro_batches(model, 2)
    endings = [
        (1, lambda: (opt.step(), model.zero_grad())),
        (torch.nan, opt.step),
        (torch.nan, opt.zero_grad),
        (torch.nan, lambda: opt.zero_grad(set_to_none=False)),
    ]
    for factor, end in endings:
        (model(first) * factor).backward()
        end()
        model(second).backward()
        opt.step()
        assert opt.report.grad_norm == close_to(exact_norm(second))


def test_unused_thawed_added_and_float32_parameters():
    model = Matrices()
    model.w[1].requires_grad_(False)
    model.w[2] = make_param((5, 1), FP32, "cpu")
    opt = halfstep.SGD(list(model.w)[:4], lr=1.0, momentum=0.5, accumulate_in_fp32=True)
    opt.add_param_group({"params": [model.w[4]]})
    model.w[1].requires_grad_(True)
    batches = micro_batches(model, 9)
    for number, batch in enumerate(batches):
        model([None, *batch[1:3], batch[3] if number < 4 else None, batch[4]]).backward()
    opt.step()
    assert model.w[0] not in opt.state
    expected = [*fp32_sums(batches)[1:3], fp32_sums(batches[:4])[3], fp32_sums(batches)[4]]
    assert_same(used(opt, model.w[1:]), expected)


def test_halfsteps_clip_grad_norm_clips_the_sums():
    model = Matrices()
    opt = sgd("fused", model, accumulate_in_fp32=True)
    batches = micro_batches(model, 3)
    for batch in batches:
        model(batch).backward()
    assert halfstep.clip_grad_norm_(model, 1.0).item() == close_to(exact_norm(fp32_sums(batches)))
    opt.step()
    assert exact_norm(used(opt, model)) == close_to(1.0, 1e-6)


@pytest.mark.parametrize("heir", ["none", "plain", "summing", "by_group", "pickled"])
def test_the_sums_and_hooks_do_not_outlast_their_optimizer(heir):
    model = Matrices()
    old = sgd("fused", model, accumulate_in_fp32=True)
    left_over, *batches = micro_batches(model, 4)
    model(left_over).backward()
    if heir == "none":
        del old
        gc.collect()
        assert_same([p.grad for p in model.w], left_over)
        model.zero_grad()
        model(batches[0]).backward()
        assert_same([p.grad for p in model.w], batches[0])
        assert not any(hasattr(p, "main_grad") for p in model.w)
        return
    if heir == "pickled":
        model, opt = pickle.loads(pickle.dumps((model, old)))
    elif heir == "by_group":
        opt = halfstep.SGD([model.w[0]], lr=1.0, momentum=0.5, accumulate_in_fp32=True)
        opt.add_param_group({"params": list(model.w)[1:]})
    else:
        opt = sgd("fused", model, accumulate_in_fp32=heir == "summing")
    if heir == "plain":
        assert_same([p.grad for p in model.w], left_over)
        model.zero_grad()
        batches = batches[:1]
    for batch in batches:
        model(batch).backward()
        old = None
        gc.collect(0)
    opt.step()
    # As in torch, a gradient outlasts its optimizer, and is no part of a pickle.
    kept = [left_over] if heir in ("summing", "by_group") else []
    assert_same(used(opt, model), fp32_sums([*kept, *batches]))


# GradScaler


def scaler_for(device):
    return torch.amp.GradScaler(torch.device(device).type, init_scale=64, growth_interval=2)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_under_autocast_gives_what_it_gives_with_torch(unscales, device):
    models = [make_model(FP32, device) for _ in range(2)]
    inner = [optim.RMSprop(model.parameters(), lr=1e-3) for model in models]
    optimizers = [halfstep.wrap(inner[0]), inner[1]]
    runs = [(*pair, scaler_for(device)) for pair in zip(models, optimizers, strict=True)]
    scales = []
    for seed in range(6):
        for model, opt, scaler in runs:
            with torch.autocast(device.type, FP16):
                loss = model_loss(model, seed) * (1e6 if seed == 2 else 1)
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(opt)
                nn.utils.clip_grad_value_(model.parameters(), 0.1)  # It hides an infinity.
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
        assert runs[0][1].report.skipped == (seed == 2)
        assert_same(*([model.state_dict(), scaler.state_dict()] for model, _, scaler in runs))
        scales.append(runs[0][2].get_scale())
    assert scales == [64, 128, 64, 64, 128, 128]
    assert_same(*([*opt.state.values()] for opt in inner))


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_grad_scaler_on_fp16_weights(kind, accumulates, device):
    model, scaler = Matrices(FP16).to(device), scaler_for(device)
    hand = ByHand(model.w, lambda ps: optim.SGD(ps, lr=1.0, momentum=0.5), max_grad_norm=1.0)
    opt = sgd(kind, model, max_grad_norm=1.0, accumulate_in_fp32=accumulates)
    for seed, scale in enumerate([64, 64, 128, 64, 64, 128]):
        gradients = model.gradients(seed)
        for factor in (1e4 if seed == 2 else 1, 3):
            scaler.scale(model(gradients) * factor).backward()
        scaler.step(opt, grad_multiplier=0.25)
        scaler.update()
        opt.zero_grad()
        assert (opt.report.skipped, opt.report.loss_scale) == (seed == 2, scale)
        if seed != 2:
            assert opt.report.grad_norm == close_to(hand.step(gradients))
    assert_same([*map(opt.master, model.w)], hand.masters)


def test_what_a_grad_scaler_cannot_do_is_refused():
    model, scaler = Matrices(BF16), scaler_for("cpu")
    model.w[0].main_grad = torch.ones_like(model.w[0], dtype=FP32)
    opt = sgd("fused", model)
    before = whole(model, opt)
    scaler.scale(model(model.gradients(0))).backward()
    scaler.unscale_(opt)
    with pytest.raises(StepError, match="unscale_ does not reach"):
        scaler.step(opt)
    assert_same(whole(model, opt), before)

    model, scaler = Matrices(FP16), scaler_for("cpu")
    opt = sgd("wrapped", model, loss_scale=2)
    opt.backward(scaler.scale(model(model.gradients(0))))
    with pytest.raises(StepError, match="one of the two"):
        scaler.step(opt)
    assert not hasattr(opt, "grad_scale")


# torch.compile


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compiling_changes_nothing(compiled, kind):
    torch.compiler.reset()
    runs = []
    for compiles in (False, True):
        model = make_model(FP16, "cpu")
        seen = (
            torch.compile(model, backend="aot_eager") if compiles and compiled == "model" else model
        )
        scale = halfstep.DynamicLossScale(init_scale=8, growth_interval=1)
        opt = sgd(kind, seen, max_grad_norm=0.1, accumulate_in_fp32=True, loss_scale=scale)

        def step(inputs, seen=seen, opt=opt):
            opt.backward(seen(inputs).float().square().mean())
            opt.scale_loss(seen(inputs * 2).float().mean()).backward()
            opt.step(grad_multiplier=0.5)
            opt.zero_grad()

        run = torch.compile(step, backend="eager") if compiles and compiled == "step" else step
        for seed in range(3):
            run(noise((4, 6), seed).half() * (torch.inf if seed == 1 else 1))
            assert opt.report.skipped == (seed == 1)
            assert all(bad.name[0].isdigit() for bad in opt.report.non_finite)
        runs.append(whole(model, opt))
    assert_same(*runs)


def test_a_model_with_used_up_sums_moves_to_a_numbered_cpu():
    model = torch.nn.Linear(4, 4, device="cpu").bfloat16()
    opt = halfstep.SGD(model, lr=0.5, accumulate_in_fp32=True)
    start = model.bias.detach().float()
    for _ in range(2):
        opt.backward(model(torch.ones(4, dtype=torch.bfloat16, device="cpu")).sum())
        opt.step()
        model.to("cpu:0")
        assert model.bias.grad.device == model.bias.device
    assert torch.equal(opt.master(model.bias), start - 1)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_clip_of_assigned_copies_counts_as_a_clip(foreach):
    model = torch.nn.Linear(4, 4, device="cpu").bfloat16()
    opt = halfstep.SGD(model, lr=1.0, accumulate_in_fp32=True)
    start = model.bias.detach().float()
    opt.backward(model(torch.full((4,), 2.0, dtype=torch.bfloat16, device="cpu")).sum())
    for param in model.parameters():
        param.grad = param.grad.clone()  # Module.to does so with a DTensor's gradient.
    norm = (16 * 2.0**2 + 4) ** 0.5
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
    clipped = torch.full((4,), 1 / norm, device="cpu")
    torch.testing.assert_close(model.bias.grad.float(), clipped)
    assert torch.equal(model.bias.grad.view(torch.int16), clipped.bfloat16().view(torch.int16))
    opt.step()
    assert opt.report.grad_norm == pytest.approx(norm, rel=1e-6)
    torch.testing.assert_close(opt.master(model.bias), start - clipped)

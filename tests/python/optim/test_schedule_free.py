"""Schedule-free AdamW beside its equations in float64, and its two modes."""

import pytest
import torch
from torch import nn

import halfstep
import helpers
from halfstep import ArgumentError, ScheduleFreeAdamW, StepError
from helpers import (
    BF16,
    FP32,
    INF,
    assert_within,
    differences,
    make_params,
    rounded,
    same_bits,
    set_grads,
    snapshot,
    step,
    through_a_file,
    train,
    wide,
)

SETTINGS = {"lr": 0.05, "betas": (0.8, 0.6), "eps": 1e-2, "weight_decay": 0.1, "warmup_steps": 3}


def start(dtype, device, seed=0, **options):
    model = nn.ParameterList(make_params(dtype, device))
    for p in model:
        p.data += seed
    usual = SETTINGS | {"loss_scale": None, "offload": helpers.OFFLOAD}
    opt = ScheduleFreeAdamW(model, **usual | options)
    opt.train()
    return model, opt


def test_it_follows_the_papers_equations_and_a_skipped_step_does_not_count(device, dtype):
    model, opt = start(dtype, device, r=0.5, max_grad_norm=30.0)
    p = model[2]
    x = z = wide(p)
    v = largest = total = t = 0
    for seed in range(7):
        opt.set_lr(0.05 if seed < 5 else 0.01)
        set_grads(model, seed)
        if seed == 1:
            model[0].grad[0] = INF
        if (report := step(opt)).skipped:
            continue
        t, g, y = t + 1, wide(p.grad) * report.clip_coef, 0.8 * x + 0.2 * z
        lr = opt.get_lr() * min(1, t / 3)
        largest = max(largest, lr)
        total += (weight := t**0.5 * largest**2)
        v = 0.6 * v + 0.4 * g**2
        z = z - lr * (g / ((v / (1 - 0.6**t)).sqrt() + 1e-2) + 0.1 * y)
        x = x + weight / total * (z - x)
    group = opt.param_groups[0]
    assert (group["k"], group["scheduled_lr"]) == (6, 0.01)
    assert group["weight_sum"] == pytest.approx(total, rel=1e-11)
    # The powers in c are good to 1e-12.
    bound = max(16 * torch.finfo(opt.master(p).dtype).eps, 1e-12) * x.abs().max()
    assert_within(opt.master(p), 0.8 * x + 0.2 * z, bound)
    opt.eval()
    assert_within(opt.master(p), x, bound)
    assert same_bits(p, rounded(opt.master(p), dtype))


def test_evaluating_loses_no_bit_and_keeps_no_memory(device, dtype):
    (_, opt), (_, unbroken) = start(dtype, device), start(dtype, device)
    for seed in range(3):
        train(unbroken, [seed])
        train(opt, [seed])
        opt.eval()
        opt.eval()
        with pytest.raises(StepError, match=r"train\(\)"):
            opt.step()
        opt.train()
    assert differences(snapshot(opt), snapshot(unbroken)) == []
    assert opt.memory()["moments"] == unbroken.memory()["moments"]


def test_a_weight_that_is_edited_in_eval_mode_is_the_new_average(device):
    model, opt = start(FP32, device)
    train(opt, range(3))
    y = model[1].detach().clone()
    opt.eval()
    model[1].data[0] = 5
    opt.train()
    assert same_bits(model[1][1:], y[1:])
    torch.testing.assert_close(model[1][0], 4 + 0.2 * opt.state[model[1]]["z"][0].to(device))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_run_that_was_saved_in_either_mode_resumes_bit_for_bit(device, half, mode, tmp_path):
    (model, opt), *resumed = [start(half, device, seed) for seed in range(3)]
    unbroken = start(half, device)[1]
    train(unbroken, range(5))
    train(opt, range(3))
    getattr(opt, mode)()
    halfstep.save(tmp_path, opt, model)
    train(resumed[0][1], [9])
    resumed[0][1].eval()
    halfstep.load(tmp_path, resumed[0][1], resumed[0][0])
    resumed[1][1].load_state_dict(through_a_file(opt.state_dict()))
    resumed[1][0].load_state_dict(model.state_dict())
    for _, other in resumed:
        assert other.param_groups[0]["train_mode"] == (mode == "train")
        other.train()
        train(other, range(3, 5))
        assert differences(snapshot(other), snapshot(unbroken)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moments": "8bit"}, "exact format"),
        ({"betas": (0, 0.9)}, r"betas\[0\]"),
        ({"r": -1}, "r "),
    ],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        start(BF16, "cpu", **options)


def test_another_class_cannot_have_the_rule():
    with pytest.raises(ArgumentError, match="ScheduleFreeAdamW"):
        halfstep.AdamW([{"params": make_params(BF16, "cpu"), "rule": "schedule_free"}])


class WithModes(torch.optim.SGD):
    def train(self):
        self.mode = "train"

    def eval(self):
        self.mode = "eval"


def test_wrap_refuses_modes_that_would_miss_the_masters_and_passes_others_on():
    with pytest.raises(ArgumentError, match="miss the float32 masters"):
        halfstep.wrap(WithModes(make_params(BF16, "cpu")))
    opt = halfstep.wrap(inner := WithModes(make_params(FP32, "cpu")))
    opt.eval()
    assert inner.mode == "eval"
    assert not hasattr(halfstep.wrap(torch.optim.SGD(make_params(FP32, "cpu"))), "train")

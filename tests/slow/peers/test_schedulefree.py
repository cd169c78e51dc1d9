"""ScheduleFreeAdamW follows the schedulefree package, which runs in float64."""

import inspect

import pytest
import schedulefree
import torch

import halfstep
from helpers import DTYPES, FP32, assert_within, make_params, set_grads, step, wide

SETTINGS = [
    {},
    {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "warmup_steps": 5},
    {"r": 1.5, "weight_lr_power": 1.0},
]


def assert_alike(ours, params, twins):
    for p, twin in zip(params, twins, strict=True):
        master = ours.master(p)
        bound = max(32 * torch.finfo(master.dtype).eps, 1e-12) * twin.abs().max().item()
        assert_within(master, wide(twin), bound)


def both_step(ours, params, theirs, twins, seeds):
    ours.train()
    theirs.train()
    for seed in seeds:
        set_grads(params, seed)
        for p, twin in zip(params, twins, strict=True):
            twin.grad = p.grad.to(twin.dtype, copy=True)
        step(ours)
        theirs.step()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_both_modes_agree_to_rounding(dtype, settings):
    params = make_params(dtype, "cpu")
    twins = [torch.nn.Parameter(wide(p)) for p in params]
    ours = halfstep.ScheduleFreeAdamW(params, loss_scale=None, **settings)
    theirs = schedulefree.AdamWScheduleFree(twins, **settings)
    both_step(ours, params, theirs, twins, range(20))
    assert_alike(ours, params, twins)
    ours.eval()
    theirs.eval()
    assert_alike(ours, params, twins)
    for key in ("k", "lr_max", "weight_sum", "scheduled_lr", "train_mode"):
        assert ours.param_groups[0][key] == pytest.approx(theirs.param_groups[0][key], rel=1e-10)


@pytest.mark.parametrize("steps", [0, 3])
def test_the_packages_state_dict_loads_from_eval_mode(steps):
    twins = make_params(FP32, "cpu")
    theirs = schedulefree.AdamWScheduleFree(twins, **SETTINGS[1])
    theirs.train()
    for seed in range(steps):
        set_grads(twins, seed)
        theirs.step()
    theirs.eval()
    params = [torch.nn.Parameter(twin.detach().clone()) for twin in twins]
    ours = halfstep.ScheduleFreeAdamW(params)
    ours.load_state_dict(theirs.state_dict())
    both_step(ours, params, theirs, twins, range(3, 6))
    assert_alike(ours, params, twins)


def test_the_arguments_are_the_packages():
    ours = inspect.signature(halfstep.ScheduleFreeAdamW).parameters
    theirs = inspect.signature(schedulefree.AdamWScheduleFree).parameters
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(ours[k].default == theirs[k].default for k in theirs.keys() - {"foreach"})

"""halfstep's AdEMAMix follows pytorch-optimizer's, which runs in float64."""

import inspect

import pytest
import pytorch_optimizer
import torch

import halfstep
from halfstep.optim.keywords import DEFAULTS
from helpers import DTYPES, FP64, assert_within, make_params, set_grads, step, wide

SETTINGS = [
    {},
    {"betas": (0.8, 0.9, 0.99), "alpha": 8.0, "eps": 1e-2, "weight_decay": 0.1, "maximize": True},
    {"t_alpha_beta3": 12, "weight_decay": 0.1},
]
STEPS = 20


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_masters_and_moments_agree_to_rounding(dtype, settings):
    params = make_params(dtype, "cpu")
    twins = [torch.nn.Parameter(wide(p).clone()) for p in params]
    ours = halfstep.AdEMAMix(params, lr=1e-2, loss_scale=None, max_grad_norm=30.0, **settings)
    theirs = pytorch_optimizer.AdEMAMix(twins, lr=1e-2, weight_decouple=True, **settings)
    for seed in range(STEPS):
        set_grads(params, seed)
        for p, twin in zip(params, twins, strict=True):
            twin.grad = wide(p.grad).clone()
        torch.nn.utils.clip_grad_norm_(twins, 30.0)
        theirs.step()
        assert step(ours).clip_coef < 1
    eps = torch.finfo(FP64 if dtype == FP64 else torch.float32).eps
    for p, twin in zip(params, twins, strict=True):
        found = {"weight": ours.master(p), **ours.moments(p)}
        expected = {"weight": twin.detach(), **theirs.state[twin]}
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            # The warm-up's 1 - beta3 is near 1e-4, and so loses four digits of a float64.
            slack = 1e4 if dtype == FP64 and "t_alpha_beta3" in settings else 1
            assert_within(found[key], value, slack * STEPS * eps * value.abs().max())


def test_the_arguments_have_its_defaults():
    ours, theirs = (inspect.signature(m.AdEMAMix).parameters for m in (halfstep, pytorch_optimizer))
    for name in ours.keys() - {"params", *DEFAULTS}:
        assert ours[name].default == theirs[name].default

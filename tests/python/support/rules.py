"""What the tests of the update rules share: each formula's settings, and their equations."""

import math

import pytest
import torch

import halfstep
import helpers
from helpers import exact_norm, noise, params_of, wide

# A large eps, so that Adam does not hide a gradient of the wrong scale.
_ADAM = {"betas": (0.8, 0.6), "eps": 1e-2, "weight_decay": 0.1}
RULES = {
    "adamw": ("AdamW", _ADAM),
    "adamw_amsgrad": ("AdamW", _ADAM | {"amsgrad": True}),
    "adam": ("Adam", _ADAM),
    "adam_amsgrad": ("Adam", _ADAM | {"amsgrad": True, "maximize": True}),
    "sgd": ("SGD", {"weight_decay": 0.1, "maximize": True}),
    "sgd_dampened": ("SGD", {"momentum": 0.9, "dampening": 0.25}),
    "sgd_nesterov": ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "lion": ("Lion", {"weight_decay": 0.1}),
    "lion_maximize": ("Lion", {"betas": (0.5, 0.75), "maximize": True}),
    "ademamix": ("AdEMAMix", _ADAM | {"betas": (0.5, 0.6, 0.95), "alpha": 2, "t_alpha_beta3": 3.5}),
}
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "exp_avg_slow")

every_rule = pytest.mark.parametrize("rule", RULES)
torchs_rules = pytest.mark.parametrize(
    "rule", [r for r in RULES if hasattr(torch.optim, RULES[r][0])]
)


def ours(rule, params, **options):
    kind, settings = RULES[rule]
    usual = {"lr": 1e-2, "loss_scale": None, "offload": helpers.OFFLOAD}
    return getattr(halfstep, kind)(params, **usual | settings | options)


def three_rules(params, **options):
    """AdamW, SGD and Lion in one optimizer."""
    params = list(params)
    groups = [
        {"params": params[0::3]},
        {"params": params[1::3], "rule": "sgd", "momentum": 0.9, "nesterov": True},
        {"params": params[2::3], "rule": "lion", "lr": 1e-3},
    ]
    return ours("adamw", groups, **options)


def torchs(rule, params, **options):
    kind, settings = RULES[rule]
    return getattr(torch.optim, kind)(params, **{"lr": 1e-2} | settings | options)


def complex_noise(shape, seed, dtype=torch.complex64):
    return torch.view_as_complex(noise((*shape, 2), seed)).to(dtype)


def _adam(w, g, state, group):
    (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
    if group["decoupled_weight_decay"]:
        w = w - lr * decay * w
    else:
        g = g + decay * w
    t = state["step"] = state.get("step", 0) + 1
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g**2
    if group["amsgrad"]:
        v = state["max_exp_avg_sq"] = v.clamp(min=state.get("max_exp_avg_sq", 0))
    return w - lr * m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])


def _sgd(w, g, state, group):
    g = g + group["weight_decay"] * w
    if momentum := group["momentum"]:
        old = state.get("momentum_buffer")
        new = g if old is None else momentum * old + (1 - group["dampening"]) * g
        state["momentum_buffer"] = new
        g = g + momentum * new if group["nesterov"] else new
    return w - group["lr"] * g


def _lion(w, g, state, group):
    (beta1, beta2), m = group["betas"], state.get("exp_avg", 0)
    state["exp_avg"] = beta2 * m + (1 - beta2) * g
    return w - group["lr"] * ((beta1 * m + (1 - beta1) * g).sign() + group["weight_decay"] * w)


def _ademamix(w, g, state, group):
    (beta1, beta2, beta3), alpha = group["betas"], group["alpha"]
    t = state["step"] = state.get("step", 0) + 1
    if group["t_alpha_beta3"] and (part := t / group["t_alpha_beta3"]) < 1:
        alpha *= part
        beta3 = min(beta3, math.exp(1 / ((1 - part) / math.log(beta1) + part / math.log(beta3))))
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g**2
    s = state["exp_avg_slow"] = beta3 * state.get("exp_avg_slow", 0) + (1 - beta3) * g
    update = (m / (1 - beta1**t) + alpha * s) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
    return w - group["lr"] * (update + group["weight_decay"] * w)


UPDATES = {"adam": _adam, "adamw": _adam, "sgd": _sgd, "lion": _lion, "ademamix": _ademamix}


class Equations:
    """The rules in float64. It reads the optimizer's settings and gradients, and nothing else."""

    def __init__(self, opt):
        self.opt = opt
        self.weights = {p: wide(p) for p in params_of(opt)}
        self.state = {p: {} for p in params_of(opt)}

    def train(self, seeds):
        opt = self.opt
        for seed in seeds:
            helpers.set_grads(params_of(opt), seed, opt.loss_scale)
            grads = {p: wide(p.grad) / opt.loss_scale for p in params_of(opt)}
            norm = exact_norm(grads.values())
            clip = min(1, (opt.max_grad_norm or helpers.INF) / (norm + 1e-6))
            for group in opt.param_groups:
                update = UPDATES[group.get("rule", type(opt).__name__.lower())]
                for p in group["params"]:
                    g = grads[p] * (-clip if group["maximize"] else clip)
                    self.weights[p] = update(self.weights[p], g, self.state[p], group)
            assert helpers.step(opt).grad_norm == helpers.close_to(norm)

    def check(self):
        for p, weight in self.weights.items():
            master, state = self.opt.master(p), self.opt.state[p]
            expected = {key: value for key, value in self.state[p].items() if key in MOMENTS}
            assert state.keys() & set(MOMENTS) == expected.keys()
            assert helpers.same_bits(p, helpers.rounded(master, p.dtype))
            for found, exact in [(master, weight), *((state[k], v) for k, v in expected.items())]:
                assert found.dtype == torch.promote_types(p.dtype, torch.float32)
                # A few roundings in each of a few steps.
                bound = 16 * torch.finfo(found.dtype).eps * exact.abs().max()
                helpers.assert_within(found, exact, bound)

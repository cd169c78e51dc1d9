"""What the tests of offload share: a model whose gradients are the same on every device."""

import pytest
import torch
from torch import nn

import halfstep
from helpers import BF16, INF, differences, make_param, noise, snapshot

MIB = 2**20
WINDOW = 8 * MIB
RULES = {
    "adamw": (halfstep.AdamW, {}),
    "amsgrad and ema": (halfstep.Adam, {"amsgrad": True, "ema": 0.5}),
    "8bit": (halfstep.AdamW, {"moments": "8bit", "master_weights": False}),
    "ademamix in bf16": (halfstep.AdEMAMix, {"moments": "bf16"}),
    "lion": (halfstep.Lion, {"cautious_decay": True}),
    "sgd": (halfstep.SGD, {}),
    "schedule-free": (halfstep.ScheduleFreeAdamW, {}),
    "muon": (halfstep.Muon, {"ema": 0.5}),
}
every_rule = pytest.mark.parametrize("rule", RULES)


class Layer(nn.Module):
    def __init__(self, shape, dtype, device, seed):
        super().__init__()
        self.weight = make_param(shape, dtype, device, seed)

    def forward(self, seed):
        """The gradient depends on the weight, so a stale weight changes the run."""
        target = noise(self.weight.shape, seed).to(self.weight.device)
        return (self.weight.float() * target).square().sum() / 2


class Layers(nn.Module):
    def __init__(self, device, dtype=BF16, shapes=((70, 61), (5,), (0,), (8, 3, 2, 2), (9, 33))):
        super().__init__()
        self.layers = nn.ModuleList(
            Layer(shape, dtype, device, seed) for seed, shape in enumerate(shapes)
        )

    def forward(self, seed):
        return sum(layer(100 * seed + i) for i, layer in enumerate(self.layers))


def build(model, rule="adamw", **options):
    kind, own = RULES[rule]
    params = list(model.parameters())
    if kind is halfstep.Muon:
        params = [
            {"params": [p for p in params if p.dim() > 1]},
            {"params": [p for p in params if p.dim() == 1], "rule": "adamw"},
        ]
    opt = kind(params, **{"lr": 1e-2, "max_grad_norm": 1.0, "model": model} | own | options)
    if kind is halfstep.ScheduleFreeAdamW:
        opt.train()
    return opt


def train(model, opt, seeds, overflow_at=(), passes=1, between=lambda model: None):
    """Returns each step's norm and whether it was skipped. `between` follows the last backward."""
    outcomes = []
    for seed in seeds:
        for part in range(passes):
            opt.backward(model(10 * seed + part) * (INF if seed in overflow_at else 1))
        between(model)
        opt.step()
        model.zero_grad()
        outcomes.append((opt.report.skipped, None if opt.report.skipped else opt.report.grad_norm))
    return outcomes


def assert_same(opt, expected):
    torch.testing.assert_close(opt.loss_scale, expected.loss_scale, rtol=0, atol=0)
    assert differences(snapshot(opt), snapshot(expected)) == []

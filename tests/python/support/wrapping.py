"""What the tests of wrap share: inner optimizers, and the same run with masters kept by hand."""

import copy

import torch
from torch import nn

from helpers import BF16, FP32, exact_norm, make_param, noise, same_bits
from ranks import device_type

MATRICES = ((9, 7), (40, 130), (5, 1), (2, 33), (1, 6))


class Factored(torch.optim.Optimizer):
    """Keeps a statistic of rows and one of columns. torch's Adafactor cannot step DTensors."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            for key, dim in (("rows", 1), ("columns", 0)):
                state[key] = state.get(key, 0) / 2 + p.grad.square().sum(dim, keepdim=True).sqrt()
            change = p.grad * (state["rows"] + state["columns"])
            p -= (
                change.redistribute(placements=p.placements) if hasattr(p, "placements") else change
            )


class Orthogonal(torch.optim.Optimizer):
    """Like Muon, it needs the whole matrix: one Newton-Schulz step on the momentum."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["momentum_buffer"] = 0.9 * state.get("momentum_buffer", 0) + p.grad
                x = state["momentum_buffer"] / (state["momentum_buffer"].norm() + 1e-7)
                p -= group["lr"] * (1.5 * x - 0.5 * x @ x.T @ x)


class Counting(torch.optim.Optimizer):
    """Keeps one count in its state, and another in its state dict."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("sums", []).append(p.grad.sum(0))
            p -= p.grad * self.calls / self.state["k"] ** 2 + sum(self.state[p]["sums"])

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.calls = saved["calls"]


Muon = getattr(torch.optim, "Muon", Orthogonal)  # An older torch has none.

RULES = {
    "factored": Factored,
    "rmsprop": lambda ps: torch.optim.RMSprop(ps, lr=1e-2, momentum=0.9, weight_decay=0.1),
    "adafactor": lambda ps: torch.optim.Adafactor(ps, lr=1e-2),
    "muon": lambda ps: Muon(ps, lr=1e-2),
    "two": lambda ps: [Muon(ps[:2], lr=1e-2), torch.optim.AdamW(ps[2:], lr=1e-2)],
    "sgd": lambda ps: torch.optim.SGD(ps, lr=0.1),
    "adagrad": lambda ps: torch.optim.Adagrad(ps, lr=0.1),
}


class Matrices(nn.Module):
    """Backward leaves it the gradients that the test asks for."""

    def __init__(self, dtype=BF16, shapes=MATRICES, seed=0):
        super().__init__()
        self.w = nn.ParameterList(
            make_param(shape, dtype, device_type(), 100 * seed + i)
            for i, shape in enumerate(shapes)
        )

    def gradients(self, seed):
        """Multiples of 1/16, whose sums and halves are exact in every dtype."""
        return [(noise(p.shape, 1000 * seed + i) * 16).round() / 16 for i, p in enumerate(self.w)]

    def forward(self, gradients):
        pairs = zip(self.w, gradients, strict=True)
        return sum((p.float() * g.to(p.device)).sum() for p, g in pairs if g is not None)


def listed(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


class ByHand:
    """Float32 copies of the weights, a float64 norm, and torch's optimizers on the copies."""

    def __init__(self, params, build, max_grad_norm=None, clip_per_group=False):
        self.masters = [nn.Parameter(p.detach().to(FP32, copy=True)) for p in params]
        self.optimizers = listed(build(self.masters))
        self.max_grad_norm = max_grad_norm
        self.clip_per_group = clip_per_group

    @property
    def groups(self):
        return [group for inner in self.optimizers for group in inner.param_groups]

    def step(self, gradients):
        """Takes the true gradients, and returns their norm."""
        given = {m: g for m, g in zip(self.masters, gradients, strict=True) if g is not None}
        total = exact_norm(given.values())
        for group in self.groups:
            own = exact_norm(given[m] for m in group["params"] if m in given)
            norm = own if self.clip_per_group else total
            clip = 1 if self.max_grad_norm is None else min(1, self.max_grad_norm / (norm + 1e-6))
            for m in group["params"]:
                m.grad = given[m].to(m.device, FP32) * clip if m in given else None
        for inner in self.optimizers:
            inner.step()
        return total

    def state(self, master):
        return next((o.state[master] for o in self.optimizers if o.state.get(master)), {})

    def check(self, opt, params):
        """Collective. Masters, weights and all state have the same bits."""
        saved = opt.consolidated_state_dict()["state"]
        held = [id(p) for group in opt.param_groups for p in group["params"]]
        for p, master in zip(params, self.masters, strict=True):
            assert same_bits(opt.master(p), master)
            assert same_bits(p, master.detach().to(p.dtype))
            ours = {k: v for k, v in saved.get(held.index(id(p)), {}).items() if k != "master"}
            assert_same(ours, self.state(master))


def assert_same(a, b):
    """Nested containers, with tensors of the same types and values."""
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif torch.is_tensor(a):
        a, b = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in (a, b))
        assert a.dtype == b.dtype
        assert torch.equal(a.cpu(), b.cpu())
    else:
        assert a == b


def whole(model, opt):
    """Collective. A copy of everything that a run goes on from."""
    return copy.deepcopy([model.state_dict(), opt.consolidated_state_dict()])


def train(model, opt, seeds, hand=None):
    for seed in seeds:
        opt.backward(model(model.gradients(seed)))
        opt.step()
        opt.zero_grad()
        assert not opt.report.skipped
        if hand is not None:
            norm = hand.step(model.gradients(seed))
            assert abs(opt.report.grad_norm - norm) <= 1e-12 * norm

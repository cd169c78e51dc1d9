"""What the tests share: synthetic runs, bitwise comparison, and a float64 reference."""

import io
import json
import math
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import halfstep

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = (FP16, BF16, FP32, FP64)
INF, NAN = math.inf, math.nan

# Shorter than a vector, whole vectors, and several thousand elements with a tail.
SHAPES = ((3,), (8, 16), (71, 67))

TRACES = json.loads((Path(__file__).parents[2] / "data" / "loss_scale_traces.json").read_text())
TRACES = next(value for value in TRACES.values() if isinstance(value, list))

every_trace = pytest.mark.parametrize(
    "trace", TRACES, ids=[f"{trace['policy']}-{i}" for i, trace in enumerate(TRACES)]
)

HAS_GRAD_DTYPE = hasattr(torch.Tensor, "grad_dtype")
needs_grad_dtype = pytest.mark.skipif(not HAS_GRAD_DTYPE, reason="this torch has no grad_dtype")

OFFLOAD = False  # Set for each test by the fixture `offload`.


# Synthetic runs


def noise(shape, seed):
    """Standard normal fp32 values, the same for every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_param(shape, dtype, device, seed=0):
    return torch.nn.Parameter(noise(shape, 1_000_000 + seed).to(device, dtype))


def make_params(dtype, device, shapes=SHAPES):
    return [make_param(shape, dtype, device, seed) for seed, shape in enumerate(shapes)]


def mixed_params(device, shapes=SHAPES):
    """Every shape in every dtype."""
    return [p for dtype in DTYPES for p in make_params(dtype, device, shapes)]


def named(params):
    return [(f"layer{i}.weight", p) for i, p in enumerate(params)]


def make_model(dtype, device, seed=0):
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))
    for i, p in enumerate(model.parameters()):
        p.data.copy_(0.3 * noise(p.shape, 10 * seed + i))
    return model.to(device, dtype)


def model_loss(model, seed=0):
    weight = next(model.parameters())
    inputs = noise((16, 6), 500 + seed).to(weight.device)
    return (model(inputs.to(weight.dtype)).float() - inputs[:, :2]).square().mean()


def adamw(params, **options):
    """An optimizer whose steps are large enough to see, with no loss scale unless asked for."""
    return halfstep.AdamW(params, **{"lr": 1e-2, "loss_scale": None, "offload": OFFLOAD, **options})


def params_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def set_grads(params, seed, scale=1.0):
    """Gives each trainable parameter a gradient. A power-of-two scale changes only exponents."""
    for i, p in enumerate(params):
        if p.requires_grad:
            dtype = getattr(p, "grad_dtype", None) or p.dtype
            p.grad = noise(p.shape, 1000 * seed + i).to(p.device, dtype) * scale


def step(opt, **options):
    """Steps on gradients that were set by hand and already carry the loss scale."""
    opt.scale_loss(torch.zeros((), device=params_of(opt)[0].device))
    opt.step(**options)
    return opt.report


def train(opt, seeds, overflow_at=()):
    """One step for each seed. The gradients depend on the seed and the loss scale alone."""
    for seed in seeds:
        set_grads(params_of(opt), seed, opt.loss_scale)
        if seed in overflow_at:
            params_of(opt)[0].grad.fill_(INF)
        step(opt)


def drain_reports(opt):
    """Lets errors and log lines arrive: a GPU delivers them two steps late."""
    lag = 2 if params_of(opt)[0].is_cuda else 0
    for _ in range(lag):
        opt.zero_grad()
        opt.step()


@contextmanager
def step_raises(opt, kind, match=None):
    """pytest.raises for a step whose error a GPU may deliver late."""
    with pytest.raises(kind, match=match):
        yield
        drain_reports(opt)


# Bitwise comparison


def bits(tensor):
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.detach().view(integer).to("cpu", copy=True)


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def snapshot(opt):
    """A copy of every weight and of all its state."""
    return {
        (i, key): tensor.detach().to("cpu", copy=True)
        for i, p in enumerate(params_of(opt))
        for key, tensor in {"weight": p, **opt.state.get(p, {})}.items()
    }


def differences(a, b):
    """The entries in which two snapshots differ."""
    shared = a.keys() & b.keys()
    return sorted((a.keys() ^ b.keys()) | {key for key in shared if not same_bits(a[key], b[key])})


def rounded(master, dtype):
    """The weight that belongs to a master."""
    if dtype == FP16:
        return master.clamp(-65504, 65504).to(FP16)
    if dtype == BF16:  # To nearest, ties away from zero: the sign bit takes no part in the sum.
        return ((master.view(torch.int32) + 0x8000) >> 16).to(torch.int16).view(BF16)
    return master


# The reference


def exact_norm(tensors, norm_type=2.0):
    values = torch.cat([wide(torch.zeros(1)), *(wide(t).flatten() for t in tensors)]).abs()
    largest = values.max().item()
    if norm_type == INF or largest == 0:
        return largest
    return largest * ((values / largest) ** norm_type).sum().item() ** (1 / norm_type)


def norm_tolerance(norm_type):
    return 1e-12 if norm_type in (1, 2, INF) else 1e-6


def close_to(expected, rel=1e-12):
    """pytest.approx without its absolute slack, which would hide an error in a tiny norm."""
    return pytest.approx(expected, rel=rel, abs=0)


def wide(tensor):
    return tensor.detach().to("cpu", FP64, copy=True)


@dataclass
class Slot:
    """One parameter of the reference. Each `*_error` bounds what rounding may have added."""

    weight: torch.Tensor
    unit: float
    step: int = 0

    def __post_init__(self):
        zeros = torch.zeros_like(self.weight)
        self.exp_avg = self.exp_avg_sq = zeros
        self.weight_error = self.exp_avg_error = self.exp_avg_sq_error = zeros

    def update(self, g, g_error, lr, beta1, beta2, eps, weight_decay):
        w, m, v = self.weight, self.exp_avg, self.exp_avg_sq
        self.step += 1
        self.exp_avg = beta1 * m + (1 - beta1) * g
        self.exp_avg_sq = beta2 * v + (1 - beta2) * g * g
        step_size = lr / (1 - beta1**self.step)
        root, root_correction = self.exp_avg_sq.sqrt(), math.sqrt(1 - beta2**self.step)
        denominator = root / root_correction + eps
        change = step_size * self.exp_avg / denominator
        self.weight = w * (1 - lr * weight_decay) - change

        # Running error analysis: a term costs one unit for each rounding that it goes through,
        # those of its constants included. The gradient has three: cast, multiplier, product.
        u, flushed = self.unit, 2.0**-125
        g_error += 3 * u
        self.exp_avg_error = beta1 * self.exp_avg_error + flushed
        self.exp_avg_error += 4 * u * m.abs() + (g_error + 4 * u) * (1 - beta1) * g.abs()
        self.exp_avg_sq_error = beta2 * self.exp_avg_sq_error + flushed
        self.exp_avg_sq_error += 4 * u * v + (2 * g_error + 5 * u) * (1 - beta2) * g * g
        root_error = torch.minimum(self.exp_avg_sq_error / root, self.exp_avg_sq_error.sqrt())
        change_error = step_size * self.exp_avg_error / denominator
        change_error += change.abs() * (root_error / root_correction / denominator + 9 * u)
        self.weight_error = self.weight_error + change_error + 3 * u * w.abs()


class Reference:
    """Clipping and AdamW in float64, from the paper, following an optimizer's groups.

    It reads the optimizer's hyper-parameters and gradients and nothing that it computed.
    """

    def __init__(
        self, opt, max_grad_norm=None, norm_type=2.0, clip_per_group=False, clip_error=None
    ):
        self.opt = opt
        self.max_grad_norm = max_grad_norm
        self.norm_type = norm_type
        self.clip_per_group = clip_per_group
        self.clip_error = clip_error or norm_tolerance(norm_type)
        self.slots = {}

    def slot(self, p):
        if p not in self.slots:
            # In fp64 the bias correction 1 - 0.999^t loses ten bits, here as in the library.
            self.slots[p] = Slot(wide(p), unit=2.0**-43 if p.dtype == FP64 else 2.0**-24)
        return self.slots[p]

    def step(self, multiplier=1.0):
        """Call before the optimizer's step. Returns the norm of the multiplied gradients."""
        groups = self.opt.param_groups
        grads = [
            {p: wide(p.grad) * multiplier for p in group["params"] if p.grad is not None}
            for group in groups
        ]
        total = exact_norm([g for group in grads for g in group.values()], self.norm_type)
        for group, group_grads in zip(groups, grads, strict=True):
            norm = (
                exact_norm(group_grads.values(), self.norm_type) if self.clip_per_group else total
            )
            clip = 1.0 if self.max_grad_norm is None else min(1, self.max_grad_norm / (norm + 1e-6))
            sign = -1 if group["maximize"] else 1
            settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
            for p, g in group_grads.items():
                error = self.clip_error if clip < 1 else 0.0
                self.slot(p).update(sign * clip * g, error, *map(float, settings))
        return total

    def step_both(self, grad_multiplier=1.0):
        """Steps the reference and the optimizer, and compares their norms."""
        norm = self.step(grad_multiplier / self.opt.loss_scale)
        report = step(self.opt, grad_multiplier=grad_multiplier)
        assert not report.skipped
        assert report.grad_norm == close_to(norm, norm_tolerance(self.norm_type))
        return report

    def train(self, seeds):
        for seed in seeds:
            set_grads(params_of(self.opt), seed, self.opt.loss_scale)
            self.step_both()

    def check(self):
        """Asserts that every master, moment and weight is the reference's, up to rounding."""
        assert self.slots
        for p, slot in self.slots.items():
            state, master = self.opt.state[p], self.opt.master(p)
            assert state["step"].item() == slot.step
            assert_within(master, slot.weight, slot.weight_error)
            assert_within(state["exp_avg"], slot.exp_avg, slot.exp_avg_error)
            assert_within(state["exp_avg_sq"], slot.exp_avg_sq, slot.exp_avg_sq_error)
            assert same_bits(p, rounded(master, p.dtype))


def assert_within(actual, expected, bound):
    assert actual.shape == expected.shape
    error = (wide(actual) - wide(expected)).abs()
    outside = (~(error <= bound)).sum().item()
    assert outside == 0, f"errors of up to {(error / bound).max():.3g} times the bound"


def with_reference(params, **options):
    """An optimizer and a reference with the same settings."""
    opt = adamw(params, **options)
    shared = options.keys() & {"max_grad_norm", "norm_type", "clip_per_group"}
    return opt, Reference(opt, **{key: options[key] for key in shared})


def through_a_file(value, map_location=None):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True, map_location=map_location)


def fixed_buffers(device):
    """The most bytes that a step's buffers take there, whatever the model's size."""
    return 32 * 2**20 if OFFLOAD else 2**14 if device.type == "cuda" else 0

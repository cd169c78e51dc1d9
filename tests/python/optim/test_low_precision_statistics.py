"""Stochastic rounding has no bias and never stalls, where rounding to nearest does both."""

import math

import pytest
import torch
from torch import nn

from helpers import BF16, FP32, FP64, adamw, noise, wide
from low_precision import GAP, SMALLEST

STEPS, COUNT = 5000, 2048
BETA1, BETA2 = 0.9, 0.999
KINDS = ("rising", "falling", "heavy-tailed")
MOMENTS = ("bf16", "8bit")
# A normal variable passes this once in two million draws.
SIGMAS = 5


def gradients():
    """A row for each kind. The first two change a hundredfold."""
    generator = torch.Generator().manual_seed(0)
    for step in range(STEPS):
        g = torch.randn(len(KINDS), COUNT, generator=generator)
        g[0] *= 100 ** (step / STEPS)
        g[1] /= 100 ** (step / STEPS)
        g[2] *= (1 - torch.rand(COUNT, generator=generator)).rsqrt()  # It has no finite variance.
        yield g


def to_nearest(x, moments):
    gap = int(GAP[moments] * 2**23)
    return ((x.view(torch.int32) + gap // 2) & -gap).view(FP32)


@pytest.fixture(scope="module")
def errors(device):
    """After each 1,000 steps, in units of a bound on their standard deviation.

    A rounding to a gap q adds a variance of at most q^2 / 4. That of a value which was on the grid
    and has moved by d adds at most q d, which is far less for the slow second moment. Either
    fades by beta^2 a step.
    """
    params = {k: nn.Parameter(torch.zeros(len(KINDS), COUNT, device=device)) for k in MOMENTS}
    opt = adamw([{"params": [p], "moments": k} for k, p in params.items()], betas=(BETA1, BETA2))
    m, v, m_variance, v_variance = torch.zeros(4, len(KINDS), COUNT, dtype=FP64)
    nearest = {k: torch.zeros(len(KINDS), COUNT) for k in MOMENTS}
    found = {(k, key): [] for k in MOMENTS for key in ("exp_avg", "exp_avg_sq", "nearest")}
    for step, g in enumerate(gradients(), 1):
        for k, p in params.items():
            p.grad = g.to(device)
            nearest[k] = to_nearest(nearest[k].lerp_(g * g, 1 - BETA2), k)
        opt.step()
        exact = g.double()
        m.lerp_(exact, 1 - BETA1)
        v.lerp_(exact.square_(), 1 - BETA2)
        m_variance.mul_(BETA1**2).addcmul_(m, m, value=1 / 4)
        v_variance.mul_(BETA2**2).addcmul_(v, exact.add_(v), value=1 - BETA2)
        for k, p in params.items() if step % 1000 == 0 else ():
            ours, v_unit = opt.moments(p), (GAP[k] * v_variance).sqrt()
            found[k, "exp_avg"].append((wide(ours["exp_avg"]) - m) / (GAP[k] * m_variance.sqrt()))
            found[k, "exp_avg_sq"].append((wide(ours["exp_avg_sq"]) - v) / v_unit)
            found[k, "nearest"].append((nearest[k] - v) / v_unit)
    return {key: torch.stack(each, 1) for key, each in found.items()}


@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_moments_follow_float64_where_rounding_to_nearest_does_not(errors, kind, moments):
    row, limit = KINDS.index(kind), SIGMAS / math.sqrt(COUNT)
    for key in ("exp_avg", "exp_avg_sq"):
        error = errors[moments, key][row]
        assert error.mean(1).abs().max() < limit, key
        assert error.square().mean(1).max() < 1, key
    assert errors[moments, "nearest"][row].mean(1).abs().max() > 2 * limit


@pytest.mark.parametrize("moments", ["fp32", *MOMENTS])
def test_steps_far_under_a_weights_last_place_add_up_with_no_master(device, moments):
    p = nn.Parameter(torch.ones(COUNT, dtype=BF16, device=device))
    plain = nn.Parameter(torch.ones(1, dtype=BF16))
    settings = {"lr": 1e-5, "weight_decay": 0}
    opt = adamw([p], moments=moments, master_weights=False, **settings)
    p.grad, plain.grad = torch.ones_like(p), torch.ones_like(plain)
    for _ in range(2000):
        opt.step()
    # Each step is a draw that moves the weight by a gap, with a probability of 1e-5 / gap.
    deviation = math.sqrt(2000 * 1e-5 * 2.0**-8)
    assert abs(wide(p).mean() - 0.98) < SIGMAS * deviation / math.sqrt(COUNT)
    assert wide(p).std() < 1.2 * deviation
    torch.optim.AdamW([plain], **settings).step()
    assert plain == 1


@pytest.mark.parametrize("ratio", [1e-2, 1e-4, 1e-5, 1e-6, 1e-12, 0.0])
def test_a_small_second_moment_beside_a_large_one_never_blows_up_the_update(device, ratio):
    p = nn.Parameter(torch.zeros(16, 32, device=device))
    opt = adamw([p], lr=1.0, eps=1e-30, weight_decay=0, moments="8bit")
    sizes = torch.full((32,), ratio).index_fill(0, torch.tensor(5), 1)
    for step in range(120):
        # The small ones fall silent half way, when only rounding feeds their first moment.
        g = noise(p.shape, step) * (sizes if step < 60 else sizes.floor())
        p.grad = g.to(device)
        p.data.zero_()
        opt.step()
        # By Cauchy and Schwarz, no gradients make exact Adam's step larger.
        most = (1 - BETA1) / math.sqrt((1 - BETA2) * (1 - BETA1**2 / BETA2))
        most *= math.sqrt(1 - BETA2 ** (step + 1)) / (1 - BETA1 ** (step + 1))
        assert p.abs().max() <= most
    assert (opt.moments(p)["exp_avg_sq"] > 0).all()
    assert ratio > 0 or not p[:, :5].any()


def test_an_element_a_thousandth_of_its_neighbour_moves_as_in_float32(device):
    ours, exact = (nn.Parameter(torch.zeros(64, 32, device=device)) for _ in range(2))
    opt = adamw([{"params": [ours], "moments": "8bit"}, {"params": [exact]}], weight_decay=0)
    for step in range(100):
        g = (1 + noise(ours.shape, step)) * (1e-3 if step else 0)
        g[:, 0] = 1
        ours.grad = exact.grad = g.to(device)
        opt.step()
    # The root of a noisy second moment is a little low on average, by well under a gap.
    assert abs(ours[:, 1:].mean() / exact[:, 1:].mean() - 1) < GAP["8bit"] / 4


def test_moments_of_idle_rows_decay_to_zero(device):
    p = nn.Parameter(torch.ones(2, 64, dtype=BF16, device=device))
    opt = adamw([p], betas=(0.5, 0.5), **SMALLEST)
    for step in range(200):
        p.grad = noise(p.shape, step).to(p)
        p.grad[1] *= step == 0
        opt.step()
    assert all(m[0].all() and not m[1].any() for m in opt.moments(p).values())


def coin_flips(device, seed, count=2**14):
    """Which way two parameters round in two steps, from half way between two bf16 values."""
    params = [nn.Parameter(torch.ones(count, dtype=BF16, device=device)) for _ in range(2)]
    opt = adamw(params, lr=2.0**-9, weight_decay=0, master_weights=False, seed=seed)
    flips = []
    for _ in range(2):
        for p in params:
            p.data.fill_(1)
            p.grad = torch.ones_like(p)
        opt.step()
        flips += [2 * (wide(p) == 1).double() - 1 for p in params]
    return flips


def test_noise_differs_by_seed_step_parameter_and_element(device):
    flips = torch.stack([*coin_flips(device, 0), *coin_flips(device, 1)])
    assert torch.equal(flips[:4], torch.stack(coin_flips(device, 0)))
    shifted = [flips[0].roll(by) for by in (1, 2, 16, 32, 512, 4096)]
    series = torch.stack([*flips, *shifted, torch.ones_like(flips[0])])
    count = series.shape[1]
    correlations = (series @ series.T / count).fill_diagonal_(0)
    assert correlations.abs().max() < SIGMAS / math.sqrt(count)

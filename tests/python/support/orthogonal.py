"""What the tests of Muon share: its equations in float64, and gradients of a known condition."""

import math

import torch

import halfstep
import helpers
from helpers import noise, wide

QUINTIC = (3.4445, -4.775, 2.0315)
# Directions and results are rounded to bfloat16, and on most processors so is each product.
ROUNDING = 0.04


def muon(params, **options):
    usual = {"lr": 0.02, "loss_scale": None, "offload": helpers.OFFLOAD}
    return halfstep.Muon(params, **usual | options)


def orthogonalised(matrix, steps=(QUINTIC,) * 5):
    """By the singular values, on which each step is a polynomial."""
    u, s, vh = torch.linalg.svd(wide(matrix), full_matrices=False)
    s = s / s.norm().clamp(min=1e-7)
    for a, b, c in steps:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def scale_of(matrix, kind="original"):
    rows, columns = matrix.shape
    return {
        "original": math.sqrt(max(1, rows / columns)),
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        "spectral_unclamped": math.sqrt(rows / columns),
    }[kind]


def direction(matrix, kind="original", steps=(QUINTIC,) * 5):
    return scale_of(matrix, kind) * orthogonalised(matrix, steps)


def conditioned(shape, condition, seed):
    """Its singular values fall evenly on a log scale, from 1 to 1 / condition."""
    u, s, vh = torch.linalg.svd(wide(noise(shape, seed)), full_matrices=False)
    return (u * torch.logspace(0, -math.log10(condition), len(s), device="cpu") @ vh).float()


def distance(found, exact):
    return ((wide(found) - wide(exact)).norm() / wide(exact).norm()).item()

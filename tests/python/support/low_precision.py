"""What the tests of the low-precision formats share."""

import pytest

from checkpoints import raw
from helpers import params_of, wide

FORMATS = {
    "exact": {},
    "bf16": {"moments": "bf16"},
    "8bit": {"moments": "8bit"},
    "no_master": {"master_weights": False},
    "bf16_no_master": {"moments": "bf16", "master_weights": False},
    "smallest": {"moments": "8bit", "master_weights": False},
}
LOW_PRECISION = [name for name in FORMATS if name != "exact"]
SMALLEST = FORMATS["smallest"]
# The widest gap between neighbouring values, relative to the lower one.
GAP = {"fp32": 0.0, "bf16": 2.0**-7, "8bit": 2.0**-3}

every_low_precision_format = pytest.mark.parametrize("name", LOW_PRECISION)


def moments_in(name):
    return FORMATS[name].get("moments", "fp32")


def has_master(name):
    return FORMATS[name].get("master_weights", True)


def stored(opt):
    """The bits of every weight and of all its state."""
    return {
        (i, key): raw(tensor)
        for i, p in enumerate(params_of(opt))
        for key, tensor in {"weight": p, **opt.state.get(p, {})}.items()
    }


def values(opt):
    """Every master and moment, whatever their format."""
    return {
        (i, key): tensor.cpu()
        for i, p in enumerate(params_of(opt))
        for key, tensor in {"master": opt.master(p), **opt.moments(p)}.items()
    }


def assert_near(found, exact, moments, gaps=0.5):
    """By default, as near as rounding to nearest gets."""
    assert found.shape == exact.shape
    found, exact = wide(found), wide(exact)
    # The range of 8-bit codes ends there, under the largest.
    floor = exact.abs().max() * 2.0**-15 if moments == "8bit" and exact.numel() else 0
    assert ((found - exact).abs() <= gaps * GAP[moments] * exact.abs() + floor).all()


def assert_converted(found, saved, source, target):
    """Takes `values` of both sides. What the target can hold exactly is exact."""
    assert found.keys() == saved.keys()
    for key, value in saved.items():
        if key[1] == "master":
            assert_near(found[key], value, "fp32" if has_master(target) else "bf16")
        else:
            same = moments_in(source) == moments_in(target)
            assert_near(found[key], value, "fp32" if same else moments_in(target))

"""Cautious decay acts only where the update moves a weight toward zero too."""

import pytest
import torch

import halfstep
import helpers
from halfstep import ArgumentError
from helpers import BF16, FP32, assert_within, make_params, set_grads, step, wide

SHAPES = [(71, 67)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"amsgrad": True, "maximize": True}),
        ("AdamW", {"moments": "8bit"}),
        ("Lion", {"moments": "bf16"}),
        ("AdEMAMix", {}),
        ("Muon", {}),
    ],
    ids=str,
)
def test_it_adds_the_masked_decay_to_the_update_without_decay(device, dtype, kind, options):
    """These rules' updates do not depend on the weight, and have float64 references elsewhere."""
    dtype = FP32 if "moments" in options and dtype.itemsize == 8 else dtype
    (p,), (free,) = make_params(dtype, device, SHAPES), make_params(dtype, device, SHAPES)
    usual = {"lr": 0.125, "loss_scale": None, "offload": helpers.OFFLOAD, **options}
    opt = getattr(halfstep, kind)([p], weight_decay=0.5, cautious_decay=True, **usual)
    plain = getattr(halfstep, kind)([free], weight_decay=0.0, **usual)
    for seed in range(3):
        free.data.zero_()  # Then the new master is the update alone, with all its bits.
        before = wide(opt.master(p))
        for each, own in ((opt, p), (plain, free)):
            set_grads([own], seed)
            step(each)
        update = -wide(plain.master(free))
        decays = update * before >= 0
        assert 0.2 < decays.double().mean() < 0.8
        exact = before - update - 0.125 * 0.5 * before * decays
        assert_within(opt.master(p), exact, 2 * torch.finfo(opt.master(p).dtype).eps * 8)


def test_a_group_may_have_its_own_and_a_checkpoint_keeps_it(tmp_path):
    first, second = make_params(BF16, "cpu", 2 * SHAPES)
    opt = halfstep.AdamW([{"params": [first], "cautious_decay": True}, {"params": [second]}])
    halfstep.save(tmp_path, opt)
    other = halfstep.AdamW([{"params": [first]}, {"params": [second]}])
    halfstep.load(tmp_path, other)
    assert [group.get("cautious_decay") for group in other.param_groups] == [True, None]


def test_decay_that_is_not_decoupled_cannot_be_cautious():
    params = make_params(FP32, "cpu")
    for build in (halfstep.SGD, halfstep.Adam, halfstep.ScheduleFreeAdamW):
        with pytest.raises(ArgumentError, match="decoupled"):
            build(params, weight_decay=0.1, cautious_decay=True)
    with pytest.raises(ArgumentError, match="cannot be cautious"):
        halfstep.wrap(torch.optim.AdamW(params), cautious_decay=True)

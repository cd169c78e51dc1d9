"""`optim_args` as people type it."""

import math

import pytest

import halfstep
from halfstep.integrations._optim_args import checked, parse


@pytest.mark.parametrize(
    "typed",
    [
        "moments=8bit,betas=(0.9,0.95),amsgrad=True,loss_scale=None",
        "  Moments = 8BIT , betas = [ 0.9 , .95 ] , amsgrad = TRUE , loss-scale = null , ",
        "moments='8bit' betas=0.9, 0.95 amsgrad=yes loss_scale=none",
        "moments: 8bit; betas: (9e-1, 0.95,)\namsgrad: on\nloss_scale: NONE",
        '{"moments": "8bit", "betas": [0.9, 0.95], "amsgrad": true, "loss_scale": null}',
        {"moments": "8bit", "betas": [0.9, 0.95], "amsgrad": "true", "loss_scale": None},
    ],
)
def test_any_spelling_gives_the_same_values(typed):
    expected = {"moments": "8bit", "betas": (0.9, 0.95), "amsgrad": True, "loss_scale": None}
    assert repr(parse(typed)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("zero", "2", 2),
        ("zero", "Zero(2, overlap_gather=true)", halfstep.Zero(2, overlap_gather=True)),
        ("skip_spikes", "halfstep.SpikeGuard(sigmas=4.5)", halfstep.SpikeGuard(4.5)),
        ("offload", "Offload(overlap=true, path=/a/1)", halfstep.Offload(False, True, "/a/1")),
        ("norm_type", "inf", math.inf),
        ("log_path", "My Runs/{rank}.jsonl", "My Runs/{rank}.jsonl"),
        ("log_path", "'a, b=1'", "a, b=1"),
        ("log_path", "2024", "2024"),
    ],
)
def test_a_value_gets_its_type(key, typed, expected):
    assert repr(parse(f"{key}={typed}, seed=1")) == repr({key: expected, "seed": 1})


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("8bit", "key=value pairs, and '8bit'"),
        ("zero=1, offload", "'offload' is not one"),
        ("zero=", "no value for zero"),
        ("zero=1, ZERO=2", "zero twice"),
        ("betas=(0.9, 0.95", r"lacks a closing \)"),
        ("betas=0.9)", r"stray \)"),
        ("accumulate_in_fp32=flase", "true or false, not 'flase'"),
        ("amsgrad=flase", "true or false"),
        ("zero=Zero(2, overlap_gather=flase)", "true or false"),
        ("zero=Zero(2, overlap=true)", "Zero: .*'overlap'"),
        ("zero=Checkpoints(here)", "knows .*Zero.*, and not Checkpoints"),
        ("weight_decay=0.1", "training argument weight_decay"),
        ("lr=0.1", "training argument learning_rate"),
    ],
)
def test_what_would_be_misread_is_refused(typed, message):
    with pytest.raises(halfstep.ArgumentError, match=message):
        checked(halfstep.AdamW, parse(typed))

"""DynamicLossScale on its own."""

import copy
import io
import math
import pickle

import pytest
import torch

import halfstep
from halfstep import DynamicLossScale
from helpers import INF, NAN, TRACES, close_to, every_trace

POLICIES = ["torch", "deepspeed_fp16", "deepspeed", "megatron", "internlm"]
every_policy = pytest.mark.parametrize("policy", POLICIES)


def replay(scale, overflows):
    """The scale after each step of a string such as "0010"."""
    scales = []
    for overflow in overflows:
        scale.update(overflow == "1")
        scales.append(scale.scale)
    return scales


def test_there_are_seven_traces_for_each_policy():
    assert sorted(trace["policy"] for trace in TRACES) == sorted(POLICIES * 7)


@every_trace
def test_scale_follows_the_recorded_trace_bit_for_bit(trace):
    scale = DynamicLossScale(trace["policy"], **trace["settings"])
    assert replay(scale, trace["overflow"]) == trace["scale_after"]
    if "raises_at" in trace:
        with pytest.raises(halfstep.NonFiniteError):
            scale.update(True)
        assert scale.scale == trace["scale_after"][-1]


@every_trace
def test_a_scale_rebuilt_from_its_state_dict_at_every_step_follows_the_trace(trace):
    scale, scales = DynamicLossScale(trace["policy"], **trace["settings"]), []
    for overflow in trace["overflow"]:
        saved = scale.state_dict()
        scale = DynamicLossScale(trace["policy"], **trace["settings"])
        scale.load_state_dict(saved)
        scales += replay(scale, overflow)
    assert scales == trace["scale_after"]


def through_torch_save(scale):
    buffer = io.BytesIO()
    torch.save(scale.state_dict(), buffer)
    buffer.seek(0)
    loaded = DynamicLossScale("megatron", growth_interval=3, hysteresis=2)
    loaded.load_state_dict(torch.load(buffer, weights_only=True))
    return loaded


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda scale: pickle.loads(pickle.dumps(scale)), through_torch_save],
    ids=["deepcopy", "pickle", "torch_save"],
)
def test_a_copy_carries_the_counters_and_goes_its_own_way(duplicate):
    scale = DynamicLossScale("megatron", init_scale=64.0, growth_interval=3, hysteresis=2)
    replay(scale, "100")
    assert replay(duplicate(scale), "01") == [128.0, 128.0]
    assert replay(duplicate(scale), "1") == [32.0]
    assert scale.scale == 64.0


@pytest.mark.parametrize(
    ("policy", "start", "first_growth", "first_cut"),
    [
        ("torch", 2.0**16, 2000, 1),
        ("deepspeed_fp16", 2.0**16, 1001, 1),
        ("deepspeed", 2.0**16, 1001, 2),
        ("megatron", 2.0**32, 1000, 2),
        ("internlm", 2.0**16, 1000, 2),
    ],
)
def test_defaults_are_each_librarys(policy, start, first_growth, first_cut):
    scale = DynamicLossScale(policy)
    assert (scale.policy, scale.scale) == (policy, start)
    assert replay(scale, "0" * first_growth) == [start] * (first_growth - 1) + [2 * start]
    cuts = replay(DynamicLossScale(policy), "1" * first_cut)
    assert cuts == [start] * (first_cut - 1) + [start / 2]


@pytest.mark.parametrize(
    ("policy", "floor"),
    [("torch", 2.0**-126), ("deepspeed_fp16", 1.0), ("megatron", 1.0), ("internlm", 2.0**-126)],
)
def test_endless_overflow_ends_at_the_policys_floor(policy, floor):
    assert replay(DynamicLossScale(policy), "1" * 300)[-1] == floor


def test_deepspeed_raises_at_its_floor_unless_told_not_to():
    with pytest.raises(halfstep.NonFiniteError):
        replay(DynamicLossScale("deepspeed"), "1" * 30)
    quiet = DynamicLossScale("deepspeed", raise_error_at_min_scale=False)
    assert replay(quiet, "1" * 30)[-1] == 1.0


@every_policy
def test_endless_growth_never_reaches_infinity(policy):
    scale = DynamicLossScale(policy, growth_interval=1)
    assert 2.0**127 <= replay(scale, "0" * 1200)[-1] < INF
    assert scale.inv_scale > 0


@every_policy
def test_bounds_and_hysteresis_work_under_any_policy(policy):
    scale = DynamicLossScale(
        policy,
        init_scale=16.0,
        growth_interval=2,
        hysteresis=3,
        min_scale=4.0,
        max_scale=64.0,
        raise_error_at_min_scale=False,
    )
    assert replay(scale, "11111") == [16.0, 16.0, 8.0, 4.0, 4.0]
    assert max(replay(scale, "0" * 20)) == scale.scale == 64.0


@every_policy
def test_inverse_follows_the_scale(policy):
    scale = DynamicLossScale(policy, init_scale=3000.0, hysteresis=1)
    for _ in range(3):
        assert isinstance(scale.scale, float)
        assert scale.inv_scale == close_to(1 / scale.scale, 2.0**-24)
        scale.update(True)


def test_default_policy_matches_a_live_grad_scaler(device):
    settings = {"init_scale": 777.0, "growth_factor": 1.3, "backoff_factor": 0.7}
    ours = DynamicLossScale(growth_interval=2, **settings)
    theirs = torch.amp.GradScaler(device.type, growth_interval=2, **settings)
    p = torch.nn.Parameter(torch.zeros((), device=device))
    opt = torch.optim.SGD([p], lr=0.0)
    for i in range(100):
        overflow = math.sin(i * i) > 0.6
        opt.zero_grad()
        theirs.scale(p * (INF if overflow else 1.0)).backward()
        theirs.step(opt)
        theirs.update()
        ours.update(overflow)
        assert ours.scale == theirs.get_scale()


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": "apex"},
        {"init_scale": 0.0},
        {"init_scale": -1.0},
        {"init_scale": INF},
        {"init_scale": NAN},
        {"init_scale": 1e39},
        {"growth_factor": 1.0},
        {"growth_factor": 0.5},
        {"growth_factor": NAN},
        {"backoff_factor": 0.0},
        {"backoff_factor": 1.0},
        {"backoff_factor": NAN},
        {"growth_interval": 0},
        {"growth_interval": -5},
        {"hysteresis": -1},
        {"min_scale": -1.0},
        {"min_scale": NAN},
        {"max_scale": NAN},
        {"max_scale": 2.0, "min_scale": 4.0, "init_scale": 3.0},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(halfstep.ArgumentError, match=next(iter(settings))):
        DynamicLossScale(**settings)


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: {},
        lambda saved: {**saved, "scale": 0.0},
        lambda saved: {**saved, "scale": NAN},
    ],
    ids=["empty", "zero", "nan"],
)
def test_a_damaged_state_dict_is_refused_and_changes_nothing(damage):
    scale = DynamicLossScale(init_scale=8.0)
    before = scale.state_dict()
    with pytest.raises(halfstep.ArgumentError):
        scale.load_state_dict(damage(before))
    assert scale.state_dict() == before

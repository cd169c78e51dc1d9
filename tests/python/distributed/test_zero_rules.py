"""Every rule gets ZeRO, checkpoints and the replica check."""

import copy

import pytest
import torch
from torch import nn

import halfstep
from halfstep import Parallel, Zero
from helpers import DTYPES, make_param, set_grads, step
from native_calls import calls_of_a_step
from ranks import device_type, on_ranks, rank
from rules import MOMENTS, RULES, complex_noise, ours, three_rules
from sharded import BUCKET, SHAPES, STAGES, whole_run


def make_model(seed=0):
    real = [
        make_param(shape, DTYPES[(i + 1) % 4], device_type(), seed)
        for i, shape in enumerate(SHAPES)
    ]
    wide = make_param((3, 4099), torch.bfloat16, device_type(), seed)
    return nn.ParameterList([*real, wide, complex_noise((71, 67), seed)])


def train(model, opt, seeds):
    """With the same gradients on every rank."""
    for seed in seeds:
        twin = copy.deepcopy(list(model))
        set_grads(twin, seed)
        torch.autograd.backward(list(model), [p.grad for p in twin])
        assert not step(opt).skipped
        opt.zero_grad()


def make_run(rule, stage, seed=0, **options):
    model = make_model(seed)
    layout = {"zero": Zero(stage, bucket_bytes=BUCKET)} if stage else {"parallel": False}
    if rule == "three rules":
        return model, three_rules(model, model=model, max_grad_norm=1.0, **layout)
    return model, ours(rule, model, max_grad_norm=1.0, **layout, **options)


def assert_same(run, other):
    torch.testing.assert_close(
        whole_run(*run), whole_run(*other), rtol=0, atol=0, check_device=False
    )


@pytest.mark.parametrize("stage", STAGES)
@on_ranks(2)
def test_every_rule_has_the_bits_of_an_unsharded_run(stage):
    for rule in (*RULES, "three rules"):
        run, single = make_run(rule, stage), make_run(rule, 0)
        train(*run, range(3))
        train(*single, range(3))
        assert run[1].report.grad_norm == single[1].report.grad_norm
        assert_same(run, single)
        assert halfstep.check_replicas(run[1]) == []


@on_ranks(2)
def test_a_moment_may_be_turned_on_in_mid_run():
    for rule, key, on in (("adamw", "amsgrad", True), ("sgd_dampened", "momentum", 0.9)):
        runs = [make_run(rule, stage, **{key: 0}) for stage in (2, 0)]
        for model, opt in runs:
            train(model, opt, range(2))
            opt.param_groups[0][key] = on
            train(model, opt, range(2, 4))
        assert_same(*runs)


@on_ranks(2)
def test_sharded_state_resumes_by_checkpoint_or_either_state_dict(tmp_path):
    for rule in ("adam_amsgrad", "sgd", "sgd_dampened", "lion", "ademamix", "three rules"):
        model, opt = run = make_run(rule, 2)
        train(*run, range(2))
        halfstep.save(tmp_path, opt, model)
        resumed = [make_run(rule, stage, seed=1) for stage in (1, 0, 2, 1)]
        for other_model, other in resumed[:2]:
            halfstep.load(tmp_path, other, other_model)
        dicts = (opt.state_dict(), opt.consolidated_state_dict())
        for (other_model, other), saved in zip(resumed[2:], dicts, strict=True):
            other_model.load_state_dict(model.state_dict())
            other.load_state_dict(saved)
        train(*run, [2])
        for other in resumed:
            train(*other, [2])
            assert_same(other, run)


@on_ranks(2)
def test_the_replica_check_sees_each_rules_moments():
    for rule in ("adam_amsgrad", "sgd_nesterov", "lion"):
        model = make_model()
        opt = ours(rule, model, parallel=Parallel())
        train(model, opt, range(2))
        assert halfstep.check_replicas(opt) == []
        key = [key for key in MOMENTS if key in opt.state[model[2]]][-1]
        for index in (2, 7) if rank() == 1 else ():
            opt.state[model[index]][key].view(-1)[-1] += 1
        found = {(mismatch.name, mismatch.tensor) for mismatch in halfstep.check_replicas(opt)}
        assert found == {("2", key), ("7", key)}


@pytest.mark.parametrize("stage", STAGES)
@on_ranks(2)
def test_a_step_is_one_call_into_the_extension(stage):
    model = nn.Linear(300, 70, dtype=torch.bfloat16)
    opt = halfstep.AdamW(model, max_grad_norm=1.0, zero=stage)
    inputs = torch.ones(300, dtype=torch.bfloat16)
    assert calls_of_a_step(pytest.MonkeyPatch(), opt, lambda: model(inputs).sum()) == ["step"]

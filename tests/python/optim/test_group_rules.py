"""A group's "rule" puts several rules under one norm and one decision."""

import copy

import pytest

import halfstep
from checkpoints import manifest_of
from helpers import (
    BF16,
    FP32,
    differences,
    make_params,
    mixed_params,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from rules import Equations, three_rules


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 20.0, "loss_scale": 8.0}], ids=str)
def test_each_group_follows_its_rules_equations_under_one_norm(device, options):
    equations = Equations(three_rules(mixed_params(device), **options))
    equations.train(range(6))
    equations.check()


@pytest.mark.parametrize("options", [{}, {"moments": "bf16"}, {"moments": "8bit"}], ids=str)
def test_a_group_has_the_bits_of_its_rules_own_class(device, options):
    for rule, kind in (("sgd", halfstep.SGD), ("lion", halfstep.Lion), ("adamw", halfstep.AdamW)):
        shared = {"lr": 0.01, "weight_decay": 0.1, **options}
        own = kind(make_params(BF16, device), **shared)
        groups = [{"params": make_params(BF16, device), "rule": rule}]
        # These betas and this decay are Adam's, and must not reach another rule.
        host = halfstep.Adam(groups, betas=(0.9, 0.999), **shared)
        train(own, range(3))
        train(host, range(3))
        assert not differences(snapshot(host), snapshot(own))


def test_an_overflow_in_one_group_skips_all(device):
    skipping, plain = (three_rules(mixed_params(device)) for _ in range(2))
    train(skipping, range(4), overflow_at={0, 2})
    train(plain, [1, 3])
    assert not differences(snapshot(skipping), snapshot(plain))


def test_a_group_of_another_rule_may_be_added(device):
    params = make_params(FP32, device)
    opt = halfstep.AdamW(params[:1], lr=0.01)
    opt.add_param_group({"params": params[1:], "rule": "sgd", "momentum": 0.5})
    equations = Equations(opt)
    equations.train(range(3))
    equations.check()


@pytest.mark.parametrize("way", ["state dict", "checkpoint", "copy"])
def test_a_mixed_run_resumes_bit_for_bit(device, tmp_path, way):
    source, target = three_rules(mixed_params(device)), three_rules(mixed_params(device), lr=1.0)
    target.param_groups[1]["momentum"] = 0.1
    train(source, range(2))
    if way == "checkpoint":
        halfstep.save(tmp_path, source)
        assert [g["rule"] for g in manifest_of(tmp_path)["groups"]] == ["adamw", "sgd", "lion"]
        halfstep.load(tmp_path, target)
    elif way == "copy":
        target = copy.deepcopy(source)
    else:
        for p, saved in zip(params_of(target), params_of(source), strict=True):
            p.data.copy_(saved)
        target.load_state_dict(through_a_file(source.state_dict()))
    train(source, [5, 6])
    train(target, [5, 6])
    assert not differences(snapshot(target), snapshot(source))


@pytest.mark.parametrize("way", ["state dict", "checkpoint"])
def test_state_of_another_rule_is_refused_and_changes_nothing(tmp_path, way):
    source = three_rules(mixed_params("cpu"))
    target = halfstep.AdamW([{"params": g["params"]} for g in copy.deepcopy(source).param_groups])
    train(source, [0])
    train(target, [1])
    before = snapshot(target)
    with pytest.raises(halfstep.Error, match="sgd"):
        if way == "checkpoint":
            halfstep.save(tmp_path, source)
            halfstep.load(tmp_path, target)
        else:
            target.load_state_dict(source.state_dict())
    assert not differences(snapshot(target), before)


@pytest.mark.parametrize("rule", ["adagrad", "external", None, halfstep.SGD])
def test_an_unknown_rule_is_refused_with_the_list(rule):
    with pytest.raises(halfstep.ArgumentError, match="'adamw', 'sgd', 'lion'"):
        halfstep.AdamW([{"params": make_params(FP32, "cpu"), "rule": rule}])


def test_a_rule_that_changes_in_mid_run_needs_its_old_state_dropped():
    opt = halfstep.AdamW(make_params(FP32, "cpu"))
    train(opt, [0])
    before = snapshot(opt)
    opt.param_groups[0]["rule"] = "lion"
    with pytest.raises(halfstep.Error, match="another update rule"):
        train(opt, [1])
    assert not differences(snapshot(opt), before)
    opt.state.clear()
    equations = Equations(opt)
    equations.train(range(2))
    equations.check()


def test_adams_kind_of_decay_does_not_matter_to_a_group_of_another_rule():
    source, target = (
        kind([{"params": make_params(FP32, "cpu"), "rule": "sgd"}], weight_decay=0.1)
        for kind in (halfstep.Adam, halfstep.AdamW)
    )
    target.load_state_dict(source.state_dict())
    train(source, [0])
    train(target, [0])
    assert not differences(snapshot(target), snapshot(source))

"""Every rule's state survives a state dict, torch's optimizers and a checkpoint."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import halfstep
from checkpoints import manifest_of, program, raw
from helpers import (
    FP32,
    differences,
    make_params,
    mixed_params,
    params_of,
    set_grads,
    snapshot,
    step,
    through_a_file,
    train,
)
from rules import MOMENTS, complex_noise, every_rule, ours, torchs, torchs_rules


def by_state_dict(source, target, _):
    for p, saved in zip(params_of(target), params_of(source), strict=True):
        p.data.copy_(saved)
    target.load_state_dict(through_a_file(source.state_dict()))


def by_checkpoint(source, target, folder):
    halfstep.save(folder, source)
    halfstep.load(folder, target)


either_way = pytest.mark.parametrize("carry", [by_state_dict, by_checkpoint])
switches = pytest.mark.parametrize(
    ("rule", "key", "on"), [("adamw", "amsgrad", True), ("sgd_dampened", "momentum", 0.9)]
)
# Of each class, the settings that differ most from those of the rules.
PLAIN = {
    "adam": {"amsgrad": False, "weight_decay": 0, "maximize": False, "betas": (0.1, 0.2)},
    "sgd": {"momentum": 0, "dampening": 0, "nesterov": False, "maximize": False},
    "lion": {"betas": (0.1, 0.2), "maximize": False},
    "ademamix": {"betas": (0.1, 0.2, 0.3), "alpha": 0, "t_alpha_beta3": None},
}


def plain(rule, params):
    return ours(rule, params, lr=1.0, **PLAIN[rule.split("_")[0].removesuffix("w")])


def assert_go_on_alike(source, target):
    train(source, [5, 6])
    train(target, [5, 6])
    assert not differences(snapshot(target), snapshot(source))


@every_rule
@either_way
def test_a_run_resumes_bit_for_bit_with_its_settings(device, tmp_path, rule, carry):
    source, target = ours(rule, mixed_params(device)), plain(rule, mixed_params(device))
    train(source, range(2))
    train(target, [9])
    carry(source, target, tmp_path)
    assert_go_on_alike(source, target)


@either_way
@switches
def test_a_moment_that_was_just_turned_on_resumes_exactly(device, tmp_path, carry, rule, key, on):
    source, target = ours(rule, mixed_params(device), **{key: 0}), ours(rule, mixed_params(device))
    train(source, range(2))
    source.param_groups[0][key] = on
    carry(source, target, tmp_path)
    assert_go_on_alike(source, target)


@either_way
@switches
def test_a_moment_that_is_turned_off_for_now_is_kept(device, tmp_path, carry, rule, key, on):
    source, target = (
        ours(rule, [{"params": [p]} for p in mixed_params(device)], **{key: on}) for _ in range(2)
    )
    train(source, range(2))
    for group in source.param_groups[1::2]:
        group[key] = 0
    carry(source, target, tmp_path)
    assert_go_on_alike(source, target)
    for group in (*source.param_groups, *target.param_groups):
        group[key] = on
    assert_go_on_alike(source, target)


@every_rule
def test_a_copy_goes_on_alike(device, rule):
    source = ours(rule, mixed_params(device))
    train(source, range(2))
    assert_go_on_alike(source, copy.deepcopy(source))


def step_all(opts, seeds):
    for seed in seeds:
        for opt in opts:
            set_grads(params_of(opt), seed)
            opt.step()


def assert_close(opt, torch_opt):
    for p, twin in zip(params_of(opt), params_of(torch_opt), strict=True):
        torch.testing.assert_close(p, twin)
        for key in torch_opt.state[twin].keys() & set(MOMENTS):
            torch.testing.assert_close(
                opt.state[p][key], torch_opt.state[twin][key], check_device=False
            )


@torchs_rules
@pytest.mark.parametrize("dtype", [FP32, torch.complex64], ids=str)
def test_a_run_moves_from_torch_and_back(device, rule, dtype):
    unbroken, first, last = (torchs(rule, make_params(dtype, device)) for _ in range(3))
    middle = plain(rule, make_params(dtype, device))
    step_all([unbroken, first], range(2))
    by_state_dict(first, middle, None)
    step_all([unbroken, middle], range(2, 4))
    assert_close(middle, unbroken)
    by_state_dict(middle, last, None)
    step_all([unbroken, last], range(4, 6))
    assert_close(last, unbroken)


@pytest.mark.parametrize("entry", [None, {}, {"momentum_buffer": None}], ids=str)
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_torchs_sgd_with_no_buffer_yet_starts_one_undamped(device, entry, momentum):
    torch_opt = torchs("sgd_dampened", make_params(FP32, device), momentum=momentum)
    opt = ours("sgd_dampened", make_params(FP32, device))
    train(opt, [9])
    for p in params_of(torch_opt) if entry is not None else ():
        torch_opt.state[p] = dict(entry)
    by_state_dict(torch_opt, opt, None)
    for either in (opt, torch_opt):
        either.param_groups[0]["momentum"] = 0.9
    step_all([opt, torch_opt], range(2))
    assert_close(opt, torch_opt)


across_rules = pytest.mark.parametrize(
    ("saved", "rule"),
    [
        ("adamw", "lion"),
        ("adamw", "sgd"),
        ("lion", "adamw"),
        ("lion", "sgd_nesterov"),
        ("sgd", "adam"),
        ("sgd_nesterov", "lion"),
        ("adam", "adamw"),
    ],
)


@across_rules
@either_way
def test_another_rules_state_is_refused(device, tmp_path, carry, saved, rule):
    source = ours(saved, make_params(FP32, device))
    target, untouched = (ours(rule, make_params(FP32, device)) for _ in range(2))
    for opt in (source, target, untouched):
        train(opt, [0])
    for p, twin in zip(params_of(source), params_of(target), strict=True):
        p.data.copy_(twin)
    with pytest.raises(halfstep.Error, match=r"rule|lacks 'exp_avg|Use halfstep\.Adam"):
        carry(source, target, tmp_path)
    assert_go_on_alike(untouched, target)


@across_rules
def test_masters_alone_load_under_another_rule(device, tmp_path, saved, rule):
    source, target = ours(saved, mixed_params(device)), ours(rule, mixed_params(device))
    train(source, range(2))
    halfstep.save(tmp_path, source)
    halfstep.load(tmp_path, target, moments=False)
    for p, twin in zip(params_of(target), params_of(source), strict=True):
        assert raw(target.master(p).cpu()) == raw(source.master(twin).cpu())


def test_the_manifest_names_the_rule_its_settings_and_its_slots(tmp_path):
    opt = ours("sgd_nesterov", make_params(FP32, "cpu"))
    train(opt, [0])
    halfstep.save(tmp_path, opt)
    manifest = manifest_of(tmp_path)
    group, slots = manifest["groups"][0], manifest["tensors"][0]["slots"]
    assert (group["rule"], group["momentum"], group["nesterov"]) == ("sgd", 0.9, True)
    assert [slot["name"] for slot in slots] == ["master", "momentum_buffer"]
    assert "momentum 0.9, dampening 0, nesterov" in program("inspect", tmp_path).stdout


def complex_model(dtype, device, seed):
    values = [complex_noise(shape, seed, dtype) for shape in ((), (3,), (9, 7))]
    return nn.ParameterList(value.to(device).t() for value in values)


@pytest.mark.parametrize("rule", ["adam_amsgrad", "sgd", "lion"])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@either_way
def test_complex_parameters_resume_bit_for_bit(device, tmp_path, rule, dtype, carry):
    source, target = (ours(rule, complex_model(dtype, device, seed)) for seed in range(2))
    train(source, range(2))
    carry(source, target, tmp_path)
    for opt in (source, target):
        set_grads(params_of(opt), 3)
        step(opt)
    for p, twin in zip(params_of(target), params_of(source), strict=True):
        assert torch.equal(p, twin)
        torch.testing.assert_close(target.state[p], source.state[twin], rtol=0, atol=0)


def test_a_complex_parameter_loads_without_an_optimizer_and_is_exported_as_complex(tmp_path):
    model, other = (complex_model(torch.complex64, "cpu", seed) for seed in range(2))
    train(opt := ours("adam", model), [0])
    halfstep.save(tmp_path, opt, model)
    assert [t["shape"] for t in manifest_of(tmp_path)["tensors"]] == [[2], [3, 2], [7, 9, 2]]
    halfstep.load(tmp_path, None, other)
    program("export", tmp_path, tmp_path)
    for found in (other.state_dict(), load_file(tmp_path / "model.safetensors")):
        torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)

    wide = complex_model(torch.complex128, "cpu", 0)
    halfstep.save(tmp_path, ours("adam", wide), wide)
    assert "only complex64" in program("export", tmp_path, tmp_path, code=1).stderr

"""Every fused rule follows its equations, with the same bits however the work is done."""

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    DTYPES,
    FP32,
    INF,
    NAN,
    close_to,
    differences,
    make_param,
    make_params,
    mixed_params,
    named,
    set_grads,
    snapshot,
    step,
    train,
)
from rules import Equations, complex_noise, every_rule, ours, torchs, torchs_rules


@every_rule
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 20.0, "loss_scale": 8.0}], ids=str)
def test_masters_and_moments_follow_the_equations(device, rule, options):
    equations = Equations(ours(rule, mixed_params(device), **options))
    equations.train(range(6))
    equations.check()


def test_each_group_has_its_own_formula(device):
    adams = [{"amsgrad": True}, {"decoupled_weight_decay": True}, {"weight_decay": 0.0}]
    sgds = [{"momentum": 0.0}, {"dampening": 0.0, "nesterov": True}, {"maximize": True}]
    for rule, settings in (("adam", adams), ("sgd_dampened", sgds)):
        pairs = zip(make_params(BF16, device), settings, strict=True)
        equations = Equations(ours(rule, [{"params": [p], **own} for p, own in pairs]))
        equations.train(range(4))
        equations.check()


@pytest.mark.parametrize(
    ("rule", "key", "on"),
    [("adamw", "amsgrad", True), ("adam", "weight_decay", 0.5), ("sgd_dampened", "momentum", 0.9)],
)
def test_a_setting_may_be_turned_on_and_off_in_mid_run(device, rule, key, on):
    equations = Equations(ours(rule, mixed_params(device), **{key: 0}))
    for phase, value in enumerate([0, on, 0, on]):
        equations.opt.param_groups[0][key] = value
        equations.train([2 * phase, 2 * phase + 1])
        equations.check()


@every_rule
def test_a_skipped_step_changes_nothing_even_if_it_is_the_first(device, rule):
    skipping, plain = (ours(rule, mixed_params(device)) for _ in range(2))
    train(skipping, range(4), overflow_at={0, 2})
    train(plain, [1, 3])
    assert not differences(snapshot(skipping), snapshot(plain))


@every_rule
def test_a_tensor_lr_gives_the_bits_of_the_same_number(device, rule):
    lr = torch.tensor([1.0], device=device)
    by_tensor, by_number = (
        ours(rule, make_params(BF16, device), lr=learning_rate) for learning_rate in (lr, 1.0)
    )
    for seed, learning_rate in enumerate([0.5, 0.125]):
        lr.fill_(learning_rate)
        by_number.set_lr(learning_rate)
        train(by_tensor, [seed])
        train(by_number, [seed])
    assert not differences(snapshot(by_tensor), snapshot(by_number))


@every_rule
def test_bits_depend_on_neither_instruction_set_nor_threads(rule, monkeypatch, set_threads):
    def run(isa, threads):
        monkeypatch.setenv("HALFSTEP_ISA", isa)
        set_threads(threads)
        params = [*mixed_params("cpu", [(1,), (63,), (4099,)]), make_param((150_001,), BF16, "cpu")]
        opt = ours(rule, params, max_grad_norm=2.0, loss_scale=3.0)
        train(opt, range(2))
        return snapshot(opt)

    expected = run("baseline", 1)
    for isa in halfstep.backends()["cpu_available"]:
        assert not differences(run(isa, 3), expected)


def test_lion_leaves_a_weight_with_no_gradient_signal_alone(device):
    p = torch.nn.Parameter(torch.ones(3, device=device))
    p.grad = torch.tensor([0.0, 1e-30, -5.0], device=device)
    step(ours("lion", [p], lr=0.25, weight_decay=0))
    assert p.tolist() == [1.0, 0.75, 1.25]


@pytest.mark.parametrize(
    ("rule", "moments"), [("sgd", 0), ("sgd_nesterov", 1), ("lion", 1), ("adam_amsgrad", 3)]
)
def test_a_rule_holds_only_the_moments_that_it_uses(device, rule, moments):
    opt = ours(rule, [make_param((4096,), BF16, device)])
    train(opt, [0])
    assert (opt.memory()["masters"], opt.memory()["moments"]) == (2 * 4096, 4 * 4096 * moments)


@every_rule
def test_a_sparse_gradient_is_refused_with_the_way_out(device, rule):
    table = torch.nn.Embedding(10, 4, sparse=True, device=device)
    table(torch.tensor([1, 2], device=device)).sum().backward()
    opt = ours(rule, table)
    before = snapshot(opt)
    with pytest.raises(halfstep.StepError, match=r"'weight'.*sparse=False"):
        opt.step()
    assert not differences(snapshot(opt), before)


@pytest.mark.parametrize(
    ("rule", "settings", "message"),
    [
        ("sgd", {"nesterov": True}, "Nesterov momentum requires a momentum and zero dampening"),
        ("sgd_nesterov", {"dampening": 0.5}, "Nesterov momentum requires"),
        ("sgd", {"momentum": INF}, "Invalid momentum value"),
        ("sgd", {"differentiable": True}, "differentiable"),
        ("lion", {"betas": (0.9, 1.0)}, "Invalid beta parameter at index 1: 1.0"),
        ("lion", {"betas": 0.9}, "two numbers"),
        ("ademamix", {"betas": (0.9, 0.99)}, "3 numbers"),
        ("ademamix", {"betas": (0.9, 0.99, 1.0)}, "Invalid beta parameter at index 2: 1.0"),
        ("ademamix", {"alpha": -1}, "Invalid alpha value: -1"),
        ("ademamix", {"t_alpha_beta3": NAN}, "Invalid t_alpha_beta3 value"),
        ("adam", {"lr": torch.tensor(1j)}, "lr must be a real number"),
    ],
)
def test_a_bad_setting_is_refused_at_the_start_and_in_mid_run(rule, settings, message):
    with pytest.raises(halfstep.Error, match=message):
        ours(rule, make_params(FP32, "cpu"), **settings)
    opt = ours(rule, make_params(FP32, "cpu"))
    train(opt, [0])
    before = snapshot(opt)
    opt.param_groups[0].update(settings)
    with pytest.raises(halfstep.Error, match=message):
        opt.step()
    assert not differences(snapshot(opt), before)


@pytest.mark.slow
def test_the_last_of_over_two_billion_elements_is_updated():
    """It needs 9 GB: the gradient's zeros are pages that were never written."""
    count = 2**31 + 4099
    p = torch.nn.Parameter(torch.ones(count, dtype=BF16))
    p.grad = torch.from_numpy(pytest.importorskip("numpy").zeros(count, "int16")).view(BF16)
    places = [0, 2**31 - 1, 2**31, count - 1]
    p.grad[places] = torch.tensor([1.0, 2.0, 2.0, 4.0], dtype=BF16)
    assert step(halfstep.SGD([p], lr=0.125)).grad_norm == 5
    assert p.detach()[places].tolist() == [0.875, 0.75, 0.75, 0.5]
    assert sum((part != 1).sum().item() for part in p.detach().split(2**24)) == len(places)


# Complex parameters


def complex_params(dtype, device):
    """A scalar, nothing, and a matrix that is not row-major."""
    values = [complex_noise(shape, 7, dtype) for shape in ((), (0,), (5,), (67, 71))]
    return [torch.nn.Parameter(value.to(device).t()) for value in values]


def set_complex_grads(params, seed):
    for i, p in enumerate(params):
        p.grad = complex_noise(p.shape, 10 * seed + i, p.dtype).to(p.device)


@torchs_rules
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_parameters_step_as_in_torch(device, rule, dtype):
    params, twins = complex_params(dtype, device), complex_params(dtype, device)
    opt, torch_opt = ours(rule, params, max_grad_norm=50.0), torchs(rule, twins)
    for seed in range(3):
        set_complex_grads(params, seed)
        set_complex_grads(twins, seed)
        norm = torch.nn.utils.clip_grad_norm_(twins, 50.0)
        torch_opt.step()
        assert step(opt).grad_norm == close_to(norm.item(), 1e-5)
    for p, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(p, twin)
        assert torch.equal(opt.master(p), p)
        for key, expected in torch_opt.state[twin].items():
            wanted = expected.double() if key == "step" else expected
            torch.testing.assert_close(opt.state[p][key], wanted, check_device=False)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("rule", ["lion", "adam_amsgrad"])
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64], ids=str)
def test_a_complex_parameter_has_the_bits_of_its_two_parts(device, rule, dtype):
    p = torch.nn.Parameter(complex_noise((33, 5), 0, dtype).to(device))
    parts = torch.nn.Parameter(torch.view_as_real(p.detach()).clone())
    opts = [ours(rule, [param], max_grad_norm=1.0) for param in (p, parts)]
    for seed in range(3):
        set_complex_grads([p], seed)
        parts.grad = torch.view_as_real(p.grad).clone()
        assert step(opts[0]).grad_norm == step(opts[1]).grad_norm
    assert torch.equal(torch.view_as_real(p.detach()), parts)
    assert torch.equal(
        torch.view_as_real(opts[0].state[p]["exp_avg"]), opts[1].state[parts]["exp_avg"]
    )


def test_a_conjugated_gradient_is_stepped_and_clipped_by_its_values(device):
    p = torch.nn.Parameter(torch.zeros(1, dtype=torch.complex64, device=device))
    p.grad = torch.tensor([3 + 4j], device=device).conj()
    step(halfstep.SGD([p], lr=1.0))
    assert p.item() == -3 + 4j
    assert halfstep.clip_grad_norm_([p], 2.5).item() == 5
    assert p.grad.item() == pytest.approx(1.5 - 2j)


def test_a_nan_in_an_imaginary_part_skips_the_step(device):
    params = [make_param((3,), dtype, device) for dtype in (*DTYPES, torch.complex64)]
    opt = ours("adam", named(params))
    set_grads(params, 0)
    params[-1].grad[1] = complex(1, NAN)
    assert [(found.name, found.nans) for found in step(opt).non_finite] == [("layer4.weight", 1)]


@pytest.mark.parametrize("norm_type", [1, 3, INF])
def test_complex_parameters_take_only_the_two_norm(norm_type):
    with pytest.raises(halfstep.ArgumentError, match=r"complex.*norm_type"):
        ours("sgd", complex_params(torch.complex64, "cpu"), norm_type=norm_type)

"""Muon in one process, beside its equations in float64 and beside torch's."""

import copy

import pytest
import torch
from torch import nn

import halfstep
from halfstep import ArgumentError
from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    INF,
    close_to,
    differences,
    exact_norm,
    make_params,
    noise,
    rounded,
    same_bits,
    set_grads,
    snapshot,
    step,
    train,
    wide,
)
from orthogonal import QUINTIC, ROUNDING, conditioned, direction, distance, muon

SHAPES = ((24, 40), (70, 33), (1, 50), (19, 1))
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has none")
FORMATS = [
    {},
    {"moments": "bf16"},
    {"moments": "8bit"},
    {"moments": "8bit", "master_weights": False},
]


def update_of(gradient, device="cpu", build=muon, group=None, **options):
    """What one step at a learning rate of 1 takes from a weight of zeros."""
    p = nn.Parameter(torch.zeros_like(gradient, device=device))
    p.grad = gradient.to(device, copy=True)
    build([{"params": [p], **(group or {})}], lr=1.0, **options).step()
    return -wide(p)


@pytest.mark.parametrize("nesterov", [True, False])
def test_it_follows_its_equations_under_a_loss_scale_and_a_clip(device, dtype, nesterov):
    params = make_params(dtype, device, SHAPES)
    scale = 64.0 if dtype == FP16 else None
    opt = muon(params, momentum=0.75, nesterov=nesterov, max_grad_norm=1.0, loss_scale=scale)
    momenta = [0] * len(params)
    for seed in range(3):
        set_grads(params, seed, opt.loss_scale * 2**seed)
        grads = [wide(p.grad) / opt.loss_scale for p in params]
        before, norm = [wide(opt.master(p)) for p in params], exact_norm(grads)
        assert step(opt).grad_norm == close_to(norm)
        for i, p in enumerate(params):
            g = grads[i] / (norm + 1e-6)
            momenta[i] = 0.75 * momenta[i] + 0.25 * g
            exact = direction(0.75 * momenta[i] + 0.25 * g if nesterov else momenta[i])
            found = (before[i] * (1 - 0.02 * 0.1) - wide(opt.master(p))) / 0.02
            assert distance(found, exact) < (1e-10 if dtype == FP64 else ROUNDING)
            assert distance(opt.state[p]["momentum_buffer"], momenta[i]) < 1e-6
            assert same_bits(p, rounded(opt.master(p), dtype))


@needs_torchs
@pytest.mark.parametrize("condition", [3, 1e2, 1e4])
@pytest.mark.parametrize("shape", [(96, 96), (64, 256), (400, 48)])
def test_it_is_as_close_to_float64_and_to_torch_as_torch_is_to_float64(device, shape, condition):
    gradient = conditioned(shape, condition, 0)
    ours, torchs = update_of(gradient, device), update_of(gradient, build=torch.optim.Muon)
    exact = direction(gradient)
    # A GPU takes torch's very products, so its error is another draw of the same size.
    assert distance(ours, exact) < distance(torchs, exact) * (1 if device.type == "cpu" else 1.05)
    # Two independent errors of one size differ by the root of two.
    assert distance(ours, torchs) < 1.5 * distance(torchs, exact)


@pytest.mark.parametrize("shape", [(400, 420), (900, 390)])
def test_symmetric_products_and_the_gram_form_are_exact_in_float64(shape):
    gradient = wide(conditioned(shape, 1e3, 0))
    assert distance(update_of(gradient), direction(gradient)) < 1e-10


def test_a_matrix_with_symmetric_products_in_panels_is_right_to_rounding():
    gradient = noise((390, 450), 0)
    assert distance(update_of(gradient), direction(gradient)) < ROUNDING


def test_the_products_have_no_beta_that_depends_on_the_gradient(monkeypatch):
    """oneDNN would compile a kernel for each, and keep a thousand of them."""
    betas, addmm = set(), torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *a, **k: betas.add(k["beta"]) or addmm(*a, **k))
    update_of(noise((20, 30), 0))
    assert betas == {0, 1}


@needs_torchs
@pytest.mark.parametrize("to_torch", [True, False])
def test_state_dicts_pass_to_and_from_torch(device, to_torch):
    params = make_params(FP32, device, SHAPES[:2])
    twins = copy.deepcopy(params)
    settings = {"lr": 0.05, "momentum": 0.5, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}
    first, second = (muon, torch.optim.Muon) if to_torch else (torch.optim.Muon, muon)
    saver, loader = first(params, **settings), second(twins)
    set_grads(params, 0)
    saver.step()
    loader.load_state_dict(copy.deepcopy(saver.state_dict()))
    for own, opt in ((params, saver), (twins, loader)):
        for p in own:
            p.data.zero_()
        set_grads(own, 1)
        opt.step()
    for p, twin in zip(params, twins, strict=True):
        assert distance(twin, p) < ROUNDING
        momenta = loader.state[twin]["momentum_buffer"], saver.state[p]["momentum_buffer"]
        torch.testing.assert_close(*momenta, check_device=False)


def test_a_zero_gradient_only_decays_and_none_does_nothing(device):
    params = make_params(FP32, device, SHAPES)
    before = [p.detach().clone() for p in params]
    for p in params[1:]:
        p.grad = torch.zeros_like(p)
    muon(params, eps=0.0).step()
    assert same_bits(params[0], before[0])
    for p, old in zip(params[1:], before[1:], strict=True):
        torch.testing.assert_close(p.detach(), old * (1 - 0.02 * 0.1), rtol=2e-7, atol=0)


@pytest.mark.parametrize("size", [1e-4, 1e15])
def test_the_size_of_a_gradient_does_not_matter(device, size):
    gradient = noise((20, 30), 0)
    assert distance(update_of(gradient * size, device), direction(gradient)) < ROUNDING


def test_a_skipped_step_changes_nothing(device):
    opt = muon(make_params(FP16, device, SHAPES), loss_scale="dynamic")
    train(opt, [0, 1], overflow_at=[0])
    params = opt.param_groups[0]["params"]
    set_grads(params, 2)
    assert not step(opt).skipped
    before = snapshot(opt)
    params[1].grad[0, 0] = INF
    assert step(opt).skipped
    assert differences(before, snapshot(opt)) == []


@pytest.mark.parametrize("kind", ["original", "match_rms_adamw", "spectral_unclamped"])
def test_each_scale_and_maximize(device, kind):
    for shape in SHAPES:
        gradient = wide(noise(shape, 0))
        found = update_of(gradient, device, adjust_lr_fn=kind, maximize=True)
        assert distance(-found, direction(gradient, kind)) < 1e-10


def test_coefficients_by_list_and_a_short_list_repeats_its_last(device):
    gradient, cubic = wide(noise((12, 40), 0)), (1.5, -0.5, 0.0)
    for options, steps in [
        ({"ns_coefficients": [QUINTIC, cubic]}, [QUINTIC, cubic]),
        ({"ns_coefficients": [QUINTIC, cubic], "ns_steps": 4}, [QUINTIC, *3 * [cubic]]),
        ({"ns_coefficients": cubic, "ns_steps": 9}, 9 * [cubic]),
        ({"ns_steps": 0}, []),
    ]:
        found = update_of(gradient, device, **options)
        assert distance(found, direction(gradient, steps=steps)) < 1e-10
        assert same_bits(update_of(gradient, device, group=options), found)


@pytest.mark.parametrize(("steps", "spread"), [(5, 0.16), (8, 1e-3)])
def test_polar_express_takes_singular_values_to_one(steps, spread):
    gradient = wide(conditioned((30, 50), 300, 0))
    found = update_of(gradient, ns_coefficients="polar_express", ns_steps=steps)
    assert (torch.linalg.svdvals(found) - 1).abs().max() < spread
    assert (torch.linalg.svdvals(update_of(gradient, ns_steps=steps)) - 1).abs().max() > 0.25


def test_blocks_stacks_and_kernels_are_the_matrices_that_they_hold(device):
    def check(shape, group, split, join):
        gradient = wide(noise(shape, 0))
        exact = join([direction(matrix) for matrix in split(gradient)]).reshape(shape)
        assert distance(update_of(gradient, device, group=group), exact) < 1e-10

    sizes = (16, 4, 5)
    check((25, 9), {"blocks": sizes}, lambda g: g.split(sizes), torch.cat)
    check((9, 25), {"blocks": sizes}, lambda g: g.split(sizes, 1), lambda m: torch.cat(m, 1))
    check((3, 7, 11), {"stacked": True}, torch.unbind, torch.stack)
    check((2, 3, 7, 11), {"stacked": True}, lambda g: g.flatten(0, 1), torch.stack)
    check((8, 5, 3, 3), {}, lambda g: [g.flatten(1)], torch.cat)
    check((8, 5, 3), {"stacked": False}, lambda g: [g.flatten(1)], torch.cat)


def test_the_order_of_a_weight_in_memory_does_not_matter(device):
    for shape, arrange in [
        ((8, 5, 3, 3), lambda t: t.contiguous(memory_format=torch.channels_last)),
        ((8, 13), lambda t: t.t().contiguous().t()),
    ]:
        gradient = noise(shape, 0)
        assert same_bits(update_of(arrange(gradient), device), update_of(gradient, device))


@pytest.mark.parametrize("options", FORMATS[1:], ids=str)
def test_low_precision_momentum_stays_near_the_exact_one(device, options):
    moved = []
    for own in ({}, options):
        params = [nn.Parameter(torch.zeros(90, 130, dtype=BF16, device=device))]
        opt = muon(params, **own)
        train(opt, range(6))
        moved.append(opt.master(params[0]))
    assert distance(*moved) < 2 * ROUNDING


@pytest.mark.parametrize(("options", "most"), [({}, 10), ({"moments": "8bit"}, 7.2)])
def test_the_bytes_of_a_parameter_with_its_gradient(options, most):
    params = make_params(BF16, "cpu", [(128, 256)] * 3)
    opt = muon(params, **options)
    train(opt, [0])
    for p in params:
        arrays = [value for key, value in opt.state[p].items() if key != "step"]
        assert sum(t.nbytes for t in (p, p.grad, *arrays)) <= most * p.numel()


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_run_resumes_bit_for_bit(device, options, tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(70, 90), nn.Linear(90, 70), nn.Linear(70, 3))
        model.to(device, BF16)
        return muon(model, max_grad_norm=1.0, blocks={"0.weight": (60, 30)}, **options), model

    run, by_file, by_dict = build(), build(), build()
    train(run[0], range(2))
    halfstep.save(tmp_path, *run)
    halfstep.load(tmp_path, *by_file)
    by_dict[1].load_state_dict(run[1].state_dict())
    by_dict[0].load_state_dict(copy.deepcopy(run[0].state_dict()))
    for opt, _ in (run, by_file, by_dict):
        train(opt, [2])
        assert differences(snapshot(opt), snapshot(run[0])) == []


def test_a_group_of_any_optimizer_may_have_the_rule_and_change_its_settings(device):
    matrix, vector = make_params(FP64, device, [(9, 14), (5,)])
    groups = [{"params": [vector]}, {"params": [matrix], "rule": "muon", "momentum": 0.0}]
    opt = halfstep.AdamW(groups, lr=1.0, weight_decay=0.0)
    opt.param_groups[1].update(lr=1.0, weight_decay=0.0)
    for count in (5, 2):
        opt.param_groups[1]["ns_steps"] = count
        before = wide(matrix)
        train(opt, [count])
        exact = direction(matrix.grad, steps=count * [QUINTIC])
        assert distance(before - wide(matrix), exact) < 1e-10


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, "'w'.*adamw"),
        ((2, 3, 4), {}, "'w'.*stacked"),
        ((6, 4), {"blocks": (2, 3)}, "'w'"),
        ((6, 4), {"blocks": (6, 0)}, "block"),
        ((6, 4), {"momentum": 1.5}, "momentum"),
        ((6, 4), {"ns_steps": 100}, "less than 100"),
        ((6, 4), {"ns_coefficients": (1, 2)}, "exactly 3"),
        ((6, 4), {"ns_coefficients": "polar"}, "polar_express"),
        ((6, 4), {"ns_coefficients": (3.4, 4.7, 2.0)}, "coefficients"),
        ((6, 4), {"ns_coefficients": (3.4, float("nan"), 2.0)}, "coefficient"),
        ((6, 4), {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
    ],
)
def test_what_it_cannot_do_is_refused_when_it_is_built(shape, options, message):
    with pytest.raises(ArgumentError, match=message):
        muon([{"params": [("w", nn.Parameter(torch.ones(shape)))], **options}])

"""Bad input gives an error that names it, before anything changes."""

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP32,
    INF,
    NAN,
    adamw,
    differences,
    make_param,
    make_params,
    named,
    set_grads,
    snapshot,
    train,
    with_reference,
)

BAD_GROUP_SETTINGS = [
    ("lr", -1e-3),
    ("lr", NAN),
    ("lr", INF),
    ("lr", torch.tensor(-1.0)),
    ("lr", torch.tensor([0.1, 0.2])),
    ("betas", (1.0, 0.999)),
    ("betas", (0.9, 1.0)),
    ("betas", (-0.1, 0.999)),
    ("betas", (0.9, NAN)),
    ("betas", (0.9,)),
    ("eps", -1e-8),
    ("eps", NAN),
    ("weight_decay", -0.1),
    ("weight_decay", NAN),
    ("weight_decay", INF),
    ("differentiable", True),
]
BAD_OPTIMIZER_SETTINGS = [
    ("max_grad_norm", -1.0),
    ("max_grad_norm", NAN),
    ("norm_type", 0.5),
    ("norm_type", -INF),
    ("norm_type", NAN),
    ("loss_scale", 0.0),
    ("loss_scale", -8.0),
    ("loss_scale", INF),
    ("loss_scale", NAN),
    ("loss_scale", "static"),
    ("max_skipped_steps", 0),
    ("max_skipped_steps", -1),
]


def naming(setting):
    """A pattern for a setting's name. A message may speak of one beta, or of the loss scale."""
    return setting.replace("betas", "beta").replace("_", "[_ ]")


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (halfstep.ArgumentError, ValueError),
        (halfstep.ArgumentTypeError, TypeError),
        (halfstep.StepError, RuntimeError),
        (halfstep.NonFiniteError, RuntimeError),
    ],
)
def test_errors_can_be_caught_as_halfsteps_or_as_torchs(error, builtin):
    assert issubclass(error, halfstep.Error)
    assert issubclass(error, builtin)


@pytest.mark.parametrize(("key", "value"), BAD_GROUP_SETTINGS + BAD_OPTIMIZER_SETTINGS, ids=str)
def test_constructor_names_a_bad_setting(device, key, value):
    with pytest.raises(halfstep.ArgumentError, match=naming(key)):
        adamw(make_params(BF16, device), **{key: value})


@pytest.mark.parametrize(("key", "value"), BAD_GROUP_SETTINGS, ids=str)
def test_a_group_with_a_bad_setting_is_not_added(device, key, value):
    first, *rest = make_params(BF16, device)
    with pytest.raises(halfstep.ArgumentError, match=naming(key)):
        adamw([{"params": [first]}, {"params": rest, key: value}])
    opt = adamw([first])
    with pytest.raises(halfstep.ArgumentError, match=naming(key)):
        opt.add_param_group({"params": rest, key: value})
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize(("key", "value"), BAD_GROUP_SETTINGS, ids=str)
def test_a_bad_setting_put_in_the_last_group_later_stops_the_whole_step(device, key, value):
    first, *rest = make_params(BF16, device)
    opt, reference = with_reference([{"params": [first]}, {"params": rest}])
    reference.train([0])
    before, good = snapshot(opt), opt.param_groups[1][key]
    opt.param_groups[1][key] = value
    with pytest.raises(halfstep.ArgumentError, match=naming(key)):
        opt.step()
    assert not differences(snapshot(opt), before)

    opt.param_groups[1][key] = good
    reference.train([1])
    reference.check()


def test_an_error_shows_the_value_it_refuses(device):
    with pytest.raises(halfstep.ArgumentError, match=r"-0\.125"):
        adamw(make_params(BF16, device), lr=-0.125)


@pytest.mark.parametrize("lr", [-1.0, NAN])
def test_set_lr_refuses_a_bad_lr(device, lr):
    opt = adamw(make_params(BF16, device), lr=0.5)
    with pytest.raises(halfstep.ArgumentError, match="lr"):
        opt.set_lr(lr)
    assert opt.get_lr() == 0.5


@pytest.mark.parametrize("multiplier", [NAN, INF])
def test_a_non_finite_grad_multiplier_is_refused(device, multiplier):
    opt = adamw(make_params(BF16, device))
    train(opt, [0])
    before = snapshot(opt)
    with pytest.raises(halfstep.ArgumentError, match="grad_multiplier"):
        opt.step(grad_multiplier=multiplier)
    assert not differences(snapshot(opt), before)


@pytest.mark.parametrize(
    "make",
    [
        lambda device: torch.zeros(3, dtype=torch.int32, device=device),
        lambda device: torch.zeros(3, dtype=torch.bool, device=device),
        lambda device: torch.zeros(3, dtype=torch.complex64, device=device).conj(),
        lambda device: torch.zeros(3, device=device).to(torch.float8_e4m3fn).requires_grad_(),
        lambda device: torch.zeros(3, device=device).to_sparse().requires_grad_(),
        lambda device: torch.zeros(3, device="meta", requires_grad=True),
        lambda device: torch.zeros(3, device=device, requires_grad=True) * 2,
    ],
    ids=["integer", "bool", "conjugated", "fp8", "sparse", "meta", "non_leaf"],
)
def test_a_parameter_that_cannot_be_stepped_is_refused_by_name(device, make):
    params = [make_param((3,), FP32, device), make(device)]
    with pytest.raises(halfstep.ArgumentError, match=r"layer1\.weight"):
        adamw(named(params))
    with pytest.raises(halfstep.ArgumentError, match=r"param_groups\[0\]\[1\]"):
        adamw(params)


def test_a_parameter_that_overlaps_itself_is_refused_by_name(device):
    p = torch.nn.Parameter(torch.ones(4, device=device).expand(3, 4))
    set_grads([p], 0)
    with pytest.raises(halfstep.Error, match=r"layer0\.weight"):
        adamw(named([p])).step()
    assert (p == 1).all()


def test_a_parameter_whose_storage_was_freed_is_refused_by_name(device):
    params = make_params(FP32, device)
    opt = adamw(named(params))
    train(opt, [0])
    storage = params[1].untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    try:
        with pytest.raises(halfstep.Error, match=r"layer1\.weight"):
            opt.step()
    finally:
        storage.resize_(size)  # Or printing it in a failure report would crash.


@pytest.mark.parametrize(
    "arrange",
    [
        lambda p: p,
        lambda p: [p, 3.0],
        lambda p: [{"params": {p}}],
        lambda p: [{"params": [p, "bias"]}],
    ],
    ids=["bare_tensor", "number", "set_in_a_group", "string_in_a_group"],
)
def test_params_of_the_wrong_type_are_a_type_error(device, arrange):
    with pytest.raises(halfstep.ArgumentTypeError):
        adamw(arrange(make_param((3,), FP32, device)))


@pytest.mark.parametrize("params", [[], torch.nn.ReLU()], ids=["list", "module"])
def test_having_no_parameters_is_refused(params):
    with pytest.raises(halfstep.ArgumentError, match="param"):
        adamw(params)


def test_a_sparse_gradient_is_refused_by_name_and_stops_the_whole_step(device):
    embedding = torch.nn.Embedding(10, 4, sparse=True, device=device)
    dense = make_param((5,), FP32, device)
    opt = adamw([("dense", dense), ("table", embedding.weight)])
    train(opt, [0])
    embedding.zero_grad()
    embedding(torch.tensor([1, 2], device=device)).sum().backward()
    before = snapshot(opt)
    with pytest.raises(halfstep.StepError, match=r"(?s)table.*sparse|sparse.*table"):
        opt.step()
    assert not differences(snapshot(opt), before)


def test_a_refused_first_step_makes_no_state(device):
    params = make_params(FP32, device)
    opt = adamw(params)
    set_grads(params, 0)
    params[2].grad = params[2].grad.to_sparse()
    with pytest.raises(halfstep.StepError):
        opt.step()
    assert not opt.state
    assert opt.report is None


def test_a_gradient_of_another_size_is_refused_by_name(device):
    params = make_params(FP32, device)
    opt = adamw(named(params))
    train(opt, [0])
    before = snapshot(opt)
    params[2].grad.data = torch.ones(5, device=device)
    with pytest.raises(halfstep.Error, match=r"layer2\.weight"):
        opt.step()
    assert not differences(snapshot(opt), before)

"""Saving and loading in one process: what comes back, and the options."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import halfstep
from checkpoints import Run, Small, raw, stored_bytes
from helpers import BF16, DTYPES, FP16, FP32, adamw, make_model, rounded, same_bits, train


def scaled(model):
    scale = halfstep.DynamicLossScale(init_scale=256, growth_interval=3)
    return Run(model, loss_scale=scale, max_grad_norm=1.0)


def weights(model):
    return {name: raw(tensor) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("steps_before_load", [0, 1])
@pytest.mark.parametrize("steps_before_save", [0, 4])
def test_a_resumed_run_equals_an_unbroken_one(
    tmp_path, device, dtype, steps_before_save, steps_before_load
):
    run = scaled(Small(dtype, device)).train(range(steps_before_save), overflow_at=[1])
    assert run.save(tmp_path) is None
    resumed = scaled(Small(dtype, device, seed=1)).train([9] * steps_before_load)
    resumed.opt.set_lr(0.5)
    assert resumed.load(tmp_path) is None
    for each in (run, resumed):
        each.train(range(4, 9), overflow_at=[6])
    assert resumed.state() == run.state()


def test_a_save_changes_nothing(tmp_path, device):
    run = Run(Small(FP16, device)).train([0])
    before = run.state()
    run.save(tmp_path)
    assert run.state() == before


def test_a_weight_edited_since_the_last_step_is_saved_as_edited(tmp_path, device, half):
    run, resumed = Run(Small(half, device)).train([0]), Run(Small(half, device, seed=1))
    with torch.no_grad():
        run.model.head.bias.fill_(3)
    run.save(tmp_path)
    resumed.load(tmp_path)
    assert resumed.model.head.bias.tolist() == 7 * [3]
    assert resumed.train([1]).state() == run.train([1]).state()


def test_a_load_after_forward_makes_backward_fail_rather_than_use_other_weights(tmp_path):
    run = Run().train([0])
    run.save(tmp_path)
    loss = run.model.head.bias.square().sum()
    run.load(tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_groups_get_their_settings_and_keep_their_tensors(tmp_path):
    def build(lr, **settings):
        model = make_model(BF16, "cpu")
        groups = [{"params": model[0].parameters(), **settings}, {"params": model[2].parameters()}]
        return adamw(groups, model=model, lr=lr), model

    settings = {"betas": (0.5, 0.75), "eps": 0.125, "maximize": True, "own": {"a": (1, None)}}
    halfstep.save(tmp_path, *build(0.25, **settings))
    lr = torch.tensor(1.0)
    opt, model = build(lr)
    halfstep.load(tmp_path, opt, model)
    assert settings.items() <= opt.param_groups[0].items()
    assert opt.param_groups[1]["betas"] == (0.9, 0.999)
    assert opt.param_groups[0]["lr"] is lr
    assert lr.item() == 0.25


@pytest.mark.parametrize("other", DTYPES, ids=str)
def test_a_model_of_another_dtype_gets_the_masters(tmp_path, half, other):
    run, resumed = Run(Small(half)).train(range(2)), Run(Small(other, seed=1))
    run.save(tmp_path)
    resumed.load(tmp_path)
    p, q = run.model.conv.weight, resumed.model.conv.weight
    master = run.opt.master(p).to(torch.promote_types(other, FP32))
    assert same_bits(resumed.opt.master(q), master)
    assert same_bits(q, rounded(master, other))
    assert torch.equal(resumed.opt.state[q]["exp_avg_sq"], run.opt.state[p]["exp_avg_sq"])
    assert torch.equal(resumed.model.norm.running_mean, run.model.norm.running_mean.to(other))


@pytest.mark.parametrize("saved_with_moments", [True, False])
def test_without_moments_only_masters_and_the_scale_are_loaded(tmp_path, half, saved_with_moments):
    run = scaled(Small(half)).train(range(3), overflow_at=[1])
    run.save(tmp_path, moments=saved_with_moments)
    resumed = scaled(Small(half, seed=1)).train([5])
    resumed.opt.set_lr(0.5)
    p = resumed.model.conv.weight
    before = {key: raw(resumed.opt.state[p][key]) for key in ("step", "exp_avg", "exp_avg_sq")}
    resumed.load(tmp_path, moments=False)
    assert weights(resumed.model) == weights(run.model)
    assert same_bits(resumed.opt.master(p), run.opt.master(run.model.conv.weight))
    assert (resumed.opt.loss_scale, resumed.opt.get_lr()) == (128, 0.5)
    assert {key: raw(resumed.opt.state[p][key]) for key in before} == before


def test_a_checkpoint_without_moments_is_a_third_and_is_not_taken_for_a_whole_one(tmp_path):
    run = Run(make_model(BF16, "cpu")).train([0])
    run.save(tmp_path / "whole")
    run.save(tmp_path / "light", moments=False)
    assert 3 * sum(stored_bytes(tmp_path / "light")) == sum(stored_bytes(tmp_path / "whole"))
    with pytest.raises(halfstep.CheckpointError, match=r"without moments.*turn `moments` off"):
        run.load(tmp_path / "light")


def test_a_model_is_saved_and_loaded_without_an_optimizer(tmp_path, device, dtype):
    run = Run(Small(dtype, device)).train([0])
    run.save(tmp_path / "run")
    halfstep.save(tmp_path / "model", None, run.model)
    for name in ("run", "model"):
        model = Small(dtype, device, seed=1)
        halfstep.load(tmp_path / name, None, model)
        assert weights(model) == weights(run.model)
    with pytest.raises(halfstep.CheckpointError, match="without an optimizer"):
        run.load(tmp_path / "model")


def test_without_the_model_only_the_optimizers_parameters_are_loaded(tmp_path):
    run, resumed = Run().train([0]), Run(Small(seed=1))
    run.save(tmp_path)
    buffer = raw(resumed.model.norm.running_mean)
    halfstep.load(tmp_path, resumed.opt)
    assert same_bits(resumed.model.conv.weight, run.model.conv.weight)
    assert raw(resumed.model.norm.running_mean) == buffer


def test_buffers_of_any_type_and_strides_come_back(tmp_path):
    def build(start):
        model, values = nn.Module(), torch.arange(start, start + 12).view(3, 4)
        model.register_buffer("mask", values % 2 == 0)
        model.register_buffer("json", values.to(torch.uint8))
        model.register_buffer("transposed", values.t())
        model.register_buffer("every_other", values.float()[:, ::2])
        model.register_buffer("expanded", values[0].clone().expand(5, 4))
        model.register_buffer("rotations", values * 1j)
        model.register_buffer("nothing", torch.zeros(0, 3))
        model.register_buffer("cache", values.clone(), persistent=False)
        return model

    saved, loaded = build(0), build(1)
    halfstep.save(tmp_path, None, saved, extra="text")
    assert halfstep.load(tmp_path, None, loaded) == "text"
    assert weights(loaded) == weights(saved)
    assert loaded.cache[0, 0] == 1


def test_parameters_in_another_order_and_other_groups_are_matched_by_name(tmp_path):
    run, model = Run().train(range(2)), Small(seed=1)
    run.save(tmp_path)
    backwards = list(model.parameters())[::-1]
    resumed = Run(model)
    resumed.opt = adamw([{"params": backwards[:2]}, {"params": backwards[2:]}], lr=0.5)
    resumed.load(tmp_path)
    assert weights(resumed.train([2]).model) == weights(run.train([2]).model)


def test_names_are_those_without_wrappers(tmp_path):
    def wrapped(seed):
        model = Small(seed=seed)
        model.norm = checkpoint_wrapper(model.norm)
        model.conv = torch.compile(model.conv, backend="eager")
        return torch.compile(model, backend="eager")

    run, plain, again = Run(wrapped(0)).train([0]), Run(Small(seed=1)), Run(wrapped(2))
    run.save(tmp_path)
    plain.load(tmp_path)
    assert plain.state() == Run().train([0]).state()
    plain.save(tmp_path)
    again.load(tmp_path)
    assert again.state() == run.state()


@pytest.fixture
def changed(tmp_path):
    """A saved run, and one with a reshaped, a removed and two added tensors."""
    run, model = Run().train([0]), Small(seed=1, channels=4)
    run.save(tmp_path)
    model.head.bias = None
    model.gain = nn.Parameter(torch.ones(2, dtype=BF16))
    model.register_buffer("count", torch.zeros(()))
    return run, Run(model).train([1])


def test_one_error_lists_all_that_does_not_match(tmp_path, changed):
    _, run = changed
    before = run.state()
    with pytest.raises(halfstep.CheckpointError) as raised:
        run.load(tmp_path)
    for part in (
        "Missing from the checkpoint: 'count', 'gain'.",
        "Only in the checkpoint: 'head.bias'.",
        "'conv.weight' (BF16 [5, 3, 3, 3] there, BF16 [5, 4, 3, 3] here)",
        "`strict`",
    ):
        assert part in str(raised.value)
    assert run.state() == before


def test_without_strict_what_matches_is_loaded_and_the_rest_is_logged(tmp_path, changed, caplog):
    def state(run, name):
        p = run.model.get_parameter(name)
        return raw(p), {key: raw(value) for key, value in run.opt.state[p].items()}

    saved, run = changed
    expected = {name: state(run, name) for name in ("gain", "conv.weight")}
    expected |= {name: state(saved, name) for name in ("conv.bias", "embed.weight")}
    run.load(tmp_path, strict=False)
    assert {name: state(run, name) for name in expected} == expected
    assert all(name in caplog.text for name in ("gain", "count", "head.bias", "conv.weight"))


def test_a_copy_of_a_loaded_run_goes_on_alike(tmp_path):
    Run().train([0]).save(tmp_path)
    resumed = Run(Small(seed=1))
    resumed.load(tmp_path)
    assert copy.deepcopy(resumed).train([1]).state() == Run().train([0, 1]).state()


def test_a_bare_list_of_parameters_is_matched_by_position(tmp_path):
    saved, loaded = (adamw(make_model(BF16, "cpu", seed).parameters()) for seed in (0, 1))
    train(saved, [0])
    halfstep.save(tmp_path, saved)
    halfstep.load(tmp_path, loaded)
    torch.testing.assert_close(
        loaded.state_dict()["state"], saved.state_dict()["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize("form", [str, os.fsencode, lambda path: f"{path}/"])
def test_a_path_may_have_any_form_and_folders_that_are_not_there_yet(tmp_path, form):
    path = form(tmp_path / "new folder" / "schritt-ü")
    Run().save(path, extra=7)
    assert Run().load(path) == 7


def test_wrong_arguments_are_explained(tmp_path):
    run = Run()
    for call in (halfstep.save, halfstep.load):
        with pytest.raises(TypeError, match="first argument is the path"):
            call(run.opt, tmp_path)
        with pytest.raises(TypeError, match="must be a halfstep optimizer"):
            call(tmp_path, run.model, run.opt)
        with pytest.raises(TypeError, match="model"):
            call(tmp_path, run.opt, {"step": 3})
        with pytest.raises(ValueError, match="is not a path"):
            call("", run.opt)
    with pytest.raises(ValueError, match="nothing to save"):
        halfstep.save(tmp_path, None)
    assert not list(tmp_path.iterdir())

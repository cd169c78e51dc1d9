"""Runs move in from checkpoints that the real libraries wrote. tests/slow/peers made them."""

import argparse
import copy
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import halfstep
import low_precision
from halfstep import CheckpointError, convert
from halfstep.convert._files import read
from ranks import CPU, TESTS, on_ranks, rank

sys.path.append(str(TESTS / "slow" / "peers"))

import scenario
from scenario import AFTER, RUNS, build, check_continuation, load, state_of

DATA = TESTS / "data" / "peers"
MODEL_FILE = "mp_rank_00_model_states.pt"
RANK_FILE = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def saved(run):
    return torch.load(DATA / run / "optimizer.pt")


def everything(model, opt):
    state = opt.state_dict()
    return copy.deepcopy([model.state_dict(), state["state"]]), repr(state["param_groups"])


def assert_same(got, expected):
    torch.testing.assert_close(got[0], expected[0], rtol=0, atol=0)
    assert got[1] == expected[1]


def assert_loads_like_fixture(run, converter, source):
    expected, got = build(run), build(run)
    load(run, DATA, *expected)
    converter(source, got[1])
    assert_same(everything(*got), everything(*expected))


def assert_refused(run, converter, source, message, edit=None):
    """By an optimizer in mid-run, which is left as it was."""
    model, opt = build(run)
    opt.backward(model(1, "."))
    opt.step()
    if edit is not None:
        edit(model, opt)
    before = everything(model, opt)
    with pytest.raises(CheckpointError, match=message):
        converter(source, opt, *([model] if converter is convert.deepspeed_zero else []))
    assert_same(everything(model, opt), before)


@pytest.fixture
def zero(tmp_path):
    """The tag's folder in a copy of a ZeRO checkpoint."""
    return shutil.copytree(DATA / "zero2_bf16", tmp_path / "run") / "global_step4"


def rewrite(path, edit):
    """The source library's classes are not here to be pickled, so what holds them is dropped."""
    contents = copy.deepcopy(read(path))
    for key in ("loss_scaler", "zero_stage", "param_slice_mappings"):
        contents.get("optimizer_state_dict", {}).pop(key, None)
    edit(contents)
    torch.save(contents, path)


# What comes along.


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("run", RUNS)
def test_run_continues_as_in_the_source_library(run, after):
    check_continuation(run, after, DATA)


@on_ranks(3, CPU)
def test_ranks_load_together_or_not_at_all():
    check_continuation("zero2_bf16", "cuts", DATA, rank(), 3, zero=2)
    model, opt = build("zero2_bf16", zero=1)
    before = everything(model, opt)
    with pytest.raises(CheckpointError, match="absent is not a folder"):
        convert.deepspeed_zero(DATA / ("absent" if rank() == 1 else "zero2_bf16"), opt, model)
    assert_same(everything(model, opt), before)


def test_zero_fills_buffers_and_frozen_weights_only_of_a_given_model():
    start = scenario.Model("zero2_bf16", seed=1)
    model, opt = build("zero2_bf16")
    convert.deepspeed_zero(DATA / "zero2_bf16", opt)
    assert model.seen[0] == 2 and not torch.equal(model.second.bias, start.second.bias)
    convert.deepspeed_zero(DATA / "zero2_bf16", opt, model)
    assert model.seen[0] == 1 and torch.equal(model.second.bias, start.second.bias)


def test_zero_matches_by_name_in_any_order_and_grouping():
    expected = build("zero2_bf16")
    load("zero2_bf16", DATA, *expected)
    model = scenario.Model("zero2_bf16", seed=3)
    opt = halfstep.AdamW([{"params": [pair]} for pair in model.named_parameters()][::-1])
    convert.deepspeed_zero(DATA / "zero2_bf16" / "global_step4", opt)
    torch.testing.assert_close(state_of(model, opt), state_of(*expected), rtol=0, atol=0)
    lrs = {group["param_names"][0]: group["lr"] for group in opt.param_groups}
    assert (lrs["first.weight"], lrs["first.bias"]) == (1e-2, 3e-3)


def test_steps_that_the_source_library_skipped_count_for_the_report_alone():
    model, opt = build("zero2_fp16_aligned")
    load("zero2_fp16_aligned", DATA, model, opt)
    opt.backward(model(5, "."))
    opt.step()
    assert (opt.report.step, opt.state[model.gain]["step"]) == (5, 4)


def test_tensor_lr_is_set_in_place_and_a_schedulers_notes_come_along():
    source, learning_rate = saved("deepspeed_bf16"), torch.tensor(1.0, dtype=torch.float64)
    source["optimizer_state_dict"]["param_groups"][0]["initial_lr"] = 0.5
    _, opt = build("deepspeed_bf16")
    opt.param_groups[0]["lr"] = learning_rate
    convert.deepspeed_fp16(source, opt)
    assert opt.param_groups[0]["lr"] is learning_rate and learning_rate == 1e-2
    assert opt.param_groups[0]["initial_lr"] == 0.5


def test_masters_are_split_as_the_core_splits_them(half, tmp_path):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 0, 1e-40, 65519])
    master = torch.cat([ties, -ties, torch.randn(1000)])
    wide, by_core, by_us = (
        halfstep.AdamW([("w", torch.nn.Parameter(values))])
        for values in (master.clone(), *(torch.ones_like(master, dtype=half) for _ in range(2)))
    )
    halfstep.save(tmp_path / "wide", wide)
    halfstep.load(tmp_path / "wide", by_core)
    adam = torch.optim.AdamW([master]).state_dict()
    convert.megatron({"optimizer": adam, "fp32_from_fp16_params": [[master]]}, by_us)
    ours, cores = (opt.param_groups[0]["params"][0] for opt in (by_us, by_core))
    assert torch.equal(ours.view(torch.int16), cores.view(torch.int16))
    assert torch.equal(by_us.master(ours).view(torch.int32), master.view(torch.int32))


def test_loaded_dict_is_neither_changed_nor_kept():
    source = saved("megatron_fp16")
    model, opt = build("megatron_fp16")
    convert.megatron(source, opt)
    opt.backward(model(5, "."))
    opt.step()
    assert_loads_like_fixture("megatron_fp16", convert.megatron, source)


# Other forms of the same state.


def test_megatron_old_keys_and_empty_groups():
    new = saved("megatron_fp16")
    groups = new["optimizer"]["param_groups"]
    groups.insert(1, groups[0] | {"params": [], "lr": 9.0})
    new["fp32_from_fp16_params"].insert(1, [])
    new["optimizer_state_dict"] = new.pop("optimizer")
    new["fp32_from_fp16"] = new.pop("fp32_from_fp16_params")
    assert_loads_like_fixture("megatron_fp16", convert.megatron, new)


@pytest.mark.parametrize("place", ["common_step", "group"])
def test_megatron_step_count_kept_apart(place):
    source = saved("megatron_bf16")
    inner = source["optimizer"]
    (step,) = {int(entry.pop("step")) for entry in inner["state"].values()}
    if place == "common_step":
        inner["state"]["common_step"] = torch.tensor(float(step))
    else:
        inner["param_groups"] = [group | {"step": step} for group in inner["param_groups"]]
    assert_loads_like_fixture("megatron_bf16", convert.megatron, source)


def test_megatron_trainers_file_gives_the_scales_settings(tmp_path):
    args = argparse.Namespace(loss_scale_window=7, hysteresis=4, min_loss_scale=8.0, save=Path("a"))
    file = {"args": args, "rng_state": [np.random.RandomState(0).get_state()]}
    torch.save(file | {"optimizer": saved("megatron_fp16")}, tmp_path / "model_optim_rng.pt")
    scale = halfstep.DynamicLossScale()
    convert.megatron(tmp_path / "model_optim_rng.pt", build("megatron_fp16", loss_scale=scale)[1])
    got = scale.state_dict()
    assert (got["policy"], got["scale"], got["hysteresis_left"]) == ("megatron", 1024, 2)
    assert (got["growth_interval"], got["hysteresis"], got["min_scale"]) == (7, 4, 8)


def test_deepspeed_engines_file_gives_the_scales_settings():
    config = {"fp16": {"hysteresis": 4, "min_loss_scale": 8}}
    scale = halfstep.DynamicLossScale()
    _, opt = build("deepspeed_fp16", loss_scale=scale)
    convert.deepspeed_fp16({"optimizer": saved("deepspeed_fp16"), "ds_config": config}, opt)
    got = scale.state_dict()
    assert (got["policy"], got["hysteresis"], got["min_scale"]) == ("deepspeed_fp16", 4, 8)


def test_older_fp16_optimizer_cuts_at_every_overflow():
    source = saved("deepspeed_fp16")
    del source["cur_hysteresis"]
    scale = halfstep.DynamicLossScale("deepspeed_fp16", hysteresis=3)
    convert.deepspeed_fp16(source, build("deepspeed_fp16", loss_scale=scale)[1])
    scales = []
    for event in ".....o":
        scale.update(event == "o")
        scales.append(scale.scale)
    assert scales == [1024, 1024, 1024, 1024, 2048, 1024]


def test_static_scale_is_pinned():
    source = saved("deepspeed_fp16") | {"dynamic_loss_scale": False, "cur_scale": 128}
    model, opt = build("deepspeed_fp16", loss_scale="auto")
    convert.deepspeed_fp16(source, opt)
    opt.backward(model(5, "o"))
    opt.step()
    assert opt.report.skipped and opt.loss_scale == 128


def test_what_only_the_constructor_sets_is_warned_of(caplog):
    convert.deepspeed_fp16(saved("deepspeed_fp16"), build("deepspeed_fp16")[1])
    assert not caplog.text
    _, opt = build("deepspeed_fp16", loss_scale=None, max_grad_norm=None)
    convert.deepspeed_fp16(saved("deepspeed_fp16"), opt)
    assert "loss_scale='dynamic'" in caplog.text and "max_grad_norm=1.0" in caplog.text
    assert opt.loss_scale == 1


# Refusals.


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_callable_is_refused_and_not_run(tmp_path):
    marker = tmp_path / "marker"
    torch.save(saved("megatron_bf16") | {"note": Touch(marker)}, tmp_path / "file.pt")
    assert_refused("megatron_bf16", convert.megatron, tmp_path / "file.pt", r"pickles _?io\.open")
    assert not marker.exists()
    pickle.loads(pickle.dumps(Touch(marker))).close()
    assert marker.exists()


def test_reading_imports_no_source_library_and_allows_nothing_for_later(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)  # Importing it now raises.
    load("zero2_fp16_aligned", DATA, *build("zero2_fp16_aligned"))
    with pytest.raises(pickle.UnpicklingError):
        torch.load(DATA / "zero2_bf16" / "global_step4" / RANK_FILE.format(0), weights_only=True)


@pytest.mark.parametrize("how", ["relative", "absolute", "link", "null", "empty"])
def test_latest_cannot_lead_outside(how, zero):
    outside = shutil.copytree(zero, zero.parents[1] / "outside")
    (zero.parent / "link").symlink_to(outside)
    names = {"relative": "../outside", "absolute": str(outside), "null": "a\0", "empty": ""}
    (zero.parent / "latest").write_text(names.get(how, how))
    assert_refused("zero2_bf16", convert.deepspeed_zero, zero.parent, "latest")
    convert.deepspeed_zero(zero.parent, build("zero2_bf16")[1], tag="global_step4")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", "stage 3"),
        ("mp_rank_01_model_states.pt", "model-parallel"),
        ("layer_00-model_states.pt", "pipeline-parallel"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert-parallel"),
    ],
)
def test_other_kinds_of_zero_folder_are_named(name, message, zero):
    (zero / name).touch()
    assert_refused("zero2_bf16", convert.deepspeed_zero, zero, message)


def test_missing_or_cut_rank_file_is_named(zero):
    path = zero / RANK_FILE.format(1)
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused("zero2_bf16", convert.deepspeed_zero, zero, f"{path.name} cannot be read")
    path.unlink()
    assert_refused("zero2_bf16", convert.deepspeed_zero, zero, f"2 ranks, and lacks {path.name}")


def test_rank_file_of_another_save_is_refused(zero):
    def edit(file):
        file["optimizer_state_dict"]["base_optimizer_state"]["state"][1]["step"] += 1

    rewrite(zero / RANK_FILE.format(1), edit)
    assert_refused("zero2_bf16", convert.deepspeed_zero, zero, r"different saves.*\[4, 5\]")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda f: f["param_shapes"][0].update({"first.weight": (3, 5)}), r"'first.weight'.*3, 5"),
        (lambda f: f["param_shapes"][0].update({"first.weight": (9, 5)}), "add up to 85"),
        (lambda f: f["module"].pop("seen"), "lacks the buffer 'seen'"),
        (lambda f: f["module"].update(seen=torch.zeros(1)), r"'seen' has shape \[1\]"),
        (lambda f: f["module"].update(more=torch.zeros(1)), "model lacks.*'more'"),
        (lambda f: f.update(param_shapes=None), "convert.deepspeed_fp16"),
        (lambda f: f.update(param_shapes=[3]), "not in the layout of its library"),
    ],
)
def test_model_file_that_does_not_fit_is_refused(edit, message, zero):
    rewrite(zero / MODEL_FILE, edit)
    assert_refused("zero2_bf16", convert.deepspeed_zero, zero, message)


def test_zero_groups_with_other_settings_are_not_merged():
    model = scenario.Model("zero2_bf16", seed=2)
    with pytest.raises(CheckpointError, match="different groups"):
        convert.deepspeed_zero(DATA / "zero2_bf16", halfstep.AdamW(model))


def test_parameter_that_the_run_had_frozen_is_refused():
    def thaw(model, _):
        model.second.bias.requires_grad_()

    message = "Only in the optimizer: 'second.bias'.*frozen"
    assert_refused("zero2_bf16", convert.deepspeed_zero, DATA / "zero2_bf16", message, thaw)
    message = "19 elements in the checkpoint, but 24.*frozen"
    assert_refused("deepspeed_bf16", convert.deepspeed_fp16, saved("deepspeed_bf16"), message, thaw)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, "not Adam"),
        (torch.optim.RAdam, {}, "not Adam"),
        (torch.optim.Adamax, {}, "not plain Adam.*exp_inf"),
        (torch.optim.AdamW, {"amsgrad": True}, "amsgrad"),
        (torch.optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": False}, "decouple"),
    ],
)
def test_optimizer_that_is_not_adamw_is_refused(kind, settings, message):
    source = saved("deepspeed_bf16")
    flats = source["fp32_groups_flat"]
    inner = kind([{"params": [flat], **settings} for flat in flats], lr=0.1)
    for flat in flats:
        flat.grad = torch.ones_like(flat)
    inner.step()
    source["optimizer_state_dict"] = inner.state_dict()
    assert_refused("deepspeed_bf16", convert.deepspeed_fp16, source, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s["fp32_from_fp16_params"][1].pop(), "2 masters in the checkpoint, but 3"),
        (lambda s: s["fp32_from_fp16_params"][1][-1].data.fill_(torch.nan), "'last.bias'.*nan"),
        (lambda s: s["fp32_from_fp16_params"][1][-1].data.fill_(7e4), "not finite in.*float16"),
        (lambda s: s["optimizer"]["state"][0].update(exp_avg=torch.ones(2)), "'exp_avg' of shape"),
        (lambda s: s["optimizer"]["param_groups"].pop(), "1 parameter groups.*optimizer 2"),
        (lambda s: s["optimizer"]["param_groups"][1].update(lr=-1.0), "lr"),
        (lambda s: s["grad_scaler"].update(scale=0.0), "scale must be positive"),
        (lambda s: s.pop("fp32_from_fp16_params"), "not the state of Megatron"),
    ],
)
def test_megatron_state_that_does_not_fit_is_refused(edit, message):
    source = saved("megatron_fp16")
    edit(source)
    assert_refused("megatron_fp16", convert.megatron, source, message)


def test_fused_adam_that_the_configuration_keeps_from_decoupling_is_refused():
    source = saved("deepspeed_bf16")
    for group in source["optimizer_state_dict"]["param_groups"]:
        del group["decoupled_weight_decay"]
    config = {"optimizer": {"type": "Adam", "params": {}}}
    file = {"optimizer": source, "ds_config": config}
    assert_loads_like_fixture("deepspeed_bf16", convert.deepspeed_fp16, file)
    config["optimizer"]["params"]["adam_w_mode"] = False
    assert_refused("deepspeed_bf16", convert.deepspeed_fp16, file, "decouple")


@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_takes_the_runs_kind_of_weight_decay(decoupled):
    source = saved("deepspeed_bf16")
    for group in source["optimizer_state_dict"]["param_groups"]:
        group.update(weight_decay=0.1, decoupled_weight_decay=decoupled)
    groups = [{"params": group["params"]} for group in build("deepspeed_bf16")[1].param_groups]
    opt = halfstep.Adam(groups, amsgrad=True, decoupled_weight_decay=not decoupled)
    convert.deepspeed_fp16(source, opt)
    kinds = {(group["decoupled_weight_decay"], group["amsgrad"]) for group in opt.param_groups}
    assert kinds == {(decoupled, False)}


def test_a_rule_that_is_not_adam_is_refused():
    with pytest.raises(halfstep.ArgumentTypeError, match="not Lion"):
        convert.deepspeed_fp16(saved("deepspeed_bf16"), halfstep.Lion(build("deepspeed_bf16")[0]))


def test_internevos_other_optimizer_is_named():
    source = saved("internevo_fp16") | {"flat_fp32_weights": {0: torch.zeros(55)}}
    assert_refused("internevo_fp16", convert.internevo, source, "HybridZeroOptimizer")


def test_arguments_of_the_wrong_type_are_refused():
    model, opt = build("megatron_bf16")
    with pytest.raises(halfstep.ArgumentTypeError, match="halfstep optimizer"):
        convert.megatron(saved("megatron_bf16"), torch.optim.AdamW(model.parameters()))
    with pytest.raises(halfstep.ArgumentTypeError, match="path"):
        convert.megatron(None, opt)


@pytest.mark.parametrize(
    ("run", "name"),
    [("zero2_bf16", "smallest"), ("megatron_bf16", "bf16_no_master"), ("deepspeed_fp16", "8bit")],
)
def test_a_run_moves_into_a_low_precision_format(run, name):
    exact, ours = build(run), build(run, **low_precision.FORMATS[name])
    for each in (exact, ours):
        load(run, DATA, *each)
    low_precision.assert_converted(
        low_precision.values(ours[1]), low_precision.values(exact[1]), "exact", name
    )
    assert all(
        low_precision.FORMATS[name].items() <= group.items() for group in ours[1].param_groups
    )


@pytest.mark.parametrize("decoupled", [False, True])
def test_a_kind_of_weight_decay_that_was_not_saved_stays_the_optimizers(decoupled):
    source = saved("deepspeed_bf16")
    for group in source["optimizer_state_dict"]["param_groups"]:
        group["weight_decay"] = 0.1
        del group["decoupled_weight_decay"]
    groups = [{"params": group["params"]} for group in build("deepspeed_bf16")[1].param_groups]
    opt = halfstep.Adam(groups, decoupled_weight_decay=decoupled)
    convert.deepspeed_fp16(source, opt)
    assert {group["decoupled_weight_decay"] for group in opt.param_groups} == {decoupled}

"""Checkpoints and state dicts keep each format as it is, and load into every other."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from checkpoints import (
    VERSION_1,
    Run,
    Small,
    files_of,
    flip,
    header_of,
    manifest_of,
    program,
    raw,
    version_1_model,
)
from helpers import BF16, adamw, make_params, params_of, through_a_file, train
from low_precision import (
    FORMATS,
    SMALLEST,
    assert_converted,
    every_low_precision_format,
    has_master,
    moments_in,
    stored,
    values,
)


@pytest.mark.parametrize("source", FORMATS)
def test_each_format_loads_into_every_other_and_resumes_in_its_own(device, tmp_path, source):
    first = Run(Small(device=device), seed=3, **FORMATS[source]).train(range(2))
    first.save(tmp_path)
    weights, state = through_a_file((first.model.state_dict(), first.opt.state_dict()))
    saved, unbroken = values(first.opt), first.train([2]).state()
    for target in FORMATS:
        runs = [Run(Small(device=device, seed=1), seed=3, **FORMATS[target]) for _ in range(2)]
        runs[0].train([9]).load(tmp_path)
        runs[1].model.load_state_dict(weights)
        runs[1].opt.load_state_dict(state)
        for run in runs:
            assert_converted(values(run.opt), saved, source, target)
            assert FORMATS[target].items() <= run.opt.param_groups[0].items()
            assert (run.train([2]).state() == unbroken) == (source == target)


@pytest.mark.parametrize("name", ["bf16", "smallest"])
def test_the_weights_strides_do_not_matter_to_a_load(tmp_path, name):
    saved = Run(**FORMATS[name]).train(range(2))
    saved.save(tmp_path)
    runs = [Run(Small().to(memory_format=torch.contiguous_format), **FORMATS[name]) for _ in "ab"]
    runs[0].load(tmp_path)
    runs[1].model.load_state_dict(saved.model.state_dict())
    runs[1].opt.load_state_dict(saved.opt.state_dict())
    assert stored(runs[0].opt) == stored(runs[1].opt) == stored(saved.opt)


@pytest.mark.parametrize(
    ("rule", "settings"), [("SGD", {"momentum": 0.9}), ("Lion", {}), ("AdEMAMix", {})]
)
def test_the_other_rules_resume_too(tmp_path, rule, settings):
    make = getattr(halfstep, rule)
    opts = [make(make_params(BF16, "cpu"), lr=0.01, **settings, **SMALLEST) for _ in range(2)]
    train(opts[0], range(2))
    halfstep.save(tmp_path, opts[0], wait=False).wait()
    halfstep.load(tmp_path, opts[1])
    for opt in opts:
        train(opt, [2])
    assert stored(opts[0]) == stored(opts[1])
    with pytest.raises(halfstep.ArgumentError, match=r"another update rule's|must be 3 numbers"):
        opts[0].load_state_dict(train_adamw().state_dict())


def train_adamw():
    opt = adamw(make_params(BF16, "cpu"), **SMALLEST)
    train(opt, range(2))
    return opt


@every_low_precision_format
def test_the_program_reads_what_is_stored_as_it_is(tmp_path, name):
    run, folder = Run(**FORMATS[name]).train(range(2)), tmp_path / "saved"
    run.save(folder)
    (record,) = (t for t in manifest_of(folder)["tensors"] if t["name"] == "conv.weight")
    moment = {"fp32": "F32", "bf16": "BF16", "8bit": "U8"}[moments_in(name)]
    master = "F32" if has_master(name) else "BF16"
    assert [slot["dtype"] for slot in record["slots"]] == [master, moment, moment]
    assert "conv.weight" in program("inspect", folder).stdout
    program("verify", folder)
    program("export", folder, tmp_path)
    weights = run.model.state_dict()
    exported = load_file(tmp_path / "model.safetensors")
    assert len(exported) == len(weights) - 1  # The tie.
    assert all(raw(tensor) == raw(weights[key]) for key, tensor in exported.items())


def test_codes_mean_what_the_page_on_the_format_says(tmp_path):
    opt = train_adamw()
    halfstep.save(tmp_path, opt)
    arrays = load_file(files_of(tmp_path)[0])
    for key, moment in opt.moments(params_of(opt)[2]).items():
        codes = arrays[f"param_groups[0][2]:{key}:2"].flatten().int()
        scales = arrays[f"param_groups[0][2]:{key}_scales:2"].view(torch.int16).int()
        scales = scales[torch.arange(len(codes)) // 32]
        bits = scales + 16 * codes
        if key == "exp_avg":
            bits = torch.where(codes & 127 == 0, 0, scales + 16 * (codes & 127) | codes >> 7 << 15)
        assert torch.equal((bits << 16).view(torch.float32), moment.flatten())


@pytest.mark.parametrize("array", [":exp_avg:", ":exp_avg_sq_scales:"])
def test_damaged_codes_or_scales_are_found_before_anything_changes(tmp_path, array):
    Run(**SMALLEST).train(range(2)).save(tmp_path)
    (file,) = files_of(tmp_path)
    start, header = header_of(file)
    flip(file, start + next(v for k, v in header.items() if array in k)["data_offsets"][0])
    program("verify", tmp_path, code=1)
    for name in ("exact", "smallest"):
        run = Run(**FORMATS[name]).train([5])
        before = run.state()
        with pytest.raises(halfstep.CheckpointError, match="damaged"):
            run.load(tmp_path)
        assert run.state() == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.pop("exp_avg_scales"),
        lambda entry: entry.pop("exp_avg_sq_codes"),
        lambda entry: entry.update(exp_avg_codes=None),
        lambda entry: entry.update(exp_avg_codes=entry["exp_avg_codes"].bfloat16()),
        lambda entry: entry.update(exp_avg_codes=entry["exp_avg_codes"].flatten()),
        lambda entry: entry.update(exp_avg_sq_scales=entry["exp_avg_sq_scales"][1:]),
        lambda entry: entry.update(exp_avg=torch.zeros(entry["exp_avg_codes"].shape)),
    ],
)
def test_a_spoilt_state_dict_is_refused_and_changes_nothing(spoil):
    opt = train_adamw()
    saved = copy.deepcopy(opt.state_dict())
    spoil(saved["state"][2])
    train(opt, [2])
    before = stored(opt)
    with pytest.raises(halfstep.ArgumentError, match="exp_avg"):
        opt.load_state_dict(saved)
    assert stored(opt) == before


def test_a_run_with_amsgrad_loads_into_no_low_precision_format(tmp_path):
    saved, run = Run(amsgrad=True).train([0]), Run(**SMALLEST).train([1])
    saved.save(tmp_path)
    before = run.state()
    for load in (
        lambda: run.load(tmp_path),
        lambda: run.opt.load_state_dict(saved.opt.state_dict()),
    ):
        with pytest.raises(halfstep.Error, match="amsgrad"):
            load()
        assert run.state() == before


@pytest.mark.parametrize("name", ["bf16", "8bit", "smallest"])
def test_the_first_format_of_checkpoints_loads_into_low_precision_ones(name):
    opts = []
    for keys in ({}, FORMATS[name]):
        model = version_1_model() if has_master(name) else version_1_model().bfloat16()
        opts.append(halfstep.AdamW(model, **keys))
        halfstep.load(VERSION_1 / "checkpoint", opts[-1], model)
    assert_converted(values(opts[1]), values(opts[0]), "exact", name)

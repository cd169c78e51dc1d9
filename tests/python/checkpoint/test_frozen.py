"""A save can leave frozen weights out."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import halfstep
from checkpoints import Run, program, raw, stored_bytes
from helpers import BF16, adamw
from ranks import on_ranks


def adapted(seed, width=40):
    torch.manual_seed(seed)
    base = nn.Linear(width, 40).requires_grad_(False)
    parts = {
        "base": base,
        "adapter": nn.Linear(40, 2, bias=False),
        "norm": nn.BatchNorm1d(2, affine=False),
    }
    parts["norm"].running_mean += seed
    return nn.ModuleDict(parts).to(BF16)


@pytest.mark.parametrize("holds_base", [False, True])
@on_ranks(2)
def test_the_adapter_resumes_and_the_base_is_left_alone(tmp_path, holds_base):
    run, resumed = (Run(adapted(seed), zero=1) for seed in (1, 2))
    for each in () if holds_base else (run, resumed):
        each.opt = adamw(each.model.adapter, zero=1)
    run.train([0]).save(tmp_path, frozen=False)
    assert sum(stored_bytes(tmp_path)) < 80 * 12 + 100
    base = raw(resumed.model.base.weight)
    resumed.load(tmp_path)
    assert raw(resumed.model.base.weight) == base != raw(run.model.base.weight)
    resumed.model.base.load_state_dict(run.model.base.state_dict())
    assert resumed.train([1]).state() == run.train([1]).state()


def test_a_weight_that_was_trained_before_it_was_frozen_stays(tmp_path):
    run = Run(adapted(1)).train([0])
    run.model.requires_grad_(False)
    run.save(tmp_path, frozen=False)
    program("verify", tmp_path)
    assert "lacks 2 frozen weights" in program("export", tmp_path, tmp_path).stdout
    exported = load_file(tmp_path / "model.safetensors")
    assert exported.keys() == {key for key in run.model.state_dict() if "base" not in key}


def test_a_base_of_another_shape_and_a_missing_weight_are_still_refused(tmp_path):
    Run(adapted(1)).save(tmp_path, frozen=False)
    other = adapted(1, width=8)
    other["more"] = nn.Linear(1, 1, bias=False).requires_grad_(False)
    with pytest.raises(
        halfstep.CheckpointError, match=r"Missing.*'more.weight'.*shape.*'base.weight'"
    ):
        halfstep.load(tmp_path, None, other)


def test_a_base_that_is_absent_or_has_been_trained_since_is_refused(tmp_path):
    run, lacking = Run(adapted(1)), adapted(1)
    run.save(tmp_path, frozen=False)
    del lacking["base"]
    with pytest.raises(halfstep.CheckpointError, match=r"Only in the checkpoint: 'base\.bias'"):
        Run(lacking).load(tmp_path)
    run.model.requires_grad_(True)
    run.load(tmp_path)
    with pytest.raises(
        halfstep.CheckpointError, match=r"Missing from the checkpoint: 'base\.bias'"
    ):
        run.train([0]).load(tmp_path)

"""Modules' extra state and seeds, where ranks differ in them."""

import pytest
import torch
from torch import nn

import halfstep
from checkpoints import Calibrated, Run, Small, manifest_of, raw
from ranks import my_group, on_ranks, rank


def stage(states):
    return nn.ModuleDict({name: Calibrated(state) for name, state in states.items()})


@on_ranks(2)
def test_each_rank_gets_its_own_extra_state_and_another_layout_the_first_holders(tmp_path):
    own = {"tied": torch.ones(1 + rank()), f"stage{rank()}": rank()}
    halfstep.save(tmp_path, None, stage(own))
    model = stage(dict.fromkeys(own))
    halfstep.load(tmp_path, None, model)
    assert (len(model.tied.state), model[f"stage{rank()}"].state) == (1 + rank(), rank())

    whole = stage(dict.fromkeys(["tied", "stage0", "stage1"]))
    halfstep.load(tmp_path, None, whole, my_group([0], [1]))
    assert (len(whole.tied.state), whole.stage0.state, whole.stage1.state) == (1, 0, 1)

    with pytest.raises(halfstep.Error, match="_extra_state is a"):
        halfstep.save(tmp_path, None, stage({"a": object() if rank() else 0}))
    halfstep.save(tmp_path, None, stage({"a": torch.ones(3)}))
    assert not any("rank" in tensor for tensor in manifest_of(tmp_path)["tensors"])


@on_ranks(2)
def test_a_saved_seed_holds_under_zero_and_ranks_with_several_keep_their_own(tmp_path):
    run = Run(seed=5, zero=1, master_weights=False).train([0])
    run.save(tmp_path)
    resumed = Run(Small(seed=1), zero=2, master_weights=False)
    resumed.load(tmp_path)
    assert raw(resumed.train([1]).model.conv.weight) == raw(run.train([1]).model.conv.weight)

    Run(seed=1 + rank(), parallel=False).save(tmp_path)
    assert "seed" not in manifest_of(tmp_path)["run"]

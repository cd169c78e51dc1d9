"""A rank's own state is stored whole or refused, and follows assignments."""

import copy
import gc
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

import halfstep
from halfstep import StepError
from helpers import FP32, differences, through_a_file
from ranks import device_type, on_ranks, rank
from sharded import Pair, Weights, sharded, whole_run
from wrapping import Matrices, assert_same, train, whole


@on_ranks(2)
def test_a_shard_that_one_rank_stores_alone_stops_all_ranks():
    for others_take_theirs in (False, True):
        pair = Pair(1)
        pair.train([0])
        if rank() == 0:
            through_a_file(pair.opt.state_dict())
        elif others_take_theirs:
            pair.opt.state_dict()
        with pytest.raises(StepError, match=r"step 1, but rank 1 did not.*consolidated"):
            pair.train([1])
        pair.assert_same()
        for opt in (pair.opt, pair.single):
            opt.zero_grad()
        pair.train([3])
        pair.assert_same()


def cloned(saved):
    return tree_map_only(torch.Tensor, torch.clone, saved)


@on_ranks(2)
def test_a_shard_is_a_tree_of_plain_dicts_that_can_be_cloned_and_saved_in_turns():
    pair = Pair(1)
    pair.train([0])
    snapshot, expected = cloned(pair.opt.state_dict()), copy.deepcopy(pair.opt.state_dict())
    for seed in range(4):
        if seed == 3 * rank():
            loaded = through_a_file(snapshot)
        pair.train([seed])
    assert_same(loaded, expected)
    assert {type(key) for entry in (loaded, *loaded["state"].values()) for key in entry} == {str}
    pair.opt.load_state_dict(snapshot)
    assert {type(key) for entry in pair.opt.state.values() for key in entry} == {str}


@on_ranks(2)
def test_a_lone_save_is_found_when_it_is_of_a_copy_or_the_others_keep_their_dicts():
    for others_keep_theirs in (False, True):
        pair = Pair(1)
        pair.train([0])
        kept = pair.opt.state_dict() if others_keep_theirs or rank() == 0 else None
        if rank() == 0:
            through_a_file(cloned(kept))
        with pytest.raises(StepError, match="step 1, but rank 1 did not"):
            pair.train([1])


@on_ranks(2)
def test_a_lone_save_after_the_last_step_fails_the_process():
    for savers in ([0, 1], [0]):
        with mock.patch.object(halfstep._native, "fail_at_exit") as fail:
            pair = Pair(1)
            pair.train([0])
            if rank() in savers:
                through_a_file(pair.opt.state_dict())
            dist.barrier()
            del pair
            gc.collect()
        assert fail.called == (savers == [rank()])


@on_ranks(2)
def test_reading_alone_and_saving_late_or_by_one_set_are_harmless():
    pair = Pair(2)
    pair.train([0])
    if rank() == 0:
        through_a_file(copy.deepcopy(pair.opt.state_dict())["param_groups"])
        through_a_file(pair.opt.state_dict()["state"].popitem())
    pair.train([1, 2])

    saved = copy.deepcopy(pair.opt.state_dict())
    writer = threading.Thread(target=through_a_file, args=(saved,))
    for seed in range(4):
        if seed == 3 * rank():
            writer.start()
            writer.join()
        pair.train([seed])
    pair.assert_same()

    replicated = Pair(1, zero={"group_size": 1})
    replicated.train([0])
    if rank() == 0:
        through_a_file(replicated.opt.state_dict())
    replicated.train([1, 2])


@on_ranks(2)
def test_dcp_is_refused_before_it_writes_one_ranks_state_as_everyones(tmp_path):
    model = fully_shard(Matrices(), mesh=init_device_mesh(device_type(), (2,)))
    coded = halfstep.AdamW(model, moments="8bit")
    for opt in (sharded(Weights(), 1), coded):
        with pytest.raises(CheckpointException, match=r"Use halfstep\.save"):
            dcp.save({"opt": cloned(opt.state_dict())}, checkpoint_id=tmp_path)
        assert through_a_file(opt.state_dict()) == opt.state_dict()
    assert list(tmp_path.iterdir()) == []


@on_ranks(2)
def test_groups_that_are_assigned_under_zero_then_load_their_state(tmp_path):
    def start(wrapped):
        model = Matrices(shapes=[(90, 70), (5,), (130, 70)])
        first = list(model.w)[:2]
        if wrapped:
            return model, halfstep.wrap(optim.AdamW(first), model=model, zero=2)
        return model, halfstep.AdamW(first, model=model, zero=2)

    for wrapped in (False, True):
        model, opt = start(wrapped)
        opt.add_param_group({"params": [model.w[2]], "lr": 0.1})
        train(model, opt, range(2))
        halfstep.save(tmp_path, opt, model)
        (weights, consolidated), shard = whole(model, opt), copy.deepcopy(opt.state_dict())
        train(model, opt, [2])
        for saved in (consolidated, shard, None):
            again, resumed = start(wrapped)
            added = {**resumed.param_groups[0], "params": [again.w[2]]}
            resumed.param_groups = [*resumed.param_groups, added]
            if saved is None:
                halfstep.load(tmp_path, resumed, again)
            else:
                again.load_state_dict(weights)
                resumed.load_state_dict(saved)
            train(again, resumed, [2])
            assert_same(whole(again, resumed), whole(model, opt))


@on_ranks(2)
def test_shards_may_be_moved_away_or_reset():
    pair = Pair(2, Weights(FP32))
    pair.train([0])
    for entry in pair.opt.state.values():
        entry.update({key: value.clone() for key, value in entry.items()})
    assert pair.opt._engine.native.memory().moments == 0
    pair.train([1])
    for model, opt in ((pair.model, pair.opt), (pair.twin, pair.single)):
        opt.state[model.w[4]]["exp_avg"] = torch.ones_like(model.w[4])
        del opt.state[model.w[3]]
    pair.train([2])
    assert differences(whole_run(pair.model, pair.opt), whole_run(pair.twin, pair.single)) == []


@on_ranks(2)
def test_a_moment_may_be_assigned_as_a_dtensor():
    model = fully_shard(Matrices(FP32), mesh=init_device_mesh(device_type(), (2,)))
    opt, p = halfstep.SGD(model, lr=1.0, momentum=0.5), model.w[0]
    before = p.full_tensor().detach()
    opt.state[p]["momentum_buffer"] = torch.ones_like(p)
    p.grad = torch.ones_like(p)
    opt.step()
    assert torch.equal(p.full_tensor(), before - 1.5)

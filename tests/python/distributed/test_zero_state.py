"""Set-up, the shards, and saving and loading them."""

import copy
import os
from datetime import timedelta

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import halfstep
from halfstep import ArgumentError, ArgumentTypeError, CommunicationError, Parallel, Zero
from helpers import BF16, FP16, FP32, differences, same_bits, through_a_file
from ranks import CPU, collectives, die, from_all, my_group, on_ranks, rank
from sharded import BLOCK, SHAPES, Pair, Weights, Wire, alone, sharded, whole_run


def train(model, opt, seeds):
    for seed in seeds:
        opt.backward(model(model.gradients(seed)))
        opt.step()
        opt.zero_grad()


@on_ranks(3)
def test_set_up_broadcasts_and_parameters_stay_ordinary(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = Weights(seed=seed)
        model.w[2].requires_grad_(False)
        model.untrained = nn.Linear(3, 4)
        model.register_buffer("mask", torch.rand(50) > 0.5)
        model.register_buffer("count", torch.tensor(seed))
        model.register_buffer("table", torch.rand(3, 4).t())
        return model

    model, first = build(rank()), build(0)
    addresses = [p.data_ptr() for p in model.parameters()]
    opt = sharded(model.w.parameters(), 2, model=model)
    torch.testing.assert_close(model.state_dict(), first.state_dict(), rtol=0, atol=0)

    model(model.gradients(rank(), [0, 3, 4])).backward()
    opt.step()
    assert [p.data_ptr() for p in model.parameters()] == addresses
    path = tmp_path / f"{rank()}.safetensors"
    safetensors.torch.save_model(model, path)
    loaded = safetensors.torch.load_file(path)
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0, check_device=False)

    assert halfstep.check_replicas(opt) == []
    if rank() == 2:
        model.w[4].data[0, 0] += 1
    assert [(m.tensor, m.ranks) for m in halfstep.check_replicas(opt)] == [("weight", [2])]


@on_ranks(3)
def test_shards_are_even_beside_a_dominant_embedding_and_owners_tells_them():
    model = Weights(shapes=[(5,), (1001, 199), *[(1500,)] * 20, (BLOCK + 1,)])
    opt = sharded(model, 1)
    train(model, opt, [0])
    loads = [0] * 3
    whole = opt.consolidated_state_dict()["state"]
    for i, p in enumerate(model.w):
        owners = opt.owners(p)
        ranges = sorted(owners.values(), key=lambda held: held.start)
        assert [held.start for held in ranges] == [0] + [held.stop for held in ranges[:-1]]
        assert ranges[-1].stop == p.numel()
        own = owners.get(rank(), range(0))
        assert same_bits(
            opt.state[p]["exp_avg"], whole[i]["exp_avg"].view(-1)[own.start : own.stop]
        )
        for owner, held in owners.items():
            loads[owner] += len(held)
    assert max(loads) - min(loads) <= BLOCK
    assert from_all(loads) == [loads] * 3
    assert opt.memory()["moments"] == 8 * loads[rank()]
    with pytest.raises(ArgumentError, match="not a parameter"):
        opt.owners(torch.ones(1))


@on_ranks(2, CPU)
def test_owners_counts_a_complex_number_twice_with_and_without_zero():
    for zero in (0, 1):
        param = torch.nn.Parameter(torch.ones(5, dtype=torch.complex64))
        assert sum(map(len, halfstep.AdamW([param], zero=zero).owners(param).values())) == 10


@on_ranks(2)
def test_a_shard_is_saved_without_communication_and_resumes_bit_for_bit():
    wire = Wire()
    for stage, dtype, steps in ((1, BF16, 2), (2, FP16, 3), (2, BF16, 0)):

        def build(seed, stage=stage, dtype=dtype):
            model = Weights(dtype, seed=seed)
            scale = halfstep.DynamicLossScale(init_scale=8, growth_interval=2)
            return model, sharded(model, stage, loss_scale=scale)

        model, opt = build(0)
        train(model, opt, range(10 * rank(), 10 * rank() + steps))
        before = collectives(), wire.sent_bytes
        weights, saved = through_a_file((model.state_dict(), opt.state_dict()))
        assert (collectives(), wire.sent_bytes) == before

        resumed, resumed_opt = build(1)
        resumed_opt.load_state_dict(saved)
        resumed.load_state_dict(weights)
        train(model, opt, [5 + rank(), 7])
        train(resumed, resumed_opt, [5 + rank(), 7])
        assert differences(whole_run(resumed, resumed_opt), whole_run(model, opt)) == []
        assert resumed_opt.loss_scale == opt.loss_scale

    with pytest.raises(ArgumentTypeError, match="state_dict"):
        copy.deepcopy(opt)
    expected = opt.state_dict()["param_groups"]
    dist.barrier()
    dist.destroy_process_group()  # Some scripts save last.
    assert opt.state_dict()["param_groups"] == expected


@on_ranks(3)
def test_a_shard_loads_nowhere_else_and_the_whole_state_loads_anywhere():
    fewer = Parallel(my_group([0, 1], [2]))
    for stage, dtype in ((1, BF16), (2, FP32)):
        model = Weights(dtype)
        model.w[4].data = model.w[4].data.t().contiguous().t()
        pair = Pair(stage, model)
        pair.train(range(2))
        shards = from_all(through_a_file(pair.opt.state_dict()))
        whole = through_a_file(pair.opt.consolidated_state_dict())
        assert bool(pair.opt.consolidated_state_dict(rank=1)["state"]) == (rank() == 1)
        copies = [copy.deepcopy(model) for _ in range(4)]
        others = [
            sharded(copies[0], 3 - stage, parallel=fewer),
            sharded(copies[1], stage, zero={"group_size": 1}),
            alone(copies[2]),
        ]

        with pytest.raises(ArgumentError, match=f"rank {(rank() + 1) % 3} of 3, but this is rank"):
            pair.opt.load_state_dict(shards[(rank() + 1) % 3])
        for opt in others:
            with pytest.raises(ArgumentError, match="consolidated_state_dict"):
                opt.load_state_dict(shards[rank()])
            assert not opt.state
        pair.train([2])
        pair.assert_same()

        for module, opt in zip(copies, others, strict=False):
            opt.load_state_dict(whole)
            train(module, opt, [2])
            assert differences(whole_run(module, opt), whole_run(pair.twin, pair.single)) == []

    plain = torch.optim.AdamW(copies[3].parameters())
    plain.load_state_dict(whole)
    copies[3](model.gradients(2)).backward()
    nn.utils.clip_grad_norm_(copies[3].parameters(), 1.0)
    plain.step()
    torch.testing.assert_close(copies[3].state_dict(), model.state_dict(), rtol=0, atol=1e-6)


@on_ranks(2)
def test_ranks_that_disagree_all_get_an_error_at_set_up():
    def frozen():
        model = Weights()
        model.w[3].requires_grad_(rank() == 0)
        return model

    def buffered():
        model = Weights()
        model.register_buffer("table", torch.ones(2 + rank()))
        return model

    for model, zero, message in (
        (Weights(), 1 + rank(), "zero 1 and rank 1 has zero 2"),
        (Weights(), rank(), "zero 0 and rank 1 has zero 1"),
        (Weights(), 1 + 2 * rank(), "stage must be 0, 1 or 2"),
        (Weights(), Zero(1, bucket_bytes=1024 << rank()), "bucket_bytes"),
        (Weights(), Zero(1, overlap_gather=rank() == 1), "overlap_gather"),
        (Weights(shapes=[(4 + rank(),)]), 1, r"w\.0"),
        (Weights(shapes=SHAPES[: 5 + rank()]), 1, r"w\.5.*Parallel\(data=group\)"),
        (Weights((BF16, FP32)[rank()]), 2, "float32"),
        (frozen(), 2, r"w\.3.*frozen"),
        (buffered(), 1, "table"),
        (nn.parallel.DistributedDataParallel(Weights(FP32)), 1, "DDP"),
        (Weights().parameters(), Zero(1, overlap_gather=True), "model="),
    ):
        with pytest.raises(ArgumentError, match=message):
            halfstep.AdamW(model, zero=zero, parallel=Parallel())
    pair = Pair(2)
    pair.train([0])
    with pytest.raises(ArgumentError, match="same parameter"):
        pair.opt.master(pair.model.w[3 + rank()])
    pair.assert_same()


def test_zero_without_connected_ranks(monkeypatch):
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "2")
    with pytest.raises(ArgumentError, match="init_process_group"):
        halfstep.AdamW(Weights(), zero=1)
    monkeypatch.delitem(os.environ, "WORLD_SIZE")
    pair = Pair(2)
    pair.train([0])
    pair.assert_same()


@pytest.mark.parametrize("how", ["dies", "is late"])
@on_ranks(2, CPU)
def test_a_missing_rank_is_an_error(how):
    runs = []
    for stage, zero in ((1, None), (2, {"bucket_bytes": 1 << 20})):  # In backward, and in the step.
        group, model = dist.new_group(), Weights()
        runs.append((group, model, sharded(model, stage, zero=zero, parallel=Parallel(group))))
        train(*runs[-1][1:], [0])
    store = dist.distributed_c10d._get_default_store()  # A death would break a barrier.
    if rank() == 1:
        store.wait(["ready"])
        return die() if how == "dies" else None
    store.set("ready", "")
    for group, model, opt in runs:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(CommunicationError):
            train(model, opt, [1])
        assert differences(model.state_dict(), before) == []

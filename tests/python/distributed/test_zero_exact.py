"""ZeRO gives the results of one process: the same bits from the same gradients."""

import copy
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import halfstep
from halfstep import ArgumentError, DynamicLossScale
from halfstep.distributed import communicator
from helpers import BF16, DTYPES, FP16, FP32, FP64, INF, close_to, differences, exact_norm, wide
from ranks import on_ranks, rank, world_size
from sharded import STAGES, Pair, Weights, Wire, alone, sharded, whole_run

GPT_SOURCE = Path(__file__).parents[3] / "examples" / "gpt.py"


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@on_ranks(lambda size: size)
def test_the_same_gradients_give_the_bits_of_one_process(size):
    for stage in STAGES:
        for dtype in (BF16, FP16):
            scale = DynamicLossScale(init_scale=64, growth_interval=2) if dtype == FP16 else None
            pair = Pair(stage, Weights(dtype), loss_scale=scale)
            pair.train(range(3))
            pair.assert_same()
            assert pair.opt.report.clip_coef < 1
            assert pair.opt.loss_scale == (128 if dtype == FP16 else 1)


@on_ranks(2)
def test_mixed_dtypes_strides_and_other_norms_give_the_same_bits_too():
    for stage, norm_type in ((1, 1.0), (2, INF), (2, 2.0)):
        model = Weights(shapes=[(70, 130)] * 4 + [(6, 40, 7, 5), (300, 500)])
        for p, dtype in zip(model.w, DTYPES, strict=False):
            p.data = p.data.to(dtype)
        model.w[4].data = model.w[4].data.contiguous(memory_format=torch.channels_last)
        model.w[5].data = model.w[5].data.t().contiguous().t()
        pair = Pair(stage, model, norm_type=norm_type, loss_scale=8.0)
        pair.backward(0)
        assert pair.opt.grad_norms() == close_to(pair.single.grad_norms())
        pair.step()
        pair.train([1])
        pair.assert_same()


@on_ranks(4)
def test_group_size_shards_within_sets_and_averages_over_all():
    for stage, group_size in ((1, 2), (2, 2), (2, 1)):
        pair = Pair(stage, zero={"group_size": group_size})
        for seed in range(2):
            # The factors' mean is 1 over all ranks, and over no set.
            (pair.model(pair.model.gradients(seed)) * (0.5, 0.5, 1, 2)[rank()]).backward()
            pair.twin(pair.twin.gradients(seed)).backward()
            pair.step()
        pair.assert_same()
        p = pair.model.w[4]
        owners = pair.opt.owners(p)
        assert [owners[r] for r in range(4)] == [owners[r % group_size] for r in range(4)]
        assert sum(len(owners[r]) for r in range(group_size)) == p.numel()
        assert halfstep.check_replicas(pair.opt) == []
    if rank() == 3:
        pair.opt.state[p]["exp_avg"][0] += 1
    assert [(m.name, m.tensor, m.ranks) for m in halfstep.check_replicas(pair.opt)] == [
        ("w.4", "exp_avg", [3])
    ]
    with pytest.raises(ArgumentError, match="group_size 3 does not divide the 4"):
        sharded(Weights(), 1, zero={"group_size": 3})
    with pytest.raises(ArgumentError, match=r"reduce_scatter.*group_size"):
        sharded(Weights(), 1, zero={"group_size": 2, "reduce_scatter": True})


@on_ranks(4)
def test_nodes_sum_their_gradients_first_and_give_the_bits_of_one_process():
    start, diagonal = communicator._Engine.start_exchange, []

    def start_exchange(engine, sent, received):
        diagonal.append(sent[rank() ^ 3].nbytes)  # On the other node, with the other local rank.
        return start(engine, sent, received)

    communicator._Engine.start_exchange = start_exchange  # The process ends with its test.
    for stage, node in ((1, rank() % 2), (2, "ab"[rank() % 2]), (2, None)):
        pair = Pair(stage, zero={"node": node, "overlap_gather": stage == 2})
        diagonal.clear()
        for seed in range(2):
            # The factors' mean is 1 over all ranks, and over no node.
            (pair.model(pair.model.gradients(seed)) * (0.5, 0.5, 1, 2)[rank()]).backward()
            pair.twin(pair.twin.gradients(seed)).backward()
            pair.step()
        assert (max(diagonal) > 100) == (node is None)  # Headers are shorter.
        pair.assert_same()
    with pytest.raises(TypeError, match="node must be a name or a number"):
        sharded(Weights(), 1, zero={"node": 1.5})


@on_ranks(2)
def test_the_engines_reduce_scatter_gives_the_mean():
    wire = Wire()
    for stage in STAGES:
        pair = Pair(stage, zero={"reduce_scatter": True})
        for seed in range(2):
            before = wire.sent_bytes
            (pair.model(pair.model.gradients(seed)) * 2 * rank()).backward()
            assert wire.sent_bytes - before < 100  # No gradient went rank to rank.
            pair.twin(pair.twin.gradients(seed)).backward()
            pair.step()
        pair.assert_same()


@on_ranks(3)
def test_a_gpt_follows_one_process_on_the_joined_batch_and_the_stages_agree():
    source = runpy.run_path(str(GPT_SOURCE))
    torch.manual_seed(0)
    initial = source["GPT"](source["Config"](context=8, width=32, layers=2, heads=2))
    batches = torch.randint(256, (3, 2 * world_size(), 9))

    def train(dtype, stage):
        model = copy.deepcopy(initial).to(dtype)
        # With a tiny eps, Adam turns the rounding of a gradient near zero into a whole step.
        opt = sharded(model, stage, eps=1e-3) if stage else alone(model, eps=1e-3)
        norms = []
        for batch in batches:
            model.loss(batch.chunk(world_size())[rank()] if stage else batch).backward()
            opt.step()
            opt.zero_grad()
            norms.append(opt.report.grad_norm)
        return norms, whole_run(model, opt)

    for dtype, rounding in ((FP32, 1e-5), (BF16, 2**-7)):
        (expected_norms, expected), (norms, first), (same_norms, second) = [
            train(dtype, stage) for stage in (0, *STAGES)
        ]
        assert norms == same_norms
        assert differences(first, second) == []
        assert norms == close_to(expected_norms, rounding)
        for kind in ("exp_avg", "exp_avg_sq", "weight"):
            keys = [key for key in expected if str(key[1]).endswith(kind)]
            error = exact_norm([wide(first[key]) - wide(expected[key]) for key in keys])
            assert error <= 2 * rounding * exact_norm([expected[key] for key in keys])


def summed(parts, stage, syncs):
    """What a rank contributes. Autograd adds in 16 bits until a gradient is sent and freed."""
    total, held = 0, 0
    for part, sync in zip(parts, syncs, strict=True):
        held = held + part
        if sync and stage == 2:
            total, held = total + wide(held), 0
    return total + wide(torch.as_tensor(held))


@on_ranks(3)
def test_accumulation_with_and_without_no_sync_follows_float64():
    patterns = [(True, True, True), (False, False, True), (True, False, False), (False,) * 3]
    wire = Wire()
    for stage in STAGES:
        model = Weights()
        opt = sharded(model, stage, weight_decay=0.1)
        exact = copy.deepcopy(model).to(FP64)
        reference = torch.optim.AdamW(exact.parameters(), lr=1e-2, weight_decay=0.1)
        for step, syncs in enumerate(patterns):
            parts = [
                [model.gradients(100 * step + 10 * r + micro) for micro in range(3)]
                for r in range(3)
            ]
            for gradients, sync in zip(parts[rank()], syncs, strict=True):
                before = wire.sent_bytes
                with nullcontext() if sync else opt.no_sync():
                    model(gradients).backward()
                assert (wire.sent_bytes > before) == sync
            opt.step()
            opt.zero_grad()
            for i, p in enumerate(exact.w):
                total = sum(summed([g[i] for g in own], stage, syncs) for own in parts)
                p.grad = total.to(p.device) / 3
            norm = nn.utils.clip_grad_norm_(exact.parameters(), 1.0).item()
            reference.step()
            assert opt.report.grad_norm == close_to(norm, 1e-7)
        state = opt.consolidated_state_dict()["state"]
        for i, p in enumerate(exact.w):
            found = {**state[i], "master": opt.master(model.w[i])}
            for key, value in {**reference.state[p], "master": p}.items():
                error = exact_norm([wide(found[key]) - wide(value)])
                assert error <= 1e-6 * exact_norm([value]), (stage, i, key)

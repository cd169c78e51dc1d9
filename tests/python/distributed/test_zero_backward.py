"""Whatever each rank's backward does, the step gets the mean, and no rank hangs."""

import copy
import weakref
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import ArgumentError, StepError, Zero
from halfstep.distributed import communicator
from helpers import BF16, FP16, FP32, INF, NAN, differences, make_param, noise, same_bits
from ranks import CPU, device_type, from_all, on_ranks, rank
from sharded import BLOCK, STAGES, Pair, Weights, Wire, alone, sharded, whole_run


def times(gradients, factor):
    return {i: gradient * factor for i, gradient in gradients.items()}


@on_ranks(2)
def test_gradients_on_one_rank_on_none_and_in_any_order():
    # What rank 0 and rank 1 use, in the order of their forward.
    schedule = [
        ([0, 2, 3, 4], [4, 3, 2, 0]),
        ([3, 4], [2]),
        ([5, 4], [4, 0, 3]),
        ([], [3, 4, 5]),
        ([], []),
        ([4, 2, 3], []),
        ([4, 2, 3], [3, 2]),
        ([2, 4, 3], [3, 2, 4]),
    ]
    for stage in STAGES:
        pair = Pair(stage)
        for seed, used in enumerate(schedule):
            if used[rank()]:
                pair.model(pair.model.gradients(seed, used[rank()])).backward()
            for i, gradient in pair.twin.gradients(seed, {*used[0], *used[1]}).items():
                pair.twin.w[i].grad = gradient * (sum(i in own for own in used) / 2)
            pair.step()
        pair.assert_same()
        assert not pair.opt.state.get(pair.model.w[1])


@on_ranks(2)
def test_a_rank_may_run_fewer_backward_passes():
    for stage in STAGES:
        pair = Pair(stage)
        for seed, passes in enumerate([(2, 1), (1, 4), (0, 2)]):
            gradients = pair.model.gradients(seed)
            signs = {i: gradient.sign() for i, gradient in gradients.items()}  # They add exactly.
            for _ in range(passes[rank()]):
                pair.model(signs).backward()
            pair.twin(times(signs, sum(passes) / 2)).backward()
            pair.step()
        pair.assert_same()


@on_ranks(2)
def test_the_users_own_messages_may_come_between_backward_and_the_step():
    for stage in STAGES:
        # A rank without a backward can be waited for only while few buckets are under way.
        for idle, zero in ((False, None), (True, {"bucket_bytes": 1 << 20})):
            if idle and device_type() == "cuda":
                continue  # NCCL needs the ranks' collectives in one order.
            pair = Pair(stage, zero=zero)
            for seed in range(2):
                gradients = pair.model.gradients(seed)
                if not (idle and rank() == 1):
                    pair.model(times(gradients, 2 if idle else 1)).backward()
                loss = torch.full((5,), 1.0 + rank())
                dist.all_reduce(loss)
                assert loss.tolist() == [3] * 5
                if rank() == 0:
                    dist.send(loss + 1, 1)
                else:
                    dist.recv(loss, 0)
                assert loss.tolist() == [3 + rank()] * 5
                pair.twin(gradients).backward()
                pair.step()
            pair.assert_same()


@on_ranks(2, CPU)
def test_two_optimizers_do_not_get_each_others_gradients():
    for stage in STAGES:
        pairs = [Pair(stage, zero={"bucket_bytes": 1 << 20}) for _ in range(2)]
        for seed in range(2):
            for index in (0, 1) if rank() == 0 else (1, 0):
                pairs[index].backward(10 * seed + index)
            for pair in pairs:
                pair.step()
        for pair in pairs:
            pair.assert_same()


class Layers(nn.Module):
    """Its first layer is used twice."""

    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(72, 72) for _ in range(3))
        self.reentrant = reentrant

    def forward(self, seed):
        x = noise((2, 72), seed).requires_grad_()
        for layer in (*self.layers, self.layers[0]):
            x = checkpoint(lambda x, f=layer: f(x).tanh(), x, use_reentrant=self.reentrant)
        return x.square().sum()


@on_ranks(2)
def test_checkpointed_activations_and_a_layer_used_twice():
    wire = Wire()
    for stage in STAGES:
        for reentrant in (False, True):
            pair = Pair(stage, Layers(reentrant))
            for seed in range(3):
                before = wire.sent_bytes
                pair.model(seed).backward()
                # One round sends half of the gradients. A round for each layer would send more.
                assert 0 < wire.sent_bytes - before < 3 * 73 * 72 * 4
                pair.twin(seed).backward()
                pair.step()
            pair.assert_same()


@on_ranks(2)
def test_buckets_leave_during_backward_and_stage_2_frees_them():
    wire = Wire()
    for stage in STAGES:
        model = Weights(shapes=[(2 * BLOCK,)] * 8)
        seen = []

        def look(p, model=model, seen=seen):
            seen.append((wire.sent_bytes, sum(q.grad is not None for q in model.w)))

        for p in model.w:
            p.register_hook(look)
        # The order that the ranks learn in the first step need not be the model's.
        for order in ([*range(8)], [3, 0, 7, 1, 6, 2, 5, 4]):
            opt = sharded(model, stage)
            for _ in range(2):
                seen.clear()
                model(model.gradients(0, order)).backward()
                assert [p.grad.gradient.value is None for p in model.w] == [stage == 2] * 8
                opt.step()
                opt.zero_grad()
            sent, held = zip(*seen, strict=True)
            # 16 bits of the other rank's half of each gradient.
            assert [b - a for a, b in pairwise(sent[1:])] == [2 * BLOCK] * 6
            assert list(held) == ([0] * 8 if stage == 2 else [*range(8)])


@on_ranks(2)
def test_gradients_that_are_edited_or_cleared_after_backward():
    edits = [
        lambda w: w[4].grad.mul_(0.5),
        lambda w: setattr(w[3], "grad", torch.ones_like(w[3])),
        lambda w: setattr(w[4], "grad", None),
        lambda w: nn.utils.clip_grad_value_(w, 0.25),
        lambda w: w.zero_grad(),
        lambda w: w.zero_grad(set_to_none=False),
    ]
    pair = Pair(1)
    for seed, edit in enumerate(edits):
        pair.backward(seed)
        edit(pair.model.w)
        edit(pair.twin.w)
        pair.step()
    pair.backward(0)  # An edit on one rank alone.
    if rank() == 1:
        pair.model.w[4].grad.zero_()
    pair.twin.w[4].grad.mul_(0.5)
    pair.step()
    gradients = pair.model.gradients(1)  # A NaN that was sent, and then replaced.
    pair.model(times(gradients, NAN)).backward()
    for model in (pair.model, pair.twin):
        for i, gradient in gradients.items():
            model.w[i].grad = gradient.clone()
    pair.step()
    pair.assert_same()

    for stage in STAGES:
        pair = Pair(stage)
        pair.model(times(pair.model.gradients(0), NAN)).backward()
        pair.opt.zero_grad()
        pair.train([1], only=[2, 4])
        for model in (pair.model, pair.twin):  # With no backward at all.
            model.w[3].grad = model.gradients(2)[3]
        pair.step()
        pair.assert_same()


@on_ranks(3)
def test_a_nan_on_one_rank_is_skipped_by_all_and_named():
    for stage, dtype, value in ((1, BF16, NAN), (2, FP16, INF)):
        scale = halfstep.DynamicLossScale(init_scale=64) if dtype == FP16 else None
        pair = Pair(stage, Weights(dtype), loss_scale=scale)
        model, opt = pair.model, pair.opt
        pair.train([0])
        before = whole_run(model, opt)
        # In the rank's own shard, and in another's.
        for element in (opt.owners(model.w[4])[r][0] for r in (1, 2)):
            gradients = model.gradients(1)
            if rank() == 1:
                gradients[4].view(-1)[element] = value
            opt.backward(model(gradients))
            opt.step()
            opt.zero_grad()
            assert opt.report.skipped
            found = [(bad.name, bad.rank, bad.nans + bad.infs) for bad in opt.report.non_finite]
            assert found == [("w.4", 1, 1)]
        assert differences(whole_run(model, opt), before) == []
        assert from_all(opt.loss_scale) == [16 if dtype == FP16 else 1] * 3
        pair.single.override_loss_scale(opt.loss_scale)
        pair.train([2])
        pair.assert_same()


@on_ranks(2)
def test_freezing_thawing_and_new_groups_in_the_middle_of_a_run():
    for stage in STAGES:
        model = Weights()
        model.w[3].requires_grad_(False)
        pair = Pair(stage, model)
        runs = ((pair.model, pair.opt), (pair.twin, pair.single))
        pair.train([0], only=[0, 1, 2, 4, 5])
        assert not pair.opt.state.get(model.w[3])
        for module, _ in runs:
            module.w[3].requires_grad_(True)
            module.w[4].requires_grad_(False)
        pair.train([1, 2, 3], only=[0, 2, 3])
        for module, opt in runs:
            seed = rank() if opt is pair.opt else 0  # A new group is broadcast too.
            module.w.append(make_param((3 * BLOCK + 1,), BF16, device_type(), seed))
            module.w[4].requires_grad_(True)
            opt.add_param_group({"params": []})
            opt.add_param_group({"params": [module.w[6]], "lr": 0.1})
        pair.train([4, 5])
        pair.assert_same()

        pair.backward(6)
        late = [{"params": [make_param((5,), FP32, device_type())]} for _ in runs]
        if stage == 2:
            with pytest.raises(ArgumentError, match="before backward or after the step"):
                pair.opt.add_param_group(late[0])
        else:
            pair.opt.add_param_group(late[0])
            pair.single.add_param_group(late[1])
        pair.step()
        pair.assert_same()


@on_ranks(2)
def test_tied_weights_count_once_and_edited_weights_are_kept():
    for stage, dtype in ((1, BF16), (2, FP16), (2, BF16)):
        model = Weights(dtype)
        model.w.append(model.w[4])
        pair = Pair(stage, model, loss_scale=None)
        pair.train([0])
        for seed, edit in enumerate(
            [
                lambda m: m.load_state_dict(
                    {**m.state_dict(), "w.3": noise(m.w[3].shape, 9).to(m.w[3].dtype)}
                ),
                lambda m: m.w[4].data.zero_(),
                lambda m: m.w[3].data.copy_(m.w[3].flip(1)),
                lambda m: setattr(m.w[4], "data", torch.ones_like(m.w[4])),
            ]
        ):
            edit(pair.model)
            edit(pair.twin)
            pair.train([seed])
        pair.opt.refresh_masters()
        pair.single.refresh_masters()
        assert same_bits(pair.opt.master(model.w[4]), model.w[4].float())
        pair.assert_same()


@on_ranks(2)
def test_an_old_optimizer_lets_go_of_the_gradients():
    model = Weights()
    opt = sharded(model, 2, zero={"overlap_gather": True})
    model(model.gradients(0)).backward()
    opt.step()
    gone = weakref.ref(opt)
    del opt
    assert gone() is None
    model(model.gradients(0)).backward()
    assert all(p.grad is not None for p in model.w)

    model.zero_grad()
    _kept_by_a_scheduler, twin = sharded(model, 2), copy.deepcopy(model)
    for module in (model, twin):
        opt = alone(module)
        module(module.gradients(1)).backward()
        opt.step()
    assert same_bits(model.w[4], twin.w[4])


@on_ranks(2)
def test_a_loss_that_skips_the_scale_is_refused():
    for stage in STAGES:
        model = Weights(FP16)
        opt = sharded(model, stage)
        model(model.gradients(0)).backward()
        with pytest.raises(StepError, match="backward"):
            opt.step()


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2, CPU)
def test_large_gradients_leave_uncopied_and_outlive_their_tensors(stage):
    model = nn.ParameterList(torch.zeros(1 << 15) for _ in range(2))
    addresses, storages, sent_from = [], [], []

    def note(p):
        addresses.append(range(p.grad.data_ptr(), p.grad.data_ptr() + p.grad.nbytes))
        storages.append(weakref.ref(p.grad.untyped_storage()))

    for p in model:
        p.register_post_accumulate_grad_hook(note)
    opt = halfstep.SGD(model, lr=1, zero=Zero(stage, bucket_bytes=1 << 17))
    start = communicator._Engine.start_exchange

    def start_exchange(engine, sent, received):
        sent_from.extend(piece.data_ptr() for piece in sent if piece.nbytes > 1024)
        return start(engine, sent, received)

    communicator._Engine.start_exchange = start_exchange  # The process ends with its test.
    if rank() == 1:
        dist.barrier()  # Rank 0's messages cannot leave until it has dropped its gradients.
    sum(p.sum() for p in model).mul(100).backward()
    assert [sum(at in memory for at in sent_from) for memory in addresses] == [1, 1]
    opt.zero_grad()
    if rank() == 0:
        assert all(storage() is not None for storage in storages)
        dist.barrier()
    sum(p.sum() for p in model).mul(1 + rank()).backward()
    opt.step()
    opt.zero_grad()
    assert all(p.eq(-1.5).all() for p in model)
    assert all(storage() is None for storage in storages)


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_hooks_that_run_after_halfsteps_may_edit_the_gradient(stage):
    model = nn.ParameterList([torch.zeros(1 << 15)])
    opt = halfstep.SGD(model, lr=1, zero=Zero(stage, bucket_bytes=1 << 16))

    def triple(*_):
        model[0].grad.data.mul_(3)  # This leaves no trace in the tensor's version.

    node = torch.autograd.graph.get_gradient_edge(model[0]).node
    model[0].register_post_accumulate_grad_hook(triple)
    node.register_hook(triple)
    for step in (1, 2):
        model[0].sum().mul(1 + rank()).backward()
        opt.step()
        opt.zero_grad()
        assert model[0].eq(-13.5 * step).all()


@on_ranks(2)
def test_at_stage_one_a_write_to_a_gradient_in_flight_counts_once():
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1 << 15)])
    opt = halfstep.SGD(model, lr=1, zero=Zero(1, bucket_bytes=1 << 16))

    def triple(_):
        model[1].grad.mul_(3)

    model[0].register_hook(triple)  # The other gradient has left by then.
    (model[0].sum() + model[1].sum().mul(1 + rank())).backward()
    opt.step()
    assert model[1].eq(-4.5).all()

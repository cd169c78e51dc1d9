"""ZeRO and `Parallel(data=)` are safe in the loops in which DDP is."""

import gc
import itertools
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn

import halfstep
from halfstep import CommunicationError, StepError, Zero
from halfstep._torch import process_groups
from halfstep.distributed import communicator
from halfstep.distributed.zero import shards
from helpers import noise
from loops import (
    Branches,
    Ours,
    Plain,
    assert_close,
    assign,
    clamp,
    clip,
    divide,
    gradients,
    mask,
    read_elements,
    read_norms,
    zero_model,
)
from ranks import CPU, device_type, die, from_all, my_group, on_ranks, rank

AVERAGED = ("zero1", "zero2", "data")


def step_both(ours, plain):
    for run in (ours, plain):
        run.opt.step()
        run.opt.zero_grad()
    assert_close(ours.weights(), plain.weights())


@on_ranks(2)
def test_one_rank_may_read_gradients_alone():
    for mode in AVERAGED:
        ours, plain = Ours(mode), Plain(2)
        for seed, later in enumerate([(), (divide,), (divide, clip), (mask,)]):
            for run in (ours, plain):
                run.backward(seed)
            if rank() == 0:
                assert_close(read_norms(ours), read_norms(plain))
                assert_close(gradients(ours), gradients(plain))
            for habit in later:
                assert_close(habit(ours) or [], habit(plain) or [])
            step_both(ours, plain)


@on_ranks(2)
def test_what_one_rank_cannot_do_alone_is_refused_on_all():
    def read_between_passes(run):
        if rank() == 0:
            read_norms(run)
        run.backward(1)

    def clip_to_another_norm(run):
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1 + rank())

    faults = {
        "edits elements": lambda run: mask(run) if rank() == 0 else None,
        "further backward": read_between_passes,
        "multiplied by": clip_to_another_norm,
    }
    for mode in AVERAGED:
        ours, plain = Ours(mode), Plain(2)
        for words, fault in faults.items():
            ours.backward(0)
            with pytest.raises(StepError, match=words):
                fault(ours)
                ours.opt.step()
            ours.opt.zero_grad()
            for run in (ours, plain):
                run.backward(2)
            step_both(ours, plain)


def on_rank(index, habit):
    return lambda run: habit(run) if rank() == index else None


def weigh(run):
    torch._foreach_mul_(gradients(run), 1 + 2 * rank())


def copy_half(run):
    for gradient in gradients(run):
        gradient.copy_(gradient / 2)


def restore(run):
    kept = [(p, p.grad.clone()) for p in run.model.parameters() if p.grad is not None]
    run.opt.zero_grad()
    for p, gradient in kept:
        p.grad = gradient


def step(run):
    run.opt.step()


def another_pass(run):
    run.backward(1)


NOT_ALIKE, EARLY, MIXED = "not alike on all", "further backward", "cleared or scaled on some ranks"
UNEQUAL_USES = [
    (AVERAGED, NOT_ALIKE, [on_rank(0, assign)]),
    (AVERAGED, NOT_ALIKE, [on_rank(0, copy_half)]),
    (AVERAGED, NOT_ALIKE, [on_rank(0, read_elements), assign]),
    (AVERAGED, NOT_ALIKE, [on_rank(0, read_elements), restore]),
    (AVERAGED, NOT_ALIKE, [on_rank(0, restore)]),
    (AVERAGED, NOT_ALIKE, [weigh, restore]),
    (AVERAGED, NOT_ALIKE, [weigh, clamp]),
    (AVERAGED, NOT_ALIKE, [weigh, assign]),
    (AVERAGED, NOT_ALIKE, [clamp, on_rank(0, mask)]),
    (AVERAGED, NOT_ALIKE, [clamp, on_rank(1, zero_model)]),
    (AVERAGED, EARLY, [on_rank(0, clip), another_pass, on_rank(1, read_norms)]),
    (["zero2"], MIXED, [on_rank(1, zero_model), another_pass, clamp]),
    (["zero2"], MIXED, [on_rank(1, zero_model), another_pass, assign]),
    (["zero2", "data"], MIXED, [clip, on_rank(1, zero_model)]),
]


@on_ranks(2)
def test_a_mean_that_the_ranks_use_unequally_is_refused_on_all():
    for modes, words, habits in UNEQUAL_USES:
        for mode in modes:
            ours, plain = Ours(mode), Plain(2)
            ours.backward(0)
            with pytest.raises(StepError, match=words):
                for habit in habits:
                    habit(ours)
                ours.opt.step()
            ours.model.zero_grad()
            for run in (ours, plain):
                for habit in (another_pass, assign, another_pass, clip, clamp):
                    habit(run)
            step_both(ours, plain)


@on_ranks(2)
def test_a_lone_read_after_the_step_does_not_pair_with_the_next_iterations():
    for mode in ("zero1", "data"):
        ours = Ours(mode)
        ours.backward(0)
        with pytest.raises(StepError, match=EARLY):
            for habit in (step, on_rank(0, clip), zero_model, another_pass, clip):
                habit(ours)


@on_ranks(2)
def test_a_rank_with_fewer_passes_may_edit_the_mean_and_skip_a_step():
    for mode in AVERAGED:
        ours, plain = Ours(mode), Plain(2)
        for unused in ((0,), ()):
            for run in (ours, plain):
                run.model.zero_grad()
                run.backward(0, (unused, unused))
            if rank() == 0:
                ours.backward(1, (unused, unused))
            plain.backward(1, (unused, unused), without=1)
            for habit in (clip, assign):
                assert_close(habit(ours) or [], habit(plain) or [])
        step_both(ours, plain)


@on_ranks(2)
def test_passes_that_all_ranks_have_discarded_do_not_count():
    for mode in ("zero1", "data"):
        ours, plain = Ours(mode), Plain(2)
        on_rank(0, lambda run: run.backward(0, sync=False))(ours)
        ours.opt.zero_grad()
        for habit in (another_pass, clip, another_pass, restore):
            assert_close(habit(ours) or [], habit(plain) or [])
        step_both(ours, plain)


@on_ranks(2)
def test_no_edit_makes_a_gradient_for_a_parameter_that_no_rank_has_used():
    for mode, habit in itertools.product(AVERAGED, (assign, copy_half, restore, clamp)):
        ours, plain = Ours(mode), Plain(2)
        for shows_none in ((), (1,)):  # As a rank does that has waited for no other.
            ours.backward(0, ((0,), (0,)), sync=False)
            plain.backward(0, ((0,), (0,)))
            if rank() in shows_none:
                ours.model.layers[0].zero_grad()
            for run in (ours, plain):
                habit(run)
            step_both(ours, plain)


@on_ranks(2, CPU)
def test_a_lone_reader_never_pairs_with_the_users_collective():
    group = dist.new_group(timeout=timedelta(seconds=1))
    model = Branches()
    opt = halfstep.SGD(model, zero=2, parallel=halfstep.Parallel(group))
    opt.backward(model(0))
    if rank() == 0:
        with pytest.raises(CommunicationError, match=r"read p\.grad.*Read it on all ranks"):
            model.layers[0].bias.grad.norm()
    else:
        with pytest.raises(RuntimeError, match=r"[Tt]imed out"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


@on_ranks(2)
def test_a_gradient_is_none_only_where_no_rank_has_one():
    for mode in ("zero1", "zero2"):
        ours, plain = Ours(mode), Plain(2)
        for run in (ours, plain):
            run.backward(0, unused=((2,), (1, 2)))
            assert [layer.bias.grad is None for layer in run.model.layers] == [False, False, True]
        assert_close(clip(ours), clip(plain))
        step_both(ours, plain)


@on_ranks(2)
def test_ranks_may_weight_gradients_that_they_still_have():
    for mode, sync in (("zero1", True), ("zero2", False), ("data", True)):
        ours, plain = Ours(mode), Plain(2)
        ours.backward(0, sync=sync)
        torch._foreach_mul_(gradients(ours), 1 + 2 * rank())
        ((plain.model(0) + 3 * plain.model(1)) / 2).backward()
        step_both(ours, plain)


@on_ranks(2)
def test_stages_that_clip_apart_each_get_their_own_factor():
    p = halfstep.place(nn.Parameter(torch.zeros(4).half()), name=f"stage{rank()}")
    opt = halfstep.SGD([p], lr=1, max_grad_norm=5, loss_scale=8)
    opt.backward(p.sum())
    p.grad.mul_(3 + rank())
    opt.step()
    assert opt.report.grad_norm == pytest.approx(10)
    assert opt.master(p).tolist() == pytest.approx([-(3 + rank()) / 2] * 4)


@pytest.mark.parametrize("mode", AVERAGED)
@on_ranks(2)
def test_a_batch_that_fails_on_one_rank_or_on_all_is_dropped_or_refused(mode):
    def fail(_):
        raise torch.OutOfMemoryError

    ours, plain = Ours(mode), Plain(2)
    for failing, then in [
        (who, then) for who in ({0, 1}, {1}) for then in ("agree", "retry", "step")
    ]:
        if device_type() == "cuda" and (failing, then) == ({1}, "agree"):
            continue  # NCCL needs the ranks' collectives in one order.
        # The ranks get to different points.
        hooked = ours.model.layers[rank()].bias
        handle = hooked.register_hook(fail if rank() in failing else lambda _: None)
        failed = torch.zeros(1)
        try:
            ours.backward(0)
        except torch.OutOfMemoryError:
            failed += 1
            ours.model.zero_grad()
        handle.remove()
        if then == "agree":
            dist.all_reduce(failed)
            ours.opt.zero_grad()
        if failed and then != "step":
            ours.backward(0)
        if mode == "zero2" and failing == {1} and then != "agree":
            for _ in range(2):
                with pytest.raises(StepError, match="cleared or scaled on some ranks only"):
                    ours.opt.step()
            ours.opt.zero_grad()
            ours.backward(0)
            plain.backward(0)
        elif then != "step" or failing == {1}:
            plain.backward(0, without=1 if then == "step" else None)
        step_both(ours, plain)


@on_ranks(2)
def test_beside_ddp_stage_1_is_right_and_stage_2_is_refused():
    for stage in (1, 2):
        for optimizer_first in (True, False):
            model, plain = Branches(), Plain(2)
            ddp = None if optimizer_first else nn.parallel.DistributedDataParallel(model)
            settings = plain.opt.defaults | {"zero": Zero(stage, bucket_bytes=1024)}
            opt = halfstep.SGD(model.parameters(), **settings)
            ddp = ddp or nn.parallel.DistributedDataParallel(model)
            ddp(rank()).backward()
            if stage == 2 and device_type() == "cpu":  # On NCCL it sends after DDP, which is right.
                with pytest.raises(StepError, match="takes the place of DDP"):
                    opt.step()
            else:
                opt.step()
                plain.backward(0)
                plain.opt.step()
            assert_close(model.parameters(), plain.weights())


class Synced(nn.Module):
    """It has collectives in backward, and a layer that only rank 0 uses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, seed):
        x = noise((4, 64), 2 * seed + rank())
        for layer in self.layers[:2]:
            x = layer(x).tanh()
            x = x - differentiable.all_reduce(x.mean(0)) / dist.get_world_size()
        return (self.layers[2](x) if rank() == 0 else x).square().mean()


def train_synced(zero):
    model, plain = Synced(), Synced()
    opt, reference = halfstep.SGD(model, lr=1, zero=zero), torch.optim.SGD(plain.parameters(), 1)
    ddp = nn.parallel.DistributedDataParallel(plain, find_unused_parameters=True)
    for run, optimizer in ((ddp, reference), (model, opt)):
        for seed in range(3):
            run(seed).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model.parameters(), [p.detach() for p in plain.parameters()])


@pytest.mark.parametrize("reduce_scatter", [False, True])
@on_ranks(2)
def test_backward_goes_on_while_another_rank_is_in_the_models_collective(reduce_scatter):
    train_synced(Zero(2, bucket_bytes=1024, reduce_scatter=reduce_scatter))


@on_ranks(4)
def test_backward_goes_on_while_a_rank_of_its_node_is_in_the_models_collective():
    train_synced(Zero(2, bucket_bytes=1024, node=rank() // 2))


@on_ranks(2)
def test_where_all_groups_need_one_order_buckets_wait_for_the_models_collectives():
    shards.needs_one_order = lambda *_: True  # As on NCCL. The process ends with its test.
    start, seen = communicator._Engine.start_exchange, []

    def start_exchange(*arguments):
        seen.append(process_groups.collectives_so_far())
        return start(*arguments)

    communicator._Engine.start_exchange = start_exchange
    train_synced(Zero(2, bucket_bytes=1024))
    assert from_all(seen)[0] == seen

    # A model with no collectives has its overlap from the second pass on.
    ours, early = Ours("zero2"), []
    ours.model.layers[0].bias.register_hook(lambda _: early.append(len(seen)))
    for seed in range(2):
        seen.clear()
        ours.backward(seed)
    assert early[0] == 0 < early[1]


@on_ranks(3)
def test_a_subgroup_builds_its_optimizer_alone_and_old_groups_are_used_again():
    group = my_group([0], [1, 2])
    if rank() > 0:
        threads = []
        for _ in range(4):
            model = Branches()
            opt = halfstep.SGD(model, lr=1, zero=2, parallel=halfstep.Parallel(group))
            opt.backward(model(rank()))
            opt.step()
            plain = Branches()
            ((plain(1) + plain(2)) / 2).backward()
            assert_close(model.parameters(), [(p - p.grad).detach() for p in plain.parameters()])
            del opt
            gc.collect()
            threads.append(len(os.listdir("/proc/self/task")))
        assert threads[-1] <= threads[0]
    assert from_all(dist.get_world_size(dist.new_group())) == [3] * 3


@on_ranks(2, CPU)
def test_ctrl_c_between_any_two_messages_leaves_a_whole_step_to_save(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start, countdown = communicator._Engine.start_exchange, [0]

    def start_exchange(*arguments):
        countdown[0] -= 1
        if countdown[0] == 0:
            signal.raise_signal(signal.SIGINT)
        return start(*arguments)

    communicator._Engine.start_exchange = start_exchange
    outcomes = set()
    for messages in range(1, 100):
        ours, plain = Ours("zero2"), Plain(2)
        countdown[0] = messages
        try:
            ours.backward(0)
            ours.opt.step()
            break
        except KeyboardInterrupt:
            halfstep.save(tmp_path, ours.opt, ours.model)
        if stepped := ours.opt.report is not None:
            plain.backward(0)
            plain.opt.step()
        outcomes.add(stepped)
        resumed = Ours("zero1")
        halfstep.load(tmp_path, resumed.opt, resumed.model)
        for run in (ours, resumed):
            assert_close(run.model.parameters(), plain.weights())
    assert outcomes == {False, True}


@on_ranks(2, CPU)
def test_the_old_views_of_moved_state_may_die_during_any_call():
    countdown, old_views = [0], []

    def tick(*_):
        countdown[0] -= 1
        if countdown[0] == 0:
            old_views.clear()  # As the garbage collector may.

    def ticking(call):
        return lambda *arguments: tick() or call(*arguments)

    communicator._Engine.calling = ticking(communicator._Engine.calling)
    torch.get_num_threads = ticking(torch.get_num_threads)  # The process ends with its test.
    for mode in AVERAGED:
        ours, plain = Ours(mode), Plain(2)
        for calls in itertools.count():
            for entry in ours.opt.state.values():
                old_views.extend(entry.values())
                entry.update({key: view.clone() for key, view in entry.items()})
            countdown[0] = calls
            for run in (ours, plain):
                run.backward(calls)
            assert_close(clip(ours), clip(plain))
            is_past_the_last = countdown[0] > 0
            step_both(ours, plain)
            if any(from_all(is_past_the_last)):
                break
        assert calls > 3


@on_ranks(2, CPU)
def test_nothing_writes_to_the_weights_after_their_gathering_has_failed():
    model = nn.ParameterList(torch.zeros(4096) for _ in range(8))
    opt = halfstep.SGD(model, lr=1, zero=Zero(1, overlap_gather=True, bucket_bytes=16384))
    params = list(model)
    sum(p.sum() for p in params).backward()
    opt.step()
    if rank() == 1:
        opt.wait()
        time.sleep(0.5)
        die()
    wait = communicator._Started.wait

    def fail_once(started):
        communicator._Started.wait = wait
        wait(started)
        raise CommunicationError("pretended")

    communicator._Started.wait = fail_once
    with pytest.raises(CommunicationError, match="pretended"):
        opt.wait()
    for p in params:
        p.data.fill_(7)  # As if the memory were freed, and another tensor's by now.
    del opt
    gc.collect()
    assert all(p.eq(7).all() for p in params)

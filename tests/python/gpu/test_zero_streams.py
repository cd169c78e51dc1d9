"""ZeRO among torch's streams and in its allocator, and proof that these tests notice a slip."""

import pytest
import torch
import torch.distributed as dist

from halfstep.distributed import communicator
from helpers import NAN
from ranks import GPU, SIMULATED, on_ranks, rank
from sharded import BUCKET, Pair, Weights

simulated = pytest.mark.skipif(not SIMULATED, reason="a card may happen to be in time, or hang")


def train_with_gradients_from_another_stream():
    pair = Pair(2, Weights(shapes=[(BUCKET // 2,)] * 6))
    pair.train(range(2))  # On NCCL, gradients leave during backward from the second pass on.
    pair.twin(pair.twin.gradients(2)).backward()
    other = torch.cuda.Stream()
    with torch.cuda.stream(other):
        for p in pair.model.w:
            p.grad = torch.zeros_like(p)
    torch.cuda.current_stream().wait_stream(other)
    pair.model(pair.model.gradients(2)).backward()
    with torch.cuda.stream(other):
        next_users = [torch.full_like(p, NAN) for p in pair.model.w]
    other.synchronize()
    del next_users
    pair.step()
    pair.assert_same()


@on_ranks(2, GPU)
def test_a_gradient_made_on_another_stream_is_not_reused_before_it_is_packed():
    train_with_gradients_from_another_stream()


@simulated
@on_ranks(2, GPU)
def test_without_record_stream_that_test_fails():
    torch.Tensor.record_stream = lambda *_: None
    with pytest.raises(AssertionError):
        train_with_gradients_from_another_stream()


@simulated
@on_ranks(2, GPU)
def test_without_a_wait_for_nccls_stream_that_test_fails():
    start = communicator._Engine.start_exchange

    def start_without_a_wait(*arguments):
        started = start(*arguments)
        started.wait = lambda: None
        return started

    communicator._Engine.start_exchange = start_without_a_wait
    with pytest.raises(AssertionError):
        train_with_gradients_from_another_stream()


@on_ranks(2, GPU)
def differing_calls(slip):
    groups = dist.group.WORLD, dist.new_group()
    calls = [
        lambda: dist.all_reduce(torch.ones(4 + (slip == "size") * rank())),
        lambda: dist.all_reduce(torch.ones(4), group=groups[1]),
        lambda: dist.broadcast(torch.ones(4), 0),
    ]
    swapped = {"groups": (1, 0, 2), "kinds": (2, 1, 0)}.get(slip) if rank() == 1 else None
    for group in groups:
        dist.barrier(group)
    for index in swapped or range(3):
        calls[index]()
    torch.cuda.synchronize()


@simulated
@pytest.mark.parametrize("slip", ["groups", "kinds", "size"])
def test_ranks_whose_collectives_differ_fail(gpu, slip, monkeypatch):
    monkeypatch.setattr("ranks.DEVICE", "cuda")
    with pytest.raises(pytest.fail.Exception, match="The process crashed"):
        differing_calls(slip=slip)
    differing_calls(slip=None)

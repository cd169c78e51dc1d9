"""ZeRO among torch's streams and in its allocator. These need a GPU."""

import torch

from helpers import NAN
from ranks import on_ranks
from sharded import BUCKET, Pair, Weights


@on_ranks(2)
def test_a_gradient_made_on_another_stream_is_not_reused_before_it_is_packed(gpu):
    pair = Pair(2, Weights(shapes=[(BUCKET // 2,)] * 6).cuda())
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

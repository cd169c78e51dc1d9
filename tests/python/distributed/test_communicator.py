"""The communicator on torch.distributed delivers every byte to the right rank."""

import random

import pytest
import torch.distributed as dist

from halfstep import _native
from halfstep._torch import process_groups
from halfstep.distributed import communicator
from ranks import my_group, on_ranks, rank

SIZES = (0, 0, 1, 3, 8, 1001, 300_001)


def message(*key):
    generator = random.Random(str(key))
    return generator.randbytes(generator.choice(SIZES))


def assert_conforms(group):
    comm = communicator.connect(group)
    me, members = rank(), dist.get_process_group_ranks(group)
    nothing = [b""] * len(members)
    assert _native.exchange(comm, nothing) == nothing
    assert _native.gather(comm, b"") == nothing
    for turn in range(8):
        received = _native.exchange(comm, [message(turn, me, other) for other in members])
        assert received == [message(turn, other, me) for other in members]
        gathered = _native.gather(comm, message(turn, me))
        assert gathered == [message(turn, other) for other in members]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@on_ranks(lambda size: size)
def test_uneven_and_empty_pieces_arrive_in_rank_order(size):
    assert_conforms(dist.group.WORLD)


@on_ranks(2)
def test_a_duplicate_of_a_gloo_group_has_a_link_for_each_direction():
    group = process_groups.duplicate(dist.group.WORLD, "links")
    assert len(process_groups._gloo_devices(group)) == 2
    dist.barrier()


@on_ranks(4)
def test_subgroups_exchange_among_themselves():
    assert_conforms(my_group([0, 2, 3], [1]))

"""The communicator on torch.distributed delivers every byte to the right rank."""

import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from halfstep import _native
from halfstep._torch import process_groups
from halfstep.distributed import communicator
from ranks import CPU, my_group, on_ranks, rank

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


@on_ranks(2, CPU)
def test_a_duplicate_of_a_gloo_group_has_a_link_for_each_direction():
    group = process_groups.duplicate(dist.group.WORLD, "links")
    assert len(process_groups._gloo_devices(group)) == 2
    dist.barrier()


@on_ranks(4)
def test_subgroups_exchange_among_themselves():
    assert_conforms(my_group([0, 2, 3], [1]))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch has no back ends in Python")
def test_a_back_end_without_options_has_the_default_timeout():
    class Bare(torch._C._distributed_c10d.Backend):
        def getBackendName(self):
            return "bare"

    group, backend = dist.ProcessGroup(dist.HashStore(), 0, 1), Bare(0, 1)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    assert process_groups.timeout_of(group) == dist.default_pg_timeout


def test_after_one_timeout_the_other_messages_are_not_given_theirs():
    waits = []

    class Lost:
        def wait(self, timeout):
            waits.append(timeout)
            raise RuntimeError("Timed out")

    communicator._Started(None, [Lost(), Lost()], timedelta(minutes=30))._wait_for_each()
    assert waits == [timedelta(minutes=30), timedelta(milliseconds=1)]

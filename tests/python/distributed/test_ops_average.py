"""ops.average on real ranks."""

import pytest
import torch
import torch.distributed as dist

import halfstep
from halfstep import ops
from helpers import DTYPES, FP16, FP32, noise
from ranks import CPU, my_group, on_ranks, rank
from rules import complex_noise


def tensors_of(owner):
    real = [noise(shape, owner).to(t) for t in DTYPES for shape in ((), (0,), (40, 300))]
    largest = [torch.full((3,), torch.finfo(t).max, dtype=t) for t in (FP16, FP32)]
    views = [noise((9, 7), owner).t(), noise((20,), owner)[::3]]
    return [*real, *largest, *views, complex_noise((5,), owner)]


def mean_of(a, b):
    wide = torch.promote_types(a.dtype, torch.float64)
    return ((a.to(wide) + b.to(wide)) / 2).to(a.dtype)


def assert_equal(found, expected):
    torch.testing.assert_close(found, list(expected), rtol=0, atol=0)


@on_ranks(2)
def test_the_mean_reaches_all_ranks_or_one_in_wait():
    means = [*map(mean_of, tensors_of(0), tensors_of(1))]
    for to in (None, 0, 1):
        tensors = tensors_of(rank())
        averaging = ops.average([*tensors, tensors[2]], to=to, check=to == 0)
        assert_equal(tensors, tensors_of(rank()))
        averaging.wait()
        assert_equal(tensors, means if to in (None, rank()) else tensors_of(rank()))
        tensors[0].fill_(7)
        averaging.wait()
        assert tensors[0] == 7
    ops.average([]).wait()


@on_ranks(2, CPU)
def test_an_average_starts_without_the_other_rank_and_several_may_be_under_way():
    signal, tensors = my_group([0, 1]), [torch.tensor(rank() + float(i)) for i in range(3)]
    if rank() == 1:
        dist.barrier(signal)
    started = [ops.average(tensor) for tensor in tensors]
    if rank() == 0:
        dist.barrier(signal)
    for averaging in reversed(started):
        averaging.wait()
    assert tensors == [0.5, 1.5, 2.5]


@on_ranks(3)
def test_the_receiver_is_a_rank_of_the_group():
    group, tensor = my_group([0], [1, 2]), torch.tensor(float(rank()))
    ops.average(tensor, group, to=0).wait()
    assert tensor == [0, 1.5, 2][rank()]


@on_ranks(2)
def test_bad_input_changes_nothing_and_with_check_is_raised_on_all_ranks():
    tensor = torch.full((4,), float(rank()))
    with pytest.raises(halfstep.ArgumentError, match="Ranks 0 and 1 differ"):
        ops.average(tensor[: 2 + rank()], check=True)
    with pytest.raises(halfstep.ArgumentError, match="Ranks 0 and 1 differ"):
        ops.average(tensor, to=rank(), check=True)
    with pytest.raises(halfstep.ArgumentError, match="Ranks 0 and 1 differ"):
        ops.average(tensor.view(1 + rank(), -1)).wait()
    with pytest.raises(halfstep.ArgumentError, match=r"torch\.int64"):
        ops.average(tensor.long() if rank() else tensor, check=True)
    first = tensor.double()
    with pytest.raises(halfstep.ArgumentError, match="share memory"):
        ops.average([first, tensor, tensor[1:]]).wait()
    assert first.tolist() == tensor.tolist() == [rank()] * 4
    with pytest.raises(halfstep.ArgumentTypeError, match="order differs between ranks"):
        halfstep.SGD({tensor})

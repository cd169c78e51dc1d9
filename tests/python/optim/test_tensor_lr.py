"""A learning rate that is a tensor on the parameters' device, and is read there."""

import pytest
import torch

import halfstep
from helpers import BF16, DTYPES, INF, NAN, adamw, differences, make_params, snapshot, train


@pytest.mark.parametrize("lr_dtype", DTYPES, ids=str)
def test_an_lr_edited_in_place_gives_the_bits_of_the_same_numbers(device, lr_dtype):
    lr = torch.ones((), dtype=lr_dtype, device=device)
    by_tensor, by_number = (
        adamw(make_params(BF16, device), lr=learning_rate) for learning_rate in (lr, 1.0)
    )
    for seed, learning_rate in enumerate([0.5, 0.0, 0.125]):
        lr.fill_(learning_rate)
        by_number.set_lr(learning_rate)
        train(by_tensor, [seed])
        train(by_number, [seed])
    assert not differences(snapshot(by_tensor), snapshot(by_number))


@pytest.mark.parametrize("learning_rate", [-1.0, NAN, INF])
def test_an_lr_edited_out_of_range_is_refused_and_changes_nothing(device, learning_rate):
    lr = torch.tensor(0.5, device=device)
    opt = adamw(make_params(BF16, device), lr=lr)
    train(opt, [0])
    before = snapshot(opt)
    lr.fill_(learning_rate)
    with pytest.raises(halfstep.ArgumentError, match="lr"):
        train(opt, range(3))  # A GPU tells two steps late.
    assert not differences(snapshot(opt), before)

    lr.fill_(0.5)
    train(opt, [1])
    assert differences(snapshot(opt), before)


def test_an_lr_of_several_elements_is_refused_with_its_group(device):
    opt = adamw([{"params": [p]} for p in make_params(BF16, device)])
    train(opt, [0])
    opt.param_groups[1]["lr"] = torch.ones(2, device=device)
    with pytest.raises(halfstep.ArgumentError, match=r"group 1.*lr.*1( floating |-)element"):
        opt.step()

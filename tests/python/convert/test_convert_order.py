"""A checkpoint with no names is refused where the optimizer lists parameters in another order."""

import pytest
import torch

import halfstep
from halfstep.convert._load import load_run
from halfstep.convert._run import Run, Saved
from helpers import BF16, noise, same_bits


def test_two_swapped_parameters_of_one_shape_are_refused():
    masters = [noise((4, 5), seed) for seed in range(2)]
    params = [torch.nn.Parameter(master.to(BF16)) for master in masters]
    opt = halfstep.AdamW(zip("ab", params, strict=True))

    def run(order):
        return Run(None, state={p: Saved(m, None) for p, m in zip(params, order, strict=True)})

    with pytest.raises(halfstep.CheckpointError, match=r"'a' has the values .* place of 'b'"):
        load_run(opt, lambda: run(masters[::-1]))
    assert not opt.state
    assert same_bits(params[0], masters[0].to(BF16))
    load_run(opt, lambda: run(masters))
    assert same_bits(opt.master(params[1]), masters[1])

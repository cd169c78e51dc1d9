"""A run that is resumed by new processes, in any number, equals an unbroken one."""

import logging

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from checkpoints import Run, Small, program, raw, stored_bytes
from helpers import BF16, FP16
from ranks import on_ranks, rank, world_size

OVERFLOWS = (2, 4, 5)


def build(dtype, seed, **options):
    """The kernel is large enough for ZeRO to cut it in the middle of a row."""
    scale = halfstep.DynamicLossScale(policy="megatron", init_scale=256, growth_interval=2)
    model = Small(dtype, seed=seed, channels=401)
    run = Run(model, loss_scale=scale, max_grad_norm=1.0, **options)
    return run, torch.optim.lr_scheduler.OneCycleLR(run.opt, 0.05, total_steps=12)


def train(run, scheduler, steps):
    for step in steps:
        run.train([step], OVERFLOWS)
        scheduler.step()


@on_ranks(lambda size, **_: size)
def stretch(size, folder, first, last):
    """Loads the run at step `first`, and saves it at `last`."""
    for dtype, stage in ((FP16, 1 + size % 2), (BF16, 2 - size % 2)):
        run, scheduler = build(dtype, seed=first, zero=stage)
        if first:
            scheduler.load_state_dict(run.load(folder / f"{dtype}-{first}"))
        train(run, scheduler, range(first, last))
        handle = run.save(folder / f"{dtype}-{last}", extra=scheduler.state_dict(), wait=size > 2)
        unbroken = build(dtype, seed=0, parallel=False)
        train(*unbroken, range(last))
        assert run.state() == unbroken[0].state()
        assert run.opt.state[run.model.conv.weight]["step"] == len({*range(last)} - {*OVERFLOWS})
        if handle:
            handle.wait()


def test_across_overflows_and_changes_of_zero_size(tmp_path):
    stretch(size=4, folder=tmp_path, first=0, last=5)
    for size in (1, 2, 3):
        stretch(size=size, folder=tmp_path, first=5, last=6 + size)

    for dtype in (FP16, BF16):
        run, scheduler = build(dtype, seed=0)
        train(run, scheduler, range(9))
        folder, alone = tmp_path / f"{dtype}-9", tmp_path / "alone"
        run.save(alone, extra=scheduler.state_dict())
        assert sum(stored_bytes(folder)) == sum(stored_bytes(alone))
        assert min(stored_bytes(folder)) > 0.2 * sum(stored_bytes(folder))
        program("export", folder, tmp_path)
        for name, tensor in load_file(tmp_path / "model.safetensors").items():
            assert raw(tensor) == raw(run.model.state_dict()[name]), name


@on_ranks(lambda size, **_: size)
def own_values(size, folder):
    heard = []
    logging.getLogger("halfstep").addFilter(lambda record: heard.append(record.getMessage()))
    own = [halfstep.PerRank(rank()), halfstep.PerRank({"t": torch.ones(rank())})]
    if size == 3:
        halfstep.save(folder, None, extra=[rank(), *own])
    first, number, nested = halfstep.load(folder, None)
    assert first == 0
    if world_size() == 3:
        assert (number, nested["t"].tolist(), heard) == (rank(), rank() * [1], [])
    else:
        assert (number, nested) == (None, None)
        assert "from 3 ranks" in heard[0]


def test_values_per_rank_come_back_only_to_as_many_ranks(tmp_path):
    own_values(size=3, folder=tmp_path)
    own_values(size=2, folder=tmp_path)


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_weights_on_their_way_are_waited_for(tmp_path, stage):
    def overlapping(seed):
        zero = halfstep.Zero(stage, overlap_gather=True)
        return Run(Small(seed=seed, channels=401), zero=zero).train([seed])

    run, resumed = overlapping(0), overlapping(1)
    run.save(tmp_path)
    resumed.load(tmp_path)
    assert resumed.state() == run.state()

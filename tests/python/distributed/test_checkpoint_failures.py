"""Killed processes, failing writes and damaged files, on one rank of several."""

import itertools
import os
import random
import resource
import signal
import time
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

import halfstep
from checkpoints import DAMAGES, Run, Small, contents_of, damage, program
from helpers import BF16, adamw, differences, snapshot
from ranks import CONTEXT, CPU, TEST_SECONDS, die, from_all, my_group, on_ranks, rank


def wide_run(seed=0):
    return Run(Small(seed=seed, channels=401), zero=2).train([seed])


@contextmanager
def full_disk(here):
    """Python ignores SIGXFSZ, so a write past the limit fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]) if here else before)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_ranks(2)
def test_a_failed_write_reaches_all_ranks_and_leaves_the_old_checkpoint(tmp_path):
    run = wide_run()
    run.save(tmp_path)
    files = contents_of(tmp_path)
    run.train([1])
    endings = {
        "at once": lambda: run.save(tmp_path),
        "at wait": lambda: run.save(tmp_path, wait=False).wait(),
        "at the next save": lambda: [run.save(tmp_path, wait=False) for _ in range(2)],
        "at the next load": lambda: [run.save(tmp_path, wait=False), run.load(tmp_path)],
    }
    for culprit, (when, call) in itertools.product((0, 1), endings.items()):
        with full_disk(rank() == culprit), pytest.raises(halfstep.CheckpointError, match="large"):
            call()
        dist.barrier()
        assert contents_of(tmp_path) == files, (culprit, when)
        dist.barrier()
    run.save(tmp_path, extra="later")
    assert run.load(tmp_path) == "later"


@on_ranks(2)
def test_damage_in_one_ranks_file_is_named_on_all_and_nothing_changes(tmp_path):
    run, target = wide_run(), wide_run(seed=1)
    target.save(tmp_path / "other")
    before = target.state()
    for how in DAMAGES:
        run.save(tmp_path / how)
        name = from_all(rank() == 0 and damage(how, tmp_path / how, tmp_path / "other"))[0]
        with pytest.raises(halfstep.CheckpointError, match=name):
            target.load(tmp_path / how)
        assert target.state() == before, how


@on_ranks(2)
def test_a_mistake_on_one_rank_raises_on_all(tmp_path):
    run, odd, folder = wide_run(), rank() == 1, tmp_path / "saved"
    run.save(folder)
    wide_run(seed=1).save(tmp_path / "other")
    before, files = run.state(), contents_of(folder)
    larger = nn.ModuleDict({"added": nn.Linear(1, 1)} if odd else {})
    mistakes = {
        "path": lambda: run.save(None if odd else folder),
        "state_dict": lambda: run.save(folder, extra=halfstep.PerRank(print if odd else 1)),
        "moments": lambda: run.save(folder, moments=odd),
        "`wait`": lambda: run.save(folder, wait=odd),
        "one folder|missing|No such": lambda: run.save(tmp_path / f"of-{rank()}"),
        "another folder than rank 0": lambda: run.load(tmp_path / "other" if odd else folder),
        "strict": lambda: run.load(folder, strict=odd),
        "added.weight": lambda: halfstep.load(folder, run.opt, [run.model, larger]),
        "give each a group": lambda: Run(Small(seed=rank())).save(folder),
    }
    for message, call in mistakes.items():
        with pytest.raises(halfstep.Error, match=message):
            call()
        assert (run.state(), contents_of(folder)) == (before, files), message
        dist.barrier()

    own = my_group([0], [1])
    Run(Small(seed=rank())).save(tmp_path / f"own-{rank()}", group=own, extra=rank())
    assert Run().load(tmp_path / f"own-{rank()}", group=own) == rank()


@on_ranks(2, CPU)
def test_a_rank_that_is_gone_fails_the_save_rather_than_hanging_it(tmp_path):
    run = wide_run()
    run.save(tmp_path)
    files = contents_of(tmp_path)
    dist.barrier()
    if rank() == 1:
        die()
    with pytest.raises(halfstep.CommunicationError):
        run.save(tmp_path)
    assert contents_of(tmp_path) == files


def steady_run(**options):
    """With a constant gradient, the count of steps decides every value."""
    model = nn.ParameterList(torch.zeros(50_000, dtype=BF16) for _ in range(4))
    for p in model:
        p.grad = torch.ones_like(p)
    return adamw(model, **options), model


def save_for_ever(folder, store, index, size, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=index, world_size=size)
    opt, model = steady_run(parallel=False)
    with suppress(halfstep.CommunicationError):
        for number in itertools.count(1):
            began = time.monotonic()
            opt.step()
            handle = halfstep.save(folder, opt, model, extra=number, wait=number % 2 == 0)
            if handle:
                handle.wait()
            pipe.send((number, time.monotonic() - began))
    os._exit(0)


def test_after_kill_9_the_old_or_the_new_checkpoint_loads_whole(tmp_path):
    folder, rng = tmp_path / "saved", random.Random(0)
    for attempt, size in enumerate([1, 1, 2] * 4):
        pipes = [CONTEXT.Pipe(duplex=False) for _ in range(size)]
        jobs = [(folder, str(tmp_path / str(attempt)), i, size, pipes[i][1]) for i in range(size)]
        savers = [CONTEXT.Process(target=save_for_ever, args=job, daemon=True) for job in jobs]
        reports = pipes[0][0]
        try:
            for saver in savers:
                saver.start()
            for _ in range(2):
                assert reports.poll(TEST_SECONDS)
                done, seconds = reports.recv()
            time.sleep(2 * seconds * rng.random())
            victim = rng.choice(savers)
            victim.kill()
            for saver in savers:
                saver.join(TEST_SECONDS)
            assert [s.exitcode for s in savers] == [-signal.SIGKILL * (s is victim) for s in savers]
        finally:
            for saver in savers:
                saver.kill()
        while reports.poll():
            done, _ = reports.recv()
        (opt, model), (replay, _) = steady_run(), steady_run()
        number = halfstep.load(folder, opt, model)
        assert number in (done, done + 1)
        for _ in range(number):
            replay.step()
        assert differences(snapshot(opt), snapshot(replay)) == []
    halfstep.save(folder, opt)
    assert len(contents_of(folder)) == 2  # What the killed saves left is gone.
    program("verify", folder)

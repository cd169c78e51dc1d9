"""The example GPT on real ranks, one of which is made slow."""

import logging.handlers
import runpy
import time
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import halfstep
from ranks import CPU, GPU, on_ranks, rank

DELAY = 0.1


def train(zero, given, slow_in):
    """Returns the second report of five steps each."""

    def lag(place):
        if place == slow_in and rank() == 2:
            time.sleep(DELAY)

    gpt = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gpt.py"))
    torch.manual_seed(0)
    model = gpt["GPT"](gpt["Config"](context=8, width=16, layers=1, heads=2))
    model.norm.weight.register_hook(lambda _: lag("backward"))
    model = model if zero else DistributedDataParallel(model)
    optimizer = halfstep.AdamW(model, zero=zero)
    timer = halfstep.Stragglers(optimizer if given else None, every=5, patience=2, margin=DELAY / 4)
    for _ in range(10):
        lag("(outside sections)")
        tokens = torch.randint(256, (2, 8))
        with timer.section("forward", work=tokens.numel()):
            lag("forward")
            loss = model(tokens).square().mean()
        with timer.section("backward"):
            optimizer.backward(loss)
        with timer.section("step"):
            optimizer.step()
            optimizer.zero_grad()
        report = timer.step()
    return report


@pytest.mark.parametrize(
    ("zero", "given", "slow_in"),
    [
        (0, False, "forward"),
        (0, True, "backward"),
        (1, False, "backward"),
        (2, True, "(outside sections)"),
    ],
)
@on_ranks(4, CPU)
def test_the_slow_rank_is_named_and_the_others_wait(zero, given, slow_in):
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("halfstep").addHandler(log)
    report = train(zero, given, slow_in)
    assert [(slow.rank, slow.section, slow.reports) for slow in report.slow] == [(2, slow_in, 2)]
    for other in (0, 1, 3):
        assert report.waiting[other] - report.waiting[2] > DELAY / 2
        assert report.compute[2] - report.compute[other] > DELAY / 2
    warned = [record.getMessage()[:14] for record in log.buffer]
    assert warned == (["Rank 2 is slow"] if rank() == 0 else [])


@on_ranks(2, GPU)
def test_a_rank_whose_gpu_has_more_to_do_is_named():
    timer, work = halfstep.Stragglers(every=2, patience=1, margin=1e-4), torch.ones(4)
    for _ in range(2):
        with timer.section("forward"):
            for _ in range(1 + 500 * rank()):
                work.neg_()
        report = timer.step()
    assert [(slow.rank, slow.section) for slow in report.slow] == [(1, "forward")]


@on_ranks(2)
def test_a_switch_on_one_rank_reaches_all_at_the_next_report():
    with pytest.raises(halfstep.ArgumentError, match="rank 0 has every 2 and rank 1 has every 3"):
        halfstep.Stragglers(every=2 + rank())
    timer = halfstep.Stragglers(every=2)

    def period():
        for _ in range(2):
            with timer.section(f"stage {rank()}"):
                pass
            report = timer.step()
        return timer.enabled, report and [s.seconds.max_rank for s in report.sections.values()]

    assert period() == (True, [0, 1])
    if rank() == 1:
        timer.enabled = False
    assert [period(), period()] == [(False, None)] * 2
    if rank() == 0:
        timer.enabled = True
    assert [period(), period()] == [(True, None), (True, [0, 1])]

"""Runs that the real peers have just started go on in halfstep as they do in the peers."""

import peers
import pytest
from scenario import AFTER, RUNS, ZERO_RUNS, check_continuation

from ranks import on_ranks, rank


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    folder = (request.config.getoption("--record") or tmp_path_factory.mktemp("peers")).resolve()
    peers.record_deepspeed(folder=folder)
    peers.record_megatron(folder=folder)
    peers.record_internevo(folder=folder)
    return folder


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("run", RUNS)
def test_run_continues_on_one_rank(run, after, folder):
    check_continuation(run, after, folder)


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(3)
def test_run_continues_on_three_ranks(stage, folder):
    for run in RUNS if stage == 2 else ZERO_RUNS:
        for after in AFTER:
            check_continuation(run, after, folder, rank(), 3, zero=stage)

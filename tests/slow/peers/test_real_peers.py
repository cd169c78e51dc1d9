"""Runs that the real peers have just started go on in halfstep as they do in the peers."""

import peers
import pytest
from scenario import AFTER, RUNS, check_continuation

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


@on_ranks(3)
def test_run_continues_on_three_ranks(folder):
    for run in RUNS:
        check_continuation(run, "cuts", folder, rank(), 3, zero=2)
    check_continuation("zero2_bf16", "growth", folder, rank(), 3, zero=1)

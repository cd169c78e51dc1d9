"""halfstep's Adam, AdamW and SGD pass the cases that torch keeps for its own."""

import inspect
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import halfstep
import optim_db_cases
from ranks import CONTEXT  # Its processes start with PyTorch imported.

NAMES = ("Adam", "AdamW", "SGD")


def test_every_cpu_configuration_and_error_case_passes():
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        outcomes = pool.submit(optim_db_cases.outcomes).result()
    failures = [": ".join(outcome) for outcome in outcomes if outcome[-1] is not None]
    assert not failures, "\n".join(failures)
    counts = Counter((name, kind) for name, kind, *_ in outcomes)
    assert all(counts[name, "configuration"] >= 20 and counts[name, "error"] >= 5 for name in NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_defaults_are_torchs(name):
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (getattr(torch.optim, name), getattr(halfstep, name))
    )
    assert ours[: len(theirs)] == theirs


def test_a_warning_points_at_the_callers_line():
    p = torch.nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="duplicate") as caught:
        halfstep.Lion(iter([p, p]))
    assert [warning.filename for warning in caught] == [__file__]

"""Runs the CPU cases of torch's own optim_db on torch's optimizer and on halfstep's.

Call `outcomes` in a process of its own: importing the database freezes torch's flags.
"""

import sys
import traceback
import types
import unittest
import warnings

import pytest
import torch

import halfstep


def check_configuration(kinds, case, dtype):
    runs = []
    for kind in kinds:
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(5, 17, dtype=dtype), torch.nn.Linear(17, 3, dtype=dtype)
        )
        opt = kind(model.parameters(), **case.kwargs)
        for batch in torch.randn(7, 4, 5, dtype=dtype):
            opt.zero_grad()
            model(batch).abs().square().mean().backward()
            opt.step()
        runs.append([{"weight": p, **opt.state[p]} for p in model.parameters()])
    for theirs, ours in zip(*runs, strict=True):
        theirs = {key: value for key, value in theirs.items() if value is not None}
        if "step" in theirs:  # torch's float32 would stop counting at 2^24.
            theirs["step"] = theirs["step"].double()
        torch.testing.assert_close({key: ours[key] for key in theirs}, theirs)


def check_error(kinds, case):
    given = case.optimizer_error_input
    for kind in kinds:
        params = [torch.nn.Parameter(torch.ones(1))] if given.params is None else given.params
        if isinstance(params, list):  # An optimizer fills in the dicts that it is given.
            params = [dict(item) if isinstance(item, dict) else item for item in params]
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            opt = kind(params, **given.kwargs)
            if case.error_on.name == "STEP_ERROR":
                opt.step()


def outcome(check, *arguments):
    try:
        check(*arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def outcomes():
    """For each case: the optimizer, the kind of case, its title, and the failure or None."""
    # The database's modules import this, and the cases need nothing from it.
    sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
    from torch.testing._internal.common_optimizers import optim_db

    torch.set_num_threads(1)
    warnings.simplefilter("always")
    found = []
    for info in optim_db:
        if (name := info.optim_cls.__name__) not in ("Adam", "AdamW", "SGD"):
            continue
        kinds = (info.optim_cls, getattr(halfstep, name))
        for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128):
            for case in info.optim_inputs_func("cpu", dtype):
                failure = outcome(check_configuration, kinds, case, dtype)
                found.append([name, "configuration", f"{case.desc}, {dtype}", failure])
        for case in info.optim_error_inputs_func("cpu", torch.float32):
            failure = outcome(check_error, kinds, case)
            found.append([name, "error", case.optimizer_error_input.desc, failure])
    return found

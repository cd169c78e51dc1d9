"""Two optimizers of a real peer, one of them patched, take the same steps."""

import warnings
from enum import Enum
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import halfstep

# What the gradients are at each step: large (clipped), small (not clipped), one missing, or one
# element infinite or NaN on the last rank only. A scale that grows after 2 steps grows and is cut.
EVENTS = "LsLLiLmsnnLL"
SCALE, INTERVAL = 1024.0, 2


class Model(nn.Module):
    """Its gradients depend on the step and the rank alone, so that rounding does not build up."""

    def __init__(self, dtype):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        shapes = {"split": (67, 129), "tied": (5, 7), "whole": (31, 3), "bias": (13,), "gain": ()}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, generator=generator).to(dtype)))
        self.split.tensor_model_parallel = True
        self.tied.ds_pipe_replicated = self.tied.shared = True

    def groups(self):
        return [
            {"params": [self.tied, self.split, self.whole], "weight_decay": 0.1},
            {"params": [self.bias, self.gain], "lr": 3e-3},
        ]

    def forward(self, step, event):
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        loss = 0
        for name, param in self.named_parameters():
            gradient = torch.randn(param.shape, generator=generator) / param.numel() ** 0.5
            gradient *= 0.05 if event == "s" else 2
            # In a gradient that no norm counts, so only the overflow check can find it.
            if name == "tied" and event in "in" and dist.get_rank() == dist.get_world_size() - 1:
                gradient[2, 3] = torch.inf if event == "i" else torch.nan
            if not (name == "whole" and event == "m"):
                loss = loss + (param.float() * gradient).sum()
        return loss


def assert_same(ours, theirs, where):
    """To rounding, which for a tensor is relative to its largest element."""
    assert type(ours) is type(theirs), (where, ours, theirs)
    if isinstance(ours, torch.Tensor) and ours.is_floating_point():
        rounding = max(2e-6, torch.finfo(ours.dtype).eps)
        atol = rounding * theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=atol, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
    elif isinstance(ours, float):
        assert ours == pytest.approx(theirs, rel=2e-6, nan_ok=True), (where, ours, theirs)
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs), (where, list(ours), list(theirs))
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, list | tuple):
        assert_same(dict(enumerate(ours)), dict(enumerate(theirs)), where)
    elif hasattr(ours, "__dict__") and not isinstance(ours, Enum | torch.Tensor):
        assert_same(vars(ours), vars(theirs), where)
    else:
        assert ours == theirs, (where, ours, theirs)


def take_step(run, step, event):
    """What the peer says of the step, and how many elements halfstep measured for it."""
    with mock.patch.object(halfstep.ops, "total_norm", wraps=halfstep.ops.total_norm) as spy:
        said = run.step(step, event)
    return said, sum(tensor.numel() for call in spy.call_args_list for tensor in call.args[0])


def check_twins(name, build, events=EVENTS, *, patched=True, measures=True):
    """`build` gives an object with `model`, `opt` and `step`. Returns what each step said.

    With `patched` false this rank leaves both alone, while other ranks patch theirs.
    """
    ours, theirs = build(), build()
    members = set(vars(ours.opt))

    def check_step(step, event, on_halfstep):
        where = f"{name}, step {step} ({event})"
        said, measured = take_step(ours, step, event)
        expected, leaked = take_step(theirs, step, event)
        assert leaked == 0, where
        assert (measured > 0) == on_halfstep, where
        assert measured < 1.1 * sum(p.numel() for p in ours.model.parameters()), where  # One pass.
        assert_same(said, expected, f"{where}, result")
        assert_same(ours.opt.state_dict(), theirs.opt.state_dict(), f"{where}, state")
        assert_same(*(dict(run.model.state_dict()) for run in (ours, theirs)), f"{where}, weights")
        assert_same(*([p.grad for p in run.model.parameters()] for run in (ours, theirs)), where)
        return said

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2 * patched):
            assert halfstep.patch(ours.opt) is True, name
    history = [check_step(*entry, patched and measures) for entry in enumerate(events)]

    assert halfstep.unpatch(ours.opt) is patched, name
    assert set(vars(ours.opt)) - members <= set(vars(theirs.opt)), name
    assert not halfstep.unpatch(ours.opt), name
    check_step(len(events), "L", False)
    assert halfstep.patch(ours.opt), name
    check_step(len(events) + 1, "L", measures)
    return history


def check_declined(opt, reason):
    before = dict(vars(opt))
    with pytest.warns(UserWarning, match=reason):
        assert halfstep.patch(opt) is False
    assert list(vars(opt)) == list(before)
    assert all(vars(opt)[name] is value for name, value in before.items())


def check_everything_happened(history):
    """Of a run through EVENTS with a dynamic scale, whose steps say `skipped`, `norm`, `scale`."""
    assert [said["skipped"] for said in history] == [event in "in" for event in EVENTS]
    norms = [float(said["norm"]) for said in history if not said["skipped"]]
    assert 0 < min(norms) < 1 < max(norms), norms
    changes = {b["scale"] / a["scale"] for a, b in pairwise(history)}
    assert changes == {0.5, 1, 2}, changes

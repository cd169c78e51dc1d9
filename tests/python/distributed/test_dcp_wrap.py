"""torch.distributed.checkpoint saves, loads and reshards a wrapped optimizer under ZeRO."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import halfstep
from halfstep import ArgumentError
from helpers import BF16, FP32, through_a_file
from ranks import my_group, on_ranks, rank
from test_dcp_zero import load, save
from wrapping import RULES, Matrices, assert_same, train, whole

# Of the first of the two optimizers, one of three ranks has no parameter.
CASES = (("two", BF16, "nested"), ("rmsprop", BF16, "flat"), ("adagrad", BF16, "itself"))
CASES += (("sgd", FP32, "nested"),)


def start(rule, stage, dtype=BF16, seed=0):
    model = Matrices(dtype, seed=seed)
    options = {"zero": stage} if stage else {"parallel": False}
    return model, halfstep.wrap(RULES.get(rule, rule)(list(model.w)), model=model, **options)


def everything(run):
    """Collective. The weights, masters and inner state. DCP's groups differ in form."""
    weights, saved = whole(*run)
    masters = [run[1].master(p) for p in run[0].w]
    return weights, masters, saved["state"], saved["param_groups"][0]["halfstep"]


@on_ranks(lambda size, **_: size)
def stretch(size, folder, stages, first):
    for rule, dtype, form in CASES:
        unbroken = start(rule, 0, dtype)
        train(*unbroken, range(first))
        if not first:
            save(start(rule, 1, dtype), folder / f"{rule}-0", form)
        for number, stage in enumerate(stages, first):
            run = load(start(rule, stage, dtype, seed=1), folder / f"{rule}-{number}", form)
            for each in (run, unbroken):
                train(*each, [number])
            assert_same(everything(run), everything(unbroken))
            save(run, folder / f"{rule}-{number + 1}", form)


def test_a_run_goes_on_exactly_from_before_its_first_step_and_in_other_layouts(tmp_path):
    stretch(size=3, folder=tmp_path, stages=[2], first=0)
    stretch(size=2, folder=tmp_path, stages=[0, 1], first=1)


class Counting(torch.optim.SGD):
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1


class Remembering(torch.optim.Adam):
    """Has state that is no parameter's: in `state`, and beside it from the first step on."""

    def step(self):
        super().step()
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.notes = {f"step {self.state['calls']}": torch.ones(2)}

    def state_dict(self):
        return super().state_dict() | {"notes": getattr(self, "notes", {})}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.notes = saved["notes"]


@on_ranks(1)
def test_state_that_is_no_parameters_comes_back_through_get_state_dict(tmp_path):
    for rule, form, steps in itertools.product((Counting, Remembering), ("nested", "flat"), (0, 2)):
        source, folder = start(rule, 0), tmp_path / f"{rule.__name__}-{form}-{steps}"
        train(*source, range(steps))
        save(source, folder, form)
        (inner,) = load(start(rule, 0, seed=1), folder, form)[1].optimizers
        assert inner.state.get("calls", 0) == steps
        if rule is Remembering:
            assert_same(inner.notes, {"step 2": torch.ones(2)} if steps else {})


@on_ranks(2)
def test_what_would_lose_a_part_is_refused_on_all_ranks(tmp_path):
    run = start("rmsprop", 1)
    run[1].backward(run[0].w[1].sum())
    run[1].step()
    run[1].zero_grad()
    with pytest.raises(ArgumentError, match="all of its trainable parameters, or for none"):
        get_optimizer_state_dict(*run)
    train(*run, [0])
    with pytest.raises(ArgumentError, match="cannot gather or scatter"):
        get_optimizer_state_dict(*run, options=StateDictOptions(full_state_dict=True))
    own = get_optimizer_state_dict(*run)
    flat = StateDictOptions(flatten_optimizer_state_dict=True, cpu_offload=True)
    parts = own, get_optimizer_state_dict(*run, options=flat)
    alone = my_group([0], [1])
    for part in parts:
        with pytest.raises(ArgumentError, match="one rank's part"):
            through_a_file(part)
        if rank() == 0:
            with pytest.raises(CheckpointException, match="one rank's part"):
                dcp.save(part, checkpoint_id=tmp_path, process_group=alone)
    with pytest.raises(ArgumentError, match="another rank had the state"):
        set_optimizer_state_dict(*start("rmsprop", 0), own)
    with pytest.raises(ArgumentError, match="state that is no parameter's"):
        get_optimizer_state_dict(*start(Counting, 1))

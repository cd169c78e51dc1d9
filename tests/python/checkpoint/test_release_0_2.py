"""Every later release must open what 0.2 stored. Never write these files again.

Each run in RUNS took four steps, of which the third overflowed. It left a checkpoint of format
version 2 in the folder NAME, and the model's and the optimizer's state dicts in NAME.pt. Two ranks
under ZeRO-2 took the steps of `muon`, and also left their shards and the run log.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import halfstep
from checkpoints import Run, Small, program
from ranks import CPU, on_ranks, rank
from wrapping import assert_same, whole

STORED = Path(__file__).parents[2] / "data" / "release_0_2"


def muon(model, **more):
    others = [p for name, p in model.named_parameters() if name != "conv.weight"]
    groups = [{"params": [model.conv.weight]}, {"params": others, "rule": "adamw"}]
    return halfstep.Muon(groups, model=model, ema=0.9, max_grad_norm=1.0, **more)


def low_precision(model):
    groups = [{"params": model.conv.parameters(), "moments": "8bit"}]
    groups.append({"params": model.embed.parameters(), "moments": "bf16"})
    return halfstep.AdEMAMix(groups, model=model, master_weights=False, seed=7)


def schedule_free(model):
    """Saved in eval mode."""
    return halfstep.ScheduleFreeAdamW(model, loss_scale=halfstep.DynamicLossScale(init_scale=256))


def wrapped(model):
    return halfstep.wrap(torch.optim.NAdam(model.parameters()), model=model)


RUNS = {
    "muon": (torch.bfloat16, muon),
    "low_precision": (torch.bfloat16, low_precision),
    "schedule_free": (torch.float16, schedule_free),
    "wrapped": (torch.bfloat16, wrapped),
}


def new_run(name, seed=1, **more):
    dtype, build = RUNS[name]
    run = Run(Small(dtype, "cpu", seed))
    run.opt = build(run.model, **more)
    return run


def assert_holds(found, stored):
    """A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for a, b in zip(found, stored, strict=True):
            assert_holds(a, b)
    else:
        assert_same(found, stored)


@pytest.mark.parametrize("source", ["checkpoint", "state dicts"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_loads_whole_and_goes_on(name, source):
    run, stored = new_run(name), torch.load(STORED / f"{name}.pt")
    if source == "checkpoint":
        assert run.load(STORED / name) == {"epoch": 3, "name": name}
    else:
        run.model.load_state_dict(stored[0])
        run.opt.load_state_dict(stored[1])
    assert_holds(whole(run.model, run.opt), stored)
    if name == "schedule_free":
        run.opt.train()
    report = run.train([5]).opt.report
    assert (report.step, report.skipped) == (5, False)


@on_ranks(2, CPU)
def test_zeros_shards_load_whole():
    run, stored = new_run("muon", zero=2), torch.load(STORED / "muon.pt")
    run.model.load_state_dict(stored[0])
    run.opt.load_state_dict(torch.load(STORED / f"muon_shard_{rank()}.pt"))
    assert_holds(whole(run.model, run.opt), stored)


@pytest.mark.parametrize("name", RUNS)
def test_the_program_verifies_a_checkpoint(name):
    program("verify", STORED / name)


def test_the_run_log_is_continued_and_drawn(tmp_path):
    log = Path(shutil.copy(STORED / "muon.jsonl", tmp_path))
    run = new_run("muon", log_path=log)
    run.load(STORED / "muon")
    run.train([5])
    assert log.read_bytes().startswith((STORED / "muon.jsonl").read_bytes())
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["step"] for line in lines if line["type"] == "step"] == [1, 2, 3, 4, 5]
    summary = program("report", log).stdout
    assert "5 steps" in summary
    assert "conv.weight" in (tmp_path / "muon.html").read_text()

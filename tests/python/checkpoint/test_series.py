"""`Checkpoints` keeps the latest few, and removes nothing else."""

import fcntl
import os
import time

import pytest
import torch
import torch.distributed as dist

import halfstep
from checkpoints import Run, Small, contents_of, files_of
from halfstep import ArgumentError, CheckpointError, Checkpoints, PerRank
from ranks import my_group, on_ranks, rank


def steps_in(root):
    return sorted(int(path.parent.name[5:]) for path in root.glob("step-*/manifest.json"))


def save_steps(series, *steps):
    for step in steps:
        series.save(step, None, extra=step)


def test_a_run_starts_with_none_and_resumes_from_the_latest(tmp_path):
    series, run = Checkpoints(tmp_path / "run", keep=2), Run()
    assert (series.latest(), series.load(run.opt, run.model)) == (None, None)
    assert not (tmp_path / "run").exists()
    for step in (8, 9, 10):
        series.save(step, run.train([step]).opt, run.model, {"step": step})
    assert sorted(os.listdir(tmp_path / "run")) == ["step-10", "step-9"]
    assert series.latest() == tmp_path / "run" / "step-10"
    resumed = Run(Small(seed=1))
    assert Checkpoints(tmp_path / "run").load(resumed.opt, resumed.model) == {"step": 10}
    assert resumed.state() == run.state()


def test_only_halfsteps_own_files_are_removed(tmp_path):
    root = tmp_path / "run"
    series = Checkpoints(root, keep=1)
    halfstep.save(tmp_path / "best", None, extra="best")
    for name in ("step-2", "step-01", "step-1-best"):
        halfstep.save(root / name, None, extra=name)
    (root / "step-2" / "notes.txt").write_text("mine")
    (root / "step-3").symlink_to(tmp_path / "best")
    (root / "step-4").mkdir()
    (root / "step-4" / "manifest.json").write_text('{"of": "another program"}')
    (root / "step-5").write_text("a file")
    others = [root / name for name in ("step-01", "step-1-best", "step-3", "step-4")]
    before = [*map(contents_of, others)]
    save_steps(series, 6)
    assert [*map(contents_of, others)] == before
    assert contents_of(root / "step-2") == {"notes.txt": b"mine"}
    assert (root / "step-5").read_text() == "a file"


def test_a_save_that_was_cut_short_is_no_checkpoint_and_is_cleared_away(tmp_path):
    series = Checkpoints(tmp_path, keep=2)
    save_steps(series, 1, 2)
    (tmp_path / "step-2" / "manifest.json").unlink()
    assert series.load(None) == 1
    save_steps(series, 3)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-3"]


def test_a_damaged_checkpoint_is_neither_passed_over_nor_counted(tmp_path):
    series = Checkpoints(tmp_path, keep=2)
    save_steps(series, 1, 2)
    os.truncate(files_of(tmp_path / "step-2")[0], 9)
    with pytest.raises(CheckpointError, match=r"step-2.*cut short"):
        series.load(None)
    save_steps(series, 3)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_save_that_fails_removes_nothing(tmp_path):
    series = Checkpoints(tmp_path, keep=1)
    save_steps(series, 1)
    with pytest.raises(halfstep.ArgumentTypeError):
        series.save(2, None, extra=object())
    assert series.load(None) == 1


def test_a_checkpoint_that_cannot_be_removed_does_not_fail_the_save(tmp_path, caplog):
    series = Checkpoints(tmp_path, keep=1)
    save_steps(series, 1)
    held = os.open(tmp_path / "step-1", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    save_steps(series, 2)
    assert steps_in(tmp_path) == [1, 2]
    assert "were not removed" in caplog.text
    os.close(held)
    save_steps(series, 3)
    assert steps_in(tmp_path) == [3]


def test_an_earlier_step_is_refused_and_the_same_one_is_replaced(tmp_path):
    series = Checkpoints(tmp_path)
    save_steps(series, 500)
    with pytest.raises(ArgumentError, match=r"step 500.*step 200"):
        save_steps(series, 200)
    series.save(500, None, extra="again")
    assert (os.listdir(tmp_path), series.load(None)) == (["step-500"], "again")


def test_bad_arguments_are_named(tmp_path):
    for keep in (0, 1.5):
        with pytest.raises(ArgumentError, match="keep"):
            Checkpoints(tmp_path, keep)
    for step in (-1, 0.5):
        with pytest.raises(ArgumentError, match="step"):
            save_steps(Checkpoints(tmp_path), step)
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Not a directory"):
        Checkpoints(tmp_path / "file").latest()


def test_in_the_background_old_ones_go_once_the_save_is_waited_for(tmp_path):
    series = Checkpoints(tmp_path, keep=1)
    for step in (1, 2):
        started = series.save(step, None, extra=step, wait=False)
    while not started.done():
        time.sleep(0.001)
    assert steps_in(tmp_path) == [1, 2]
    assert series.load(None) == 2
    assert steps_in(tmp_path) == [2]


@on_ranks(3)
def test_ranks_save_together_and_fewer_get_all_their_values(tmp_path):
    series, run = Checkpoints(tmp_path, keep=1), Run(zero=1)
    with pytest.raises(ArgumentError, match="rank 0 has step 0 and rank 1 has step 1"):
        series.save(rank(), run.opt, run.model)
    for step in (1, 2):
        own = {"rows": PerRank(torch.arange(1 + rank())), "name": PerRank(f"r{rank()}"), "all": 7}
        series.save(step, run.train([step]).opt, run.model, own, wait=step == 1)
    assert series.load(run.opt, run.model)["name"] == f"r{rank()}"
    dist.barrier()
    assert steps_in(tmp_path) == [2]
    for group in (None, my_group([0, 1], [2])):
        extra = series.load(None, Small(), group, per_rank="all")
        assert [rows.tolist() for rows in extra.pop("rows")] == [[0], [0, 1], [0, 1, 2]]
        assert extra == {"name": ["r0", "r1", "r2"], "all": 7}
    with pytest.raises(ArgumentError, match="per_rank"):
        series.load(None, per_rank="each" if rank() else "all")

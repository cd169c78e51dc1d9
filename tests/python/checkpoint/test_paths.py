"""Where checkpoints, logs and the program's files go, and what they may replace."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from checkpoints import Run, Small, contents_of, files_of, program
from halfstep import convert
from watched import read_log


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder is another one, and empty."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder(home):
    run, resumed = Run(log_path="~/logs/run.jsonl").train(range(2)), Run(Small(seed=1))
    run.save("~/first")
    run.save(Path("~/second"), wait=False).wait()
    resumed.load(b"~/second")
    assert resumed.state() == run.state()
    program("verify", "~/first")
    program("export", "~/first", "~")
    program("report", "~/logs/run.jsonl", "~/page.html")
    torch.save({"found": 1}, home / "megatron.pt")
    with pytest.raises(halfstep.CheckpointError, match="found"):
        convert.megatron("~/megatron.pt", run.opt)
    made = {"first", "second", "logs", "model.safetensors", "page.html", "megatron.pt"}
    assert {path.name for path in home.iterdir()} == made
    assert not [*Path().iterdir()]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("memory://bucket/run", "is a URL"),
        (Path("memory://bucket/run"), "is a URL"),
        ("simplecache::memory://bucket/run", "is a URL"),
        ("~no-such-user/run", "no such home folder"),
    ],
)
def test_a_url_or_an_unknown_home_is_refused_and_makes_no_folder(home, path, cause):
    run = Run(log_path=home / "log").train([0])
    run.save(home / "saved")
    calls = [lambda: Run(log_path=path), lambda: convert.megatron(path, run.opt)]
    if "://" not in str(path):  # A checkpoint may be at a URL, but pathlib spoils one.
        calls += [lambda: run.save(path), lambda: run.load(path)]
    for call in calls:
        with pytest.raises(halfstep.Error, match=cause):
            call()
    for words in (["inspect"], ["report"], ["export", home / "saved"], ["report", home / "log"]):
        assert cause in program(*words, path, code=1).stderr
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("path", ["./~/run", "./memory:/run", "12:30/run", "run~"])
def test_a_local_folder_may_have_a_tilde_or_a_colon_in_its_name(home, path):
    Run().save(path)
    assert (Path(path) / "manifest.json").is_file()
    assert not [*home.iterdir()]


@pytest.mark.parametrize("command", ["export", "report"])
def test_the_program_replaces_only_a_file_of_the_kind_that_it_writes(tmp_path, command):
    run = Run(log_path=tmp_path / "log").train([0])
    other, source = tmp_path / "other", tmp_path / ("saved" if command == "export" else "log")
    run.save(tmp_path / "saved")
    run.save(other)
    torch.save(run.model.state_dict(), other / "model.pt")
    (other / "index.html").write_text("<!DOCTYPE html><title>Mine</title>")
    before = contents_of(other)
    for file in (
        other / "manifest.json",
        other / "model.pt",
        other / "index.html",
        *files_of(other),
    ):
        assert "would overwrite" in program(command, source, file, code=1).stderr
    assert contents_of(other) == before

    own = tmp_path / "own"
    own.touch()  # As tempfile makes one.
    for _ in range(2):
        program(command, source, own)
    assert load_file(own) if command == "export" else "<svg" in own.read_text()
    (tmp_path / "link").symlink_to(own)
    (tmp_path / "dangling").symlink_to(tmp_path / "nothing")
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"link": "a link", "dangling": "a link", "pipe": "not a regular"}.items():
        assert cause in program(command, source, tmp_path / name, code=1, timeout=60).stderr
        assert (tmp_path / name).is_symlink() or (tmp_path / name).is_fifo()


@pytest.mark.parametrize("cut", [0, 1, 10], ids=["whole", "no_line_feed", "cut"])
def test_a_log_that_a_crash_left_with_zero_bytes_is_read_and_continued(tmp_path, cut):
    log = tmp_path / "log"
    Run(log_path=log, log_tensors_every=0).train(range(3))
    log.write_bytes(log.read_bytes()[: -cut or None])
    expected = program("report", log, "--json").stdout
    log.write_bytes(log.read_bytes() + bytes(200_000))
    assert program("report", log, "--json").stdout == expected
    Run(log_path=log).train([0])
    assert [line["step"] for line in read_log(log, "step")] == [1, 2, *[3] * (cut < 2), 1]

"""The files of a checkpoint: what others can do with them, and what damage does."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from checkpoints import DAMAGES, Run, Small, contents_of, damage, files_of, manifest_of, raw
from helpers import FP16


@pytest.fixture
def saved(tmp_path):
    run = Run(Small(FP16), loss_scale=halfstep.DynamicLossScale(init_scale=256)).train(range(2))
    run.save(tmp_path / "saved", extra={"t": torch.arange(4)})
    return run, tmp_path / "saved"


def other_run():
    return Run(Small(FP16, seed=1), lr=0.5, loss_scale=halfstep.DynamicLossScale(init_scale=8))


def test_the_safetensors_package_reads_the_same_values(tmp_path, dtype):
    run = Run(Small(dtype)).train(range(2))
    run.save(tmp_path)
    (file,) = files_of(tmp_path)
    assert sorted(tmp_path.iterdir()) == [file, tmp_path / "manifest.json"]
    expected = {f"{name}:value": buffer for name, buffer in run.model.named_buffers()}
    for name, p in run.model.named_parameters():
        expected[f"{name}:{'master' if p.requires_grad else 'value'}"] = (
            run.opt.master(p) if p.requires_grad else p
        )
        for key in ("exp_avg", "exp_avg_sq") if p.requires_grad else ():
            expected[f"{name}:{key}"] = run.opt.state[p][key]
    found = {key.rpartition(":")[0]: raw(t) for key, t in load_file(file).items()}
    assert found == {key: raw(t) for key, t in expected.items()}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("how", DAMAGES)
def test_damage_is_named_and_nothing_changes(tmp_path, saved, how, steps):
    run, folder = saved
    run.train([2]).save(tmp_path / "later", extra={"t": torch.arange(4)})
    name = damage(how, folder, tmp_path / "later")
    target = other_run().train(range(steps))
    before = target.state()
    with pytest.raises(halfstep.CheckpointError, match=name):
        target.load(folder, strict=False)
    assert target.state() == before


@pytest.mark.parametrize("how", DAMAGES)
def test_a_save_replaces_a_damaged_checkpoint(tmp_path, saved, how):
    run, folder = saved
    run.train([2]).save(tmp_path / "later")
    damage(how, folder, tmp_path / "later")
    run.save(folder, extra="new")
    assert other_run().load(folder) == "new"
    assert len(contents_of(folder)) == 2


def whole_numbers(text):
    """As JavaScript and jq write them."""
    return int(float(text)) if float(text).is_integer() else float(text)


EDITORS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t"),
    "one line": lambda text: json.dumps(json.loads(text), separators=",:"),
    "other order": lambda text: json.dumps(json.loads(text, object_pairs_hook=_backwards)),
    "whole numbers": lambda text: json.dumps(json.loads(text, parse_float=whole_numbers)),
}


def _backwards(pairs):
    return dict(reversed(pairs))


@pytest.mark.parametrize("editor", EDITORS)
def test_a_manifest_that_an_editor_saved_again_still_loads(saved, editor):
    run, folder = saved
    text = (folder / "manifest.json").read_text()
    assert EDITORS[editor](text) != text
    (folder / "manifest.json").write_bytes(EDITORS[editor](text).encode())
    resumed = other_run()
    resumed.load(folder)
    assert resumed.state() == run.state()


def test_a_newer_version_is_refused(saved):
    _, folder = saved
    (folder / "manifest.json").write_text(json.dumps(manifest_of(folder) | {"format_version": 2}))
    with pytest.raises(halfstep.CheckpointError, match="version 2"):
        other_run().load(folder)


def test_a_checkpoint_may_be_moved_and_a_load_keeps_nothing_of_its_files(tmp_path, saved):
    run, folder = saved
    moved, resumed = folder.rename(tmp_path / "moved"), other_run()
    extra = resumed.load(moved)
    files_of(moved)[0].write_bytes(b"")
    shutil.rmtree(moved)
    assert resumed.state() == run.state()
    assert extra["t"].tolist() == [0, 1, 2, 3]


def test_a_save_leaves_other_peoples_files_alone(tmp_path, saved):
    run, folder = saved
    theirs = {"config.json": b"{}", "model.safetensors": b"weights"}
    for name, data in theirs.items():
        (folder / name).write_bytes(data)
    run.save(folder)
    assert theirs.items() <= contents_of(folder).items()

    (tmp_path / "manifest.json").write_text('{"name": "a web page"}')
    with pytest.raises(halfstep.CheckpointError, match="not halfstep's"):
        run.save(tmp_path)
    assert manifest_of(tmp_path) == {"name": "a web page"}


def test_a_path_that_is_no_checkpoint_is_named(tmp_path):
    run, file = Run(), tmp_path / "old.pt"
    file.write_bytes(b"old")
    for call, path in ((run.load, tmp_path / "typo"), (run.load, file), (run.save, file)):
        with pytest.raises(halfstep.CheckpointError, match=path.name):
            call(path)
    assert contents_of(tmp_path) == {"old.pt": b"old"}


def test_a_background_save_holds_the_state_at_the_call(tmp_path, device, half):
    run, counter = Run(Small(half, device)).train([0]), torch.zeros(3, device=device)
    expected = run.state()
    handle = run.save(tmp_path, extra=counter, wait=False)
    counter += 1
    run.model.norm.running_mean += 1
    run.train([1])
    handle.wait()
    handle.wait()
    assert run.load(tmp_path).tolist() == [0, 0, 0]
    assert run.state() == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_a_background_save_alone(tmp_path):
    run = Run().train([0])
    handle = run.save(tmp_path, extra=1, wait=False)
    if (child := os.fork()) == 0:
        try:
            handle._native.finish()  # As its exit would.
            handle.wait()
        except halfstep.CheckpointError as error:
            os._exit(0 if "process that began" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    handle.wait()
    assert run.load(tmp_path) == 1


def test_background_saves_land_in_order_and_before_a_load(tmp_path):
    run = Run()
    for step in range(4):
        run.train([step]).save(tmp_path, extra=step, wait=False)
    assert run.load(tmp_path) == 3
    assert len(contents_of(tmp_path)) == 2

"""The files of a checkpoint: what others can do with them, and what damage does."""

import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from checkpoints import (
    DAMAGES,
    Run,
    Small,
    contents_of,
    damage,
    files_of,
    header_of,
    manifest_of,
    program,
    raw,
)
from helpers import FP16
from ranks import CPU, on_ranks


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
    found = {key.rpartition(":")[0]: raw(t) for key, t in load_file(file).items() if ":" in key}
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
    (folder / "manifest.json").write_text(json.dumps(manifest_of(folder) | {"format_version": 3}))
    with pytest.raises(halfstep.CheckpointError, match="version 3"):
        other_run().load(folder)


def edited(folder, edit):
    manifest = manifest_of(folder) | {"checksum": None}
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("news", ["the rule 'soap'", "the setting 'warmup'"])
def test_of_a_later_releases_rule_the_masters_load_and_the_rest_is_refused(saved, news):
    def edit(manifest):
        for item in (*manifest["groups"], *manifest["tensors"]):
            if "rule" in item:
                item |= {"rule": "soap"} if "rule" in news else {"warmup": 3}

    run, folder = saved
    edited(folder, edit)
    resumed = other_run()
    with pytest.raises(halfstep.CheckpointError, match=f"{news}.*newer halfstep"):
        resumed.load(folder)
    resumed.load(folder, moments=False)
    assert raw(resumed.opt.master(resumed.model.conv.bias)) == raw(
        run.opt.master(run.model.conv.bias)
    )
    for command in ("inspect", "verify"):
        program(command, folder)


def read_by_the_manual(folder):
    """Follows docs/reference/format.md, with nothing of halfstep's. Returns each tensor's slots."""
    manifest, found = manifest_of(folder), {}
    listed = {t["name"]: t for t in manifest["tensors"] if t["kind"] != "extra"}
    for file in files_of(folder):
        arrays, metadata = load_file(file), header_of(file)[1]["__metadata__"]
        sums = arrays.pop("fingerprints").view(torch.uint64).flatten().tolist()
        sums = dict(zip(sorted(arrays), sums, strict=True))
        for key, text in metadata.items():
            name, colon, number = key.rpartition(":")
            if not colon or "extra" in (piece := json.loads(text)):
                continue
            shape = listed[name]["shape"]
            places = torch.arange(math.prod(shape)).reshape(shape)
            for dim, ranges in enumerate(piece.get("indices", ())):
                places = places.index_select(dim, torch.cat([torch.arange(*r) for r in ranges]))
            places = places.flatten()[slice(*piece.get("flat", (None,)))]
            for slot in (slot["name"] for slot in listed[name]["slots"]):
                values = arrays[f"{name}:{slot}:{number}"].flatten()
                found.setdefault((name, slot), values.new_zeros(shape)).view(-1)[places] = values
                if values.dtype == torch.float32:
                    bits = values.view(torch.uint32).tolist()
                    total = sum(map(fingerprint_term, bits, places.tolist())) % 2**64
                    assert total == sums[f"{name}:{slot}:{number}"]
    return found


def fingerprint_term(b, i):
    s = (i * 0x9E3779B1 + (i >> 32) * 0xC2B2AE35 + 1) % 2**32
    return (b ^ s) * ((s ^ (s >> 15)) * 0x85EBCA6B % 2**32 | 1)


@on_ranks(2, CPU)
def test_the_page_on_the_format_is_enough_to_read_a_sharded_checkpoint(tmp_path):
    run = Run(Small(channels=401), zero=2).train([0])
    run.save(tmp_path, extra=1)
    found, state = read_by_the_manual(tmp_path), run.opt.consolidated_state_dict()["state"]
    assert max(t["pieces"] for t in manifest_of(tmp_path)["tensors"]) > 1
    for index, (name, p) in enumerate(run.model.named_parameters()):
        if p.requires_grad:
            assert raw(found[name, "master"]) == raw(run.opt.master(p))
            assert raw(found[name, "exp_avg"]) == raw(state[index]["exp_avg"])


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

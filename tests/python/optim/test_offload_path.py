"""State in a file, for a model on the CPU."""

import contextlib
import copy
import gc
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import halfstep
from halfstep import Offload
from helpers import BF16, FP16, FP64, differences, same_bits, snapshot
from offloading import MIB, WINDOW, Layers, assert_same, build, every_rule, train
from ranks import CPU, on_ranks, rank

# The first has more state than the window. Its last page is partly filled.
SHAPES = ((1_000_003,), (5,), (0,), (70, 61))


def pair(folder, rule="adamw", dtype=BF16, shapes=SHAPES, **options):
    models = [Layers("cpu", dtype, shapes) for _ in range(2)]
    offload = Offload(path=folder, window_bytes=WINDOW)
    ours = build(models[0], rule, offload=offload, **options)
    return (models[0], ours), (models[1], build(models[1], rule, **options))


def scratch_files(folder, pid="self"):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@every_rule
def test_has_the_plain_steps_bits(rule, tmp_path):
    ours, plain = pair(tmp_path, rule)
    assert train(*ours, range(4), overflow_at=[1]) == train(*plain, range(4), overflow_at=[1])
    assert ours[1].report.clip_coef < 0.01
    assert_same(ours[1], plain[1])
    assert same_bits(*(opt.master(model.layers[0].weight) for model, opt in (ours, plain)))


@pytest.mark.parametrize("dtype", [FP16, FP64])
def test_the_widest_state_fits_the_least_window(dtype, tmp_path):
    ours, plain = pair(tmp_path, "amsgrad and ema", dtype, [(200_001,)], loss_scale=2.0)
    assert train(*ours, range(2)) == train(*plain, range(2))
    assert_same(ours[1], plain[1])


def test_experts_that_share_a_page_of_the_file_are_both_updated(tmp_path):
    models = [Layers("cpu", shapes=[(40, 96, 171)]) for _ in range(2)]
    offloads = (Offload(path=tmp_path, window_bytes=WINDOW), False)
    opts = [
        halfstep.Muon([{"params": list(model.parameters()), "stacked": True}], offload=offload)
        for model, offload in zip(models, offloads, strict=True)
    ]
    assert train(models[0], opts[0], range(2)) == train(models[1], opts[1], range(2))
    assert_same(*opts)


def test_the_state_is_live_between_steps(tmp_path):
    ours, plain = pair(tmp_path)
    for model, opt in (ours, plain):
        train(model, opt, [0])
        view = opt.state[model.layers[0].weight]["exp_avg"]
        view[::3] = 0.25
        model.layers[3].weight.data[0] = 2
        train(model, opt, [1])
        opt.refresh_masters()
    assert_same(ours[1], plain[1])
    assert same_bits(ours[1].state[ours[0].layers[0].weight]["exp_avg"], view)


@pytest.mark.parametrize("way", ["save", "background", "state_dict", "deepcopy"])
def test_resumes_exactly(way, tmp_path):
    (model, opt), plain = pair(tmp_path / "state", "amsgrad and ema")
    train(model, opt, range(2))
    if way == "deepcopy":
        model, opt = copy.deepcopy((model, opt))
    elif way == "state_dict":
        saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
        train(model, opt, [7])
        model.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
    else:
        saving = halfstep.save(tmp_path / "saved", opt, model, wait=way == "save")
        train(model, opt, [7])
        if way == "background":
            saving.wait()
        (model, opt), _ = pair(tmp_path / "state", "amsgrad and ema")
        halfstep.load(tmp_path / "saved", opt, model)
    train(model, opt, [2])
    train(*plain, range(3))
    assert_same(opt, plain[1])


def test_space_is_reserved_at_the_start_and_given_back(tmp_path):
    (model, opt), _ = pair(tmp_path, ema=0.5)
    file = scratch_files(tmp_path)[0]
    reserved = file.stat().st_size
    assert 14 * 10**6 < 512 * file.stat().st_blocks < 15 * 10**6
    train(model, opt, range(2))
    assert file.stat().st_size == reserved
    for _ in range(3):
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert 512 * file.stat().st_blocks < 15 * 10**6
    sizes = set()
    for _ in range(3):
        halfstep.save(tmp_path.with_name(f"{tmp_path.name}-saved"), opt, wait=False).wait()
        sizes.add(file.stat().st_size)
    assert len(sizes) == 1 and min(sizes) < 3 * reserved
    del opt
    gc.collect()
    assert not scratch_files(tmp_path)


def test_a_full_disk_is_an_error_before_training(tmp_path):
    with (
        files_limited_to(MIB),
        pytest.raises(halfstep.Error, match=rf"needs 10\.\d\d MB in '{tmp_path}': File too large"),
    ):
        pair(tmp_path)


@pytest.mark.parametrize(
    ("offload", "error", "message"),
    [
        (Offload(window_bytes=256), halfstep.ArgumentError, "at least 8388608, which is 8 MiB"),
        (Offload(gradients="no"), halfstep.ArgumentTypeError, "gradients must be True or False"),
        (Offload(path=""), halfstep.ArgumentError, "not a path"),
        (Offload(path=True), halfstep.ArgumentTypeError, "path must be a folder"),
        (Offload(path="s3://bucket/state"), halfstep.ArgumentError, "s3://bucket/state"),
        (Offload(path=__file__), halfstep.ArgumentError, "No file for the optimizer's state"),
        (Offload(overlap=True), halfstep.ArgumentError, "Pass model="),
        ("/scratch", halfstep.ArgumentTypeError, "True, False or an Offload"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(offload, error, message):
    with pytest.raises(error, match=message):
        halfstep.AdamW(Layers("cpu").parameters(), offload=offload)


@pytest.mark.parametrize("way", ["load", "load_state_dict"])
def test_after_an_io_error_it_refuses_to_go_on_until_a_checkpoint_is_loaded(way, tmp_path):
    (model, opt), plain = pair(tmp_path / "state")
    for net in (model, plain[0]):
        net.layers[1].requires_grad_(False)
    train(model, opt, [0])
    halfstep.save(tmp_path / "saved", opt, model, frozen=False)
    views = opt.state_dict()
    saved = copy.deepcopy((model.state_dict(), views))
    with files_limited_to(9 * MIB), pytest.raises(halfstep.Error, match=r"half-way.*be written"):
        train(model, opt, [1])
    opt.load_state_dict(views)  # These show the damaged state.
    calls = opt.step, opt.state_dict, opt.master_state_dict, opt.sleep, lambda: copy.deepcopy(opt)
    for call in (*calls, lambda: halfstep.save(tmp_path / "saved", opt, model)):
        with pytest.raises(halfstep.StepError, match="Load a checkpoint"):
            call()
    opt.zero_grad()
    if way == "load":
        halfstep.load(tmp_path / "saved", opt, model)
    else:
        model.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
    train(model, opt, [1, 2])
    train(*plain, range(3))
    assert_same(opt, plain[1])


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2, CPU)
def test_under_zero_a_rank_has_its_shard_in_its_file_and_all_hear_of_an_error(stage, tmp_path):
    ours, plain = pair(tmp_path, zero=stage)
    assert 5 * 10**6 < scratch_files(tmp_path)[0].stat().st_size < 6 * 10**6
    assert train(*ours, range(2)) == train(*plain, range(2))
    assert_same(ours[1], plain[1])
    if rank() == 1:
        with files_limited_to(MIB), pytest.raises(halfstep.Error, match="half-way"):
            train(*ours, [2])
    else:
        train(*ours, [2])
    ours[1].zero_grad()
    with pytest.raises(halfstep.StepError, match="Load a checkpoint"):
        train(*ours, [3])


@on_ranks(1, CPU)
def test_a_forked_child_cannot_step_its_parents_state(tmp_path):
    (model, opt), _ = pair(tmp_path, parallel=False)
    train(model, opt, [0])
    opt.backward(model(1))
    before = snapshot(opt)
    if (child := os.fork()) == 0:
        try:
            opt.step()
        except halfstep.StepError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert differences(snapshot(opt), before) == []


@every_rule
def test_sleep_with_a_path_moves_the_state_to_a_file_until_the_next_step(rule, tmp_path):
    model, twin = Layers("cpu"), Layers("cpu")
    opt, plain = build(model, rule), build(twin, rule)
    train(model, opt, [0])
    train(twin, plain, [0])
    opt.sleep(tmp_path)
    assert scratch_files(tmp_path)
    assert_same(opt, plain)
    assert train(model, opt, [1]) == train(twin, plain, [1])
    assert_same(opt, plain)
    assert not scratch_files(tmp_path)


def test_a_sleep_that_finds_no_room_changes_nothing(tmp_path):
    _, (model, opt) = pair(tmp_path)
    train(model, opt, [0])
    before = snapshot(opt)
    with files_limited_to(MIB), pytest.raises(halfstep.Error, match="File too large"):
        opt.sleep(tmp_path)
    assert differences(snapshot(opt), before) == []
    with pytest.raises(halfstep.ArgumentError, match="wrapped"):
        halfstep.wrap(torch.optim.SGD(model.parameters())).sleep()


TRAINS_AND_WAITS = """
import sys, torch, halfstep

def status(key):
    line = next(line for line in open("/proc/self/status") if line.startswith(key))
    return 1024 * int(line.split()[1])

def train(size):
    params = [torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16)) for _ in range(4)]
    offload = halfstep.Offload(path=sys.argv[1], window_bytes=32 * 2**20)
    opt = halfstep.AdamW(params, max_grad_norm=1.0, ema=0.9, offload=offload)
    for p in params:
        p.grad = torch.ones_like(p)
    for _ in range(3):
        opt.step()
    return opt

train(50_000)  # Brings in code and threads, which are not what is measured.
before = status("VmRSS")
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")
opt = train(3_000_000)
print(status("VmHWM") - before, float(opt.master(opt.param_groups[0]["params"][3])[-1]), flush=True)
sys.stdin.read()
"""


def test_memory_stays_within_the_window_and_a_killed_process_leaves_no_file(tmp_path):
    command = [sys.executable, "-c", TRAINS_AND_WAITS, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        grown, master = map(float, process.stdout.readline().split())
        assert scratch_files(tmp_path, process.pid)[0].stat().st_size > 4 * 32 * MIB
        assert scratch_files(tmp_path, process.pid)[0].stat().st_mode & 0o077 == 0
        process.send_signal(signal.SIGKILL)
    assert 4 * 12e6 < grown < 4 * 12e6 + 32 * MIB
    assert master == pytest.approx(1 - 3e-3 - 3e-5, abs=1e-6)
    assert not list(tmp_path.iterdir())

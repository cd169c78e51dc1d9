"""The optimizer inside a real program: copies, threads, forks, Ctrl-C and peak memory."""

import copy
import gc
import json
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import halfstep
import peak_memory
from helpers import (
    BF16,
    adamw,
    close_to,
    differences,
    make_params,
    mixed_params,
    named,
    params_of,
    set_grads,
    snapshot,
    step,
    train,
)

LARGE = [(300_001,), (77,)]  # Enough work to be shared among threads.


def build(device, shapes=((5, 27),)):
    scale = halfstep.DynamicLossScale(init_scale=16.0, growth_interval=3)
    params = named(mixed_params(device, shapes))
    return adamw(params, loss_scale=scale, max_grad_norm=0.5, norm_type=1.0)


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_continues_bit_for_bit_and_leaves_the_original_alone(device, duplicate, steps):
    original = build(device)
    train(original, range(steps), overflow_at={1})
    twin, before, scale = duplicate(original), snapshot(original), original.loss_scale
    train(twin, range(steps, 10), overflow_at={9})
    assert not differences(snapshot(original), before)
    assert original.loss_scale == scale

    train(original, range(steps, 10), overflow_at={9})
    assert not differences(snapshot(twin), snapshot(original))
    assert (twin.loss_scale, twin.report.step) == (original.loss_scale, 10)
    assert [entry.name for entry in twin.report.non_finite] == ["layer0.weight"]


def test_a_model_and_its_optimizer_copied_together_stay_together(device):
    model = torch.nn.ParameterList(make_params(BF16, device))
    opt = adamw(model)
    train(opt, [0])
    new_model, new_opt = copy.deepcopy((model, opt))
    assert list(map(id, params_of(new_opt))) == list(map(id, new_model.parameters()))


def test_state_outlives_its_optimizer_and_the_optimizer_is_freed(device):
    opt = build(device)
    train(opt, range(2))
    saved, alive = opt.state_dict()["state"], weakref.ref(opt)
    expected = copy.deepcopy(saved)
    del opt
    gc.collect()
    train(build(device), range(5))  # Would reuse the memory, had it been freed.
    assert alive() is None
    assert not any(differences(saved[i], expected[i]) for i in expected)


def large_run(device, first_seed):
    opt = build(device, LARGE)
    set_grads(params_of(opt), first_seed)
    for _ in range(6):
        step(opt)
    return opt


def test_two_optimizers_in_two_threads_do_not_disturb_each_other(device):
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(large_run, [device] * 2, [0, 1]))
    for seed, opt in enumerate(together):
        assert not differences(snapshot(opt), snapshot(large_run(device, seed)))


class SteppingDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, seed):
        return large_run("cpu", seed).report.grad_norm


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_data_loader_worker_can_step_after_its_parent_has(set_threads):
    set_threads(2)
    expected = [SteppingDataset()[seed] for seed in range(2)]
    loader = torch.utils.data.DataLoader(
        SteppingDataset(), None, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == expected
    assert SteppingDataset()[0] == expected[0]


def interrupt_at_line(count, call):
    """Raises KeyboardInterrupt before halfstep's count-th line. False if there were fewer."""
    package = str(Path(halfstep.__file__).parent)

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(package):
            return None
        count -= event == "line"
        if count == 0:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    with torch.enable_grad():
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
    return False


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_ctrl_c_at_any_line_of_step_leaves_a_whole_step_or_none(device, earlier_steps):
    def prepared():
        opt = adamw(make_params(BF16, device, [(5,)]) + make_params(torch.half, device, [(3,)]))
        train(opt, range(earlier_steps))
        set_grads(params_of(opt), 7)
        return opt

    # One more step on top shows both what was done and that the optimizer still works.
    uninterrupted, outcomes = prepared(), []
    for _ in range(2):
        uninterrupted.step()
        outcomes.append(snapshot(uninterrupted))

    line = 1
    while interrupt_at_line(line, (opt := prepared()).step):
        opt.step()
        assert any(not differences(snapshot(opt), outcome) for outcome in outcomes), line
        line += 1
    assert line > 1


def test_a_real_ctrl_c_leaves_a_whole_number_of_steps(device):
    opt, replay = (adamw(mixed_params(device, LARGE)) for _ in range(2))
    train(opt, [0])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    try:
        with torch.enable_grad(), pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(20_000):
                opt.step()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)

    (steps,) = {int(state["step"]) for state in opt.state.values()}
    set_grads(params_of(replay), 0)
    for _ in range(steps):
        replay.step()
    assert not differences(snapshot(opt), snapshot(replay))


@pytest.fixture(scope="module")
def peak_growth(tmp_path_factory):
    """Bytes per bf16 parameter, measured in a fresh process: this one's peak is long past."""
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel does not report peak memory")
    script, file = peak_memory.__file__, tmp_path_factory.mktemp("peak") / "f"
    done = subprocess.run(
        [sys.executable, script, file], capture_output=True, text=True, check=False
    )
    file.unlink(missing_ok=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "call", ["build", "later_steps", "skipped_step", "refresh_masters", "state_dict", "save"]
)
def test_call_allocates_nothing_that_grows_with_the_model(peak_growth, call):
    assert peak_growth[call] < 0.4  # A 16-bit copy of just one of the four tensors would be 0.5.


@pytest.mark.parametrize("call", ["first_step", "load_state_dict"])
def test_call_allocates_the_state_and_no_more(peak_growth, call):
    assert peak_growth[call] == close_to(10.0, 0.08)  # Huge pages round each tensor up.

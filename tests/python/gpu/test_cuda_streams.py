"""The step among torch's streams and in its allocator. These need a GPU."""

import gc

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    NAN,
    adamw,
    differences,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
)

SIZE = 2**22


def keep_busy():
    """Occupies the current stream for about a second. The event tells when that is over."""
    torch.cuda._sleep(2_000_000_000)
    return torch.cuda.current_stream().record_event()


def warmed_up(device, **options):
    """An optimizer with gradients, past the steps that make its tables and buffers."""
    opt = adamw(make_params(FP16, device), max_grad_norm=1.0, **options)
    train(opt, range(3))
    return opt


@pytest.fixture
def sync_is_an_error(gpu):
    yield lambda: torch.cuda.set_sync_debug_mode("error")
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_two_steps_are_queued_without_waiting_and_the_third_waits(gpu, sync_is_an_error, tensor_lr):
    lr = torch.tensor(0.01, device=gpu) if tensor_lr else 0.01
    opt = warmed_up(gpu, lr=lr, loss_scale=halfstep.DynamicLossScale(init_scale=4.0))
    loss = torch.zeros((), device=gpu)

    def step():
        opt.set_lr(0.02)
        opt.scale_loss(loss)
        opt.step()

    step()  # Loads torch's kernels, which may wait.
    gc.collect()  # So may freeing an earlier test's optimizer.
    busy = keep_busy()
    sync_is_an_error()
    step()
    step()
    assert not busy.query()
    step()
    assert busy.query()


def test_reading_the_report_waits_for_the_step(gpu):
    opt = warmed_up(gpu)
    busy = keep_busy()
    opt.step()
    assert opt.report.step == 4
    assert busy.query()


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_step_sees_gradients_that_its_stream_has_yet_to_write(gpu, offloaded):
    opt, expected = warmed_up(gpu, offload=offloaded), warmed_up("cpu")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        for each in (opt, expected):
            for p in params_of(each):
                p.grad.neg_()
            each.step()
        assert not differences(snapshot(opt), snapshot(expected))


def test_a_step_on_another_stream_follows_the_one_before(gpu):
    opt, expected = warmed_up(gpu), warmed_up("cpu")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        opt.step()
    opt.step(grad_multiplier=0.001)
    expected.step()
    expected.step(grad_multiplier=0.001)
    assert not differences(snapshot(opt), snapshot(expected))


@pytest.mark.parametrize("read_report", [False, True])
def test_an_error_comes_two_steps_late_whether_or_not_the_report_is_read(gpu, read_report):
    opt = adamw(make_params(BF16, gpu), max_skipped_steps=1)
    set_grads(params_of(opt), 0, scale=NAN)
    for _ in range(2):
        opt.step()
        assert not read_report or opt.report.skipped
    with pytest.raises(halfstep.NonFiniteError):
        opt.step()


def test_state_comes_from_torchs_allocator_and_goes_back(gpu):
    params = make_params(BF16, gpu, [(SIZE,)])
    set_grads(params, 0)
    gc.collect()
    before = torch.cuda.memory_allocated()
    opt = adamw(params)
    opt.step()
    first = torch.cuda.memory_allocated()
    assert 10 * SIZE <= first - before < 11 * SIZE

    torch.cuda.reset_peak_memory_stats()
    for _ in range(5):
        opt.step()
    assert torch.cuda.max_memory_allocated() == first
    del opt
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_offloaded_state_is_on_the_host_and_takes_only_tables_on_the_gpu(gpu):
    (p,) = make_params(BF16, gpu, [(8 * SIZE,)])
    p.grad = torch.ones_like(p)
    gc.collect()
    before = torch.cuda.memory_allocated()
    opt = adamw([p], offload=True)
    opt.step()
    assert torch.cuda.memory_allocated() - before < 2**16
    assert all(tensor.is_cpu for tensor in opt.state[p].values())


def test_a_step_on_another_gpu_leaves_the_current_one_alone(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    opt = warmed_up(torch.device("cuda", 1 if gpu.index == 0 else 0))
    assert torch.cuda.current_device() == gpu.index
    assert not differences(snapshot(opt), snapshot(warmed_up("cpu")))

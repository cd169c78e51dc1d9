"""Models that change their device, and ranks whose GPU is full or is not the current one."""

import contextlib
import gc
import os
import signal

import pytest
import torch

import halfstep
from halfstep._torch import autograd
from helpers import (
    BF16,
    FP16,
    adamw,
    make_model,
    make_params,
    model_loss,
    same_bits,
    set_grads,
    snapshot,
)
from ranks import GPU, on_ranks, rank, this_device
from sharded import STAGES, Pair, Weights

MIB = 2**20


def leave_room(size):
    """Limits torch's allocator to what it holds, and `size` more bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(this_device()).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)


@pytest.mark.parametrize("stage", STAGES)
@on_ranks(2, GPU)
def test_zero_follows_a_model_to_the_cpu_and_back(stage):
    pair = Pair(stage)
    pair.train(range(2))
    for seed, device in enumerate(("cpu", "cuda"), start=2):
        shard = snapshot(pair.opt)
        pair.model.to(device)
        for i, state in pair.opt.state_dict()["state"].items():
            assert same_bits(state["exp_avg"], shard[i, "exp_avg"])
        with pytest.raises(halfstep.StepError, match="must follow them together"):
            pair.opt.refresh_masters()
        pair.assert_same()
        if device == "cuda":  # NCCL carries no gradients of the CPU's.
            pair.train([seed])
    pair.assert_same()


@on_ranks(2, GPU)
def test_a_rank_that_runs_out_of_memory_tells_the_others_and_the_step_can_be_retried():
    (p,) = make_params(BF16, "cuda", [(3 * MIB,)])
    opt = adamw([p], parallel=halfstep.Parallel())
    set_grads([p], 0)
    before = p.clone()
    if rank() == 1:
        leave_room(4 * MIB)
    with pytest.raises(halfstep.StepError, match="no memory for the optimizer's state"):
        opt.step()
        _ = opt.report
        opt.step()
        opt.step()
    assert torch.equal(p, before)
    torch.cuda.set_per_process_memory_fraction(1.0)
    opt.step()
    assert not opt.report.skipped
    assert opt.state[p]["step"] == 1


@on_ranks(2, GPU)
def test_after_running_out_of_memory_for_a_bucket_no_other_is_sent_in_its_place():
    params = make_params(BF16, "cuda", [(3 * MIB,)] * 2)
    opt = adamw(params, zero=halfstep.Zero(2, bucket_bytes=6 * MIB))
    set_grads(params, 0)
    opt._engine.native.make_state([0, 1])
    leave_room(0)
    hoard = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            hoard.append(torch.empty(2 * MIB, dtype=torch.uint8))
    with pytest.raises(torch.OutOfMemoryError):
        opt.step()
    torch.cuda.set_per_process_memory_fraction(1.0)
    with pytest.raises(halfstep.CommunicationError, match="memory for ZeRO's buffers"):
        opt.step()


@on_ranks(2, GPU)
def test_a_move_on_one_rank_is_refused_by_all():
    pair = Pair(1)
    pair.train([0])
    pair.model.to("cpu" if rank() == 1 else "cuda")
    with pytest.raises(halfstep.StepError, match="have moved"):
        pair.opt.step()


@on_ranks(1, GPU)
def test_alone_running_out_of_memory_is_torchs_error():
    (p,) = make_params(BF16, "cuda", [(3 * MIB,)])
    opt = adamw([p], parallel=False)
    set_grads([p], 0)
    leave_room(4 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        opt.step()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
@on_ranks(2, GPU)
def test_ranks_that_never_set_their_device_use_only_their_parameters(tmp_path):
    model, own = Weights(), this_device()
    other = 1 - own.index
    torch.cuda.set_device(other)
    torch.set_default_device("cpu")
    pair = Pair(2, model)
    for _ in range(2):
        for each in (model, pair.twin):
            each({i: torch.ones_like(p) for i, p in enumerate(each.w)}).backward()
        pair.step()
    halfstep.save(tmp_path / "run", pair.opt, model)
    halfstep.load(tmp_path / "run", pair.opt, model)
    pair.assert_same()
    assert torch.cuda.max_memory_allocated(other) == 0


def test_a_forked_worker_gets_no_copy_of_offloaded_state(gpu):
    (p,) = make_params(BF16, gpu, [(MIB,)])
    opt = adamw([p], offload=True)
    set_grads([p], 0)
    opt.step()
    address, flags = opt.state[p]["exp_avg"].data_ptr(), None
    with open(f"/proc/{os.getpid()}/smaps") as lines:
        for first, *rest in map(str.split, lines):
            if "-" in first:
                start, end = (int(bound, 16) for bound in first.split("-"))
            elif first == "VmFlags:" and start <= address < end:
                flags = rest
    assert "dc" in flags  # The kernel's name for "do not copy on fork".


def test_a_large_models_state_comes_in_allocations_that_can_fill_holes(gpu):
    params = [torch.nn.Parameter(torch.empty(16 * MIB, device=gpu)) for _ in range(5)]
    opt = adamw(params)
    opt._engine.native.make_state(list(range(5)))
    blocks = [block for each in torch.cuda.memory_snapshot() for block in each["blocks"]]
    sizes = [block["size"] // MIB for block in blocks if block["state"] == "active_allocated"]
    assert sorted(size // 128 for size in sizes if size >= 128) == [1, 2, 2]


def test_ctrl_c_during_backward_is_not_lost(gpu, request):
    # A shell's background job ignores SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    model = make_model(FP16, gpu)
    opt = adamw(model, loss_scale=8)
    model[0].weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    for _ in range(20):  # Which thread lets go of the pass last is a matter of chance.
        with pytest.raises(KeyboardInterrupt):
            opt.backward(model_loss(model))


@pytest.mark.parametrize("by_optimizer", [True, False])
@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize("sums", [True, False])
@pytest.mark.parametrize("clears", [True, False])
def test_a_failed_pass_that_autograd_releases_late_is_right_or_refused(
    gpu, monkeypatch, clears, sums, earlier, by_optimizer
):
    def fail(_):
        raise torch.OutOfMemoryError

    def run(device, clears=clears):
        model = make_model(FP16, device)
        opt = adamw(model, loss_scale=8, accumulate_in_fp32=sums)
        backward = opt.backward if by_optimizer else lambda loss: opt.scale_loss(loss).backward()
        if earlier:
            backward(model_loss(model, 2))
        with model[0].weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
            backward(model_loss(model, 1))
        if clears:
            model.zero_grad()
        callbacks.clear()
        backward(model_loss(model))
        opt.step()
        return opt.report.grad_norm

    callbacks, queue = [], autograd.queue_callback
    # Sums that hold nothing but the failed pass's incomplete gradients are dropped.
    drops = clears or (sums and not earlier and not by_optimizer)
    expected = run("cpu", drops)
    monkeypatch.setattr(autograd, "queue_callback", lambda c: (callbacks.append(c), queue(c)))
    if by_optimizer or (drops and not (sums and earlier)):
        assert run(gpu) == pytest.approx(expected, rel=1e-2)
    else:
        with pytest.raises(halfstep.StepError, match="backward pass has failed"):
            run(gpu)

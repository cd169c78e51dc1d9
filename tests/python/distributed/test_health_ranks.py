"""The guard, the log and injected faults on several ranks."""

import time

import pytest
import torch
import torch.distributed as dist

import halfstep
from helpers import BF16, NAN, adamw, close_to, make_params, named, set_grads, step, wide
from ranks import CPU, device_type, from_all, on_ranks, rank
from watched import Run, read_log


def data_parallel():
    return halfstep.Parallel(data=dist.group.WORLD)


@pytest.mark.parametrize("zero", [0, 2])
@on_ranks(2)
def test_one_ranks_spike_is_skipped_by_all_and_logged_once(zero, tmp_path):
    params = make_params(BF16, device_type(), ((3,), (200, 200)))
    opt = adamw(
        named(params),
        parallel=data_parallel(),
        zero=zero,
        skip_spikes=halfstep.SpikeGuard(window=8, armed_after=4),
        log_path=tmp_path / "log",
        log_tensors_every=6,
    )
    for seed in range(6):
        set_grads(params, seed)
        norms = [wide(p.grad).norm().item() for p in params]
        weights = [wide(opt.master(p)).norm().item() for p in params]
        step(opt)
    set_grads(params, 7)
    params[0].grad *= 4096 if rank() == 1 else 1
    report = step(opt)
    assert (report.reason, report.grown[0].name) == ("spike", "layer0.weight")
    assert from_all(report.grown) == [report.grown] * 2
    assert [line["step"] for line in read_log(tmp_path / "log", "step")] == list(range(1, 8))
    line = read_log(tmp_path / "log", "tensors")[-1]
    assert line["grad_norm"] == close_to(norms, 1e-6)
    assert line["weight_norm"] == close_to(weights, 1e-6)


@on_ranks(2)
def test_under_ddp_rank_0_alone_writes(tmp_path):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    opt = halfstep.AdamW(model, log_path=tmp_path / "log")
    model(torch.ones(4)).sum().backward()
    opt.step()
    opt.flush_log()
    dist.barrier()
    assert len(read_log(tmp_path / "log", "step")) == 1


@on_ranks(2)
def test_a_log_that_cannot_be_opened_is_an_error_on_all_ranks(tmp_path):
    with pytest.raises(halfstep.ArgumentError, match="Cannot open the log"):
        adamw(make_params(BF16, device_type()), parallel=data_parallel(), log_path=tmp_path)


@on_ranks(4, CPU)
def test_one_slow_rank_of_four_is_named(tmp_path):
    run = Run(seed=rank(), zero=1, log_path=tmp_path / "log")
    timer = halfstep.Stragglers(run.opt, every=4)
    for _ in range(16):
        with timer.section("forward"):
            loss = run.model.loss(run.batch())
            time.sleep(0.1 if rank() == 2 else 0)
        with timer.section("backward"):
            run.opt.backward(loss)
        with timer.section("step"):
            run.opt.step()
            run.opt.zero_grad()
        timer.step()
    dist.barrier()
    line = read_log(tmp_path / "log", "stragglers")[-1]
    assert line["step"] == 16
    assert [(slow["rank"], slow["section"]) for slow in line["slow"]] == [(2, "forward")]
    assert min(line["waiting"]) == line["waiting"][2]


@on_ranks(3)
def test_one_flipped_bit_of_a_weight_is_named(tmp_path):
    path = tmp_path / "log"
    run = Run(seed=rank(), parallel=data_parallel(), check_replicas_every=5, log_path=path)
    for number in range(1, 11):
        report = run.step()
        if number == 7 and rank() == 1:
            run.model.head.weight.data.view(torch.int16)[5, 5] ^= 1
    assert {(m.name, *m.ranks) for m in report.mismatches} == {("head.weight", 1)}
    run.opt.flush_log()
    dist.barrier()
    before, after = read_log(path, "replicas")
    assert (before["step"], before["mismatches"], after["step"]) == (5, [], 10)
    assert {"name": "head.weight", "tensor": "weight", "ranks": [1]} in after["mismatches"]


@on_ranks(2)
def test_the_skip_history_names_the_rank():
    params = make_params(BF16, device_type())
    opt = adamw(named(params), zero=1, max_skipped_steps=2)
    with pytest.raises(halfstep.NonFiniteError, match="Only rank 1 of 2"):
        for seed in range(3):
            set_grads(params, seed)
            params[1].grad *= NAN if rank() == 1 else 1
            step(opt)


@pytest.mark.parametrize(
    ("bad", "cause"), [(300, "reaches every gradient"), (250, "one, 'layer249.weight'")]
)
@on_ranks(2)
def test_all_ranks_find_the_same_cause_in_a_large_model(bad, cause):
    params = make_params(BF16, device_type(), [(2,)] * 300)
    opt = adamw(named(params), zero=1, max_skipped_steps=1)
    set_grads(params, 0)
    for param in params[:bad]:
        param.grad *= NAN
    with pytest.raises(halfstep.NonFiniteError, match=cause):
        step(opt)

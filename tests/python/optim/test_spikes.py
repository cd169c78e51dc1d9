"""The spike guard, against a plain model of it."""

import statistics

import pytest
import torch

import halfstep
from halfstep import SpikeGuard
from helpers import (
    BF16,
    FP32,
    NAN,
    adamw,
    close_to,
    differences,
    exact_norm,
    make_params,
    named,
    noise,
    params_of,
    set_grads,
    snapshot,
    step,
    through_a_file,
)

QUICK = SpikeGuard(window=16, armed_after=8)


def guarded(device, guard=QUICK, dtype=BF16, **options):
    return adamw(named(make_params(dtype, device)), skip_spikes=guard, **options)


def step_at(opt, size, seed=0):
    set_grads(params_of(opt), seed, size * opt.loss_scale)
    return step(opt)


def expected_skips(norms, guard):
    window, in_a_row = [], 0
    for norm in norms:
        limit = None
        if len(window) >= guard.armed_after:
            mean = statistics.fmean(window)
            limit = max(mean + guard.sigmas * statistics.stdev(window), guard.min_ratio * mean)
        above = limit is not None and norm > limit
        if above and in_a_row < guard.patience:
            in_a_row += 1
            yield limit
            continue
        if above:
            window = [old * norm / mean for old in window]
        window, in_a_row = [*window, norm][-guard.window :], 0
        yield None


@pytest.mark.parametrize("guard", [SpikeGuard(), SpikeGuard(3, 1.0, 16, 4, 1), QUICK])
def test_it_skips_what_the_model_skips(device, guard):
    opt = guarded(device, guard, FP32, loss_scale=256.0)
    sizes = (0.2 * noise(400, 1)).exp()
    sizes[[2, 70, 150, 151]] *= 30
    sizes[250:] *= 20
    reports = [step_at(opt, size, seed) for seed, size in enumerate(sizes.tolist())]
    limits = list(expected_skips([report.grad_norm for report in reports], guard))
    assert [r.reason == "spike" for r in reports] == [limit is not None for limit in limits]
    for report, limit in zip(reports, limits, strict=True):
        assert limit is None or report.spike_limit == close_to(limit, 1e-9)
    assert reports[250].skipped
    assert not reports[250 + guard.patience].skipped


def test_the_default_is_armed_after_64_steps(device):
    for before, skipped in ((63, False), (64, True)):
        opt = guarded(device, True)
        for seed in range(before):
            step_at(opt, 1, seed)
        assert step_at(opt, 64).skipped == skipped


def test_a_spike_changes_nothing_and_names_what_grew(device):
    opt = guarded(device, loss_scale="dynamic")
    params = params_of(opt)
    for seed in range(10):
        step_at(opt, 1, seed)
    before, scale = snapshot(opt), opt.loss_scale
    set_grads(params, 0, scale)
    usual = exact_norm([params[1].grad]) / scale
    params[1].grad *= 64
    report = step(opt)
    assert (report.skipped, report.reason, report.non_finite) == (True, "spike", [])
    assert report.grown[0] == halfstep.Growth(
        "layer1.weight", close_to(64 * usual, 1e-6), close_to(usual, 1e-6)
    )
    assert differences(before, snapshot(opt)) == []
    assert opt.loss_scale == scale
    assert report.as_dict()["spike"] == 1
    assert step_at(opt, 1).grown == []


def test_non_finite_steps_stay_out_of_the_window(device):
    opt = guarded(device)
    for seed in range(10):
        step_at(opt, 1, seed)
    limit = step_at(opt, NAN).spike_limit
    report = step_at(opt, 64)
    assert (report.reason, report.spike_limit) == ("spike", limit)


@pytest.mark.parametrize("way", ["state_dict", "checkpoint"])
def test_a_resumed_run_decides_alike(device, tmp_path, way):
    first, second = guarded(device), guarded(device)
    for seed in range(23):
        step_at(first, 1 if seed < 21 else 64, seed)
    if way == "checkpoint":
        halfstep.save(tmp_path / "saved", first)
        halfstep.load(tmp_path / "saved", second)
    else:
        second.load_state_dict(through_a_file(first.state_dict()))
    reports = [[step_at(opt, 64, seed) for seed in range(4)] for opt in (first, second)]
    assert [r.skipped for r in reports[1]] == [True, False, False, False]
    assert [r.spike_limit for r in reports[0]] == [r.spike_limit for r in reports[1]]


def test_it_guards_a_wrapped_optimizer(device):
    params = make_params(BF16, device)
    opt = halfstep.wrap(torch.optim.RMSprop(params), skip_spikes=QUICK)
    for seed in range(10):
        step_at(opt, 1, seed)
    before = [p.clone() for p in params]
    assert step_at(opt, 64).reason == "spike"
    assert all(map(torch.equal, before, params))


@pytest.mark.parametrize(
    ("guard", "word"),
    [
        ("yes", "skip_spikes"),
        (SpikeGuard(sigmas=NAN), "sigmas"),
        (SpikeGuard(window=1025), "window"),
        (SpikeGuard(window=8), "armed_after"),
        (SpikeGuard(patience=0), "patience"),
    ],
)
def test_bad_settings_are_named(guard, word):
    with pytest.raises(halfstep.Error, match=word):
        guarded("cpu", guard)


def test_a_spike_is_no_overflow_to_a_grad_scaler():
    opt, scaler = guarded("cpu", dtype=FP32), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for size in [1] * 10 + [64]:
        opt.zero_grad()
        scaler.scale(size * sum(p.sum() for p in params_of(opt))).backward()
        scaler.step(opt)
        scaler.update()
    assert (opt.report.reason, scaler.get_scale()) == ("spike", 1024)

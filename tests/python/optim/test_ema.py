"""The moving average of the masters, in one process."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import halfstep
import helpers
from checkpoints import program
from halfstep import EMA, ArgumentError, ArgumentTypeError, StepError
from helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    adamw,
    assert_within,
    differences,
    make_params,
    mixed_params,
    noise,
    params_of,
    same_bits,
    set_grads,
    snapshot,
    step,
    through_a_file,
    train,
    wide,
)

SHAPES = ((3, 2), (8, 16), (171, 203))


def averages_of(opt):
    return list(opt.master_state_dict(ema=True).values())


def build(kind, params, **options):
    if kind == "wrap":
        return halfstep.wrap(torch.optim.RMSprop(params), loss_scale=None, **options)
    name, own = {
        "8bit": ("AdamW", {"moments": "8bit", "master_weights": params[0].dtype == FP16})
    }.get(kind, (kind, {}))
    usual = {"lr": 1e-2, "loss_scale": None, "offload": helpers.OFFLOAD}
    opt = getattr(halfstep, name)(params, **usual | own | options)
    getattr(opt, "train", lambda: None)()
    return opt


@pytest.mark.parametrize(
    "kind", ["AdamW", "SGD", "Lion", "AdEMAMix", "Muon", "ScheduleFreeAdamW", "8bit", "wrap"]
)
def test_it_follows_every_rules_masters_through_skips_and_idle_steps(device, dtype, kind):
    params = make_params(FP32 if kind == "8bit" and dtype.itemsize == 8 else dtype, device, SHAPES)
    params[1].data = params[1].data.t().contiguous().t()
    opt = build(kind, params, ema=0.75)
    exact = [wide(p) for p in params]
    for seed in range(6):
        set_grads(params, seed)
        if seed in (0, 2, 3):
            params[2 if seed else 0].grad = None
        if seed == 3:
            params[2].data = params[2].data + 1  # Other memory, and no gradient to tell of it.
        if seed == 4:
            params[0].grad.fill_(INF)
        if not step(opt).skipped:
            exact = [e + (wide(opt.master(p)) - e) / 4 for e, p in zip(exact, params, strict=True)]
    for found, e in zip(averages_of(opt), exact, strict=True):
        assert found.dtype == torch.promote_types(params[0].dtype, FP32)
        assert_within(found, e, 4 * torch.finfo(found.dtype).eps * e.abs().max())


def test_warmup_and_every_count_the_steps_that_were_taken(device):
    (p,) = make_params(torch.float64, device, [(5,)])
    opt, exact, taken = adamw([p], ema=EMA(0.3, warmup=True, every=2)), wide(p), 0
    for seed in range(12):
        train(opt, [seed], overflow_at=[1, 6])
        taken += not opt.report.skipped
        if not opt.report.skipped and taken % 2 == 0:
            decay = min(0.3, (1 + taken // 2) / (10 + taken // 2))
            exact = decay * exact + (1 - decay) * wide(p)
    torch.testing.assert_close(averages_of(opt)[0], exact, rtol=1e-14, atol=0)


def test_a_slow_average_of_bfloat16_weights_follows_float64():
    (p,) = make_params(BF16, "cpu", [(512,)])
    opt, exact, first = adamw([p], lr=1e-3, ema=0.9999), wide(p), wide(p)
    drift, noises = noise((512,), 1), noise((5000, 512), 2)
    for row in noises:
        p.grad = (0.1 * drift + row).to(BF16)
        opt.step()
        exact.lerp_(opt.master(p).double(), 1e-4)
    error = wide(averages_of(opt)[0]) - exact
    assert error.abs().max() < 2e-4
    assert error.norm() < 2e-4 * (exact - first).norm()


def test_it_has_the_same_bits_on_any_threads_and_back_end(device, monkeypatch, set_threads):
    def run(where):
        params = mixed_params(where, [(1,), (63,), (70_001,)])
        opt = adamw(params, ema=0.9, offload=helpers.OFFLOAD and where != "cpu")
        train(opt, range(3))
        return snapshot(opt)

    expected = run(device)
    assert (0, "ema_weight") in expected
    for threads, name in enumerate(halfstep.backends()["cpu_available"], start=1):
        monkeypatch.setenv("HALFSTEP_ISA", name)
        set_threads(threads)
        assert differences(run("cpu"), expected) == []


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 2))
        self.register_buffer("mask", torch.tensor([0.0, -INF]))
        self.register_buffer("cache", torch.ones(2), persistent=False)


def start(device, dtype=BF16, seed=0, kind="AdamW", **options):
    torch.manual_seed(seed)
    model = halfstep.cast(Normed().to(device), dtype)
    return model, build(kind, list(model.parameters()), model=model, **{"ema": 0.5} | options)


def fit(model, opt, seeds):
    for seed in seeds:
        inputs = noise((16, 6), seed).to(model[0].weight) + 3
        opt.backward(model(inputs).float().square().mean())
        opt.step()
        opt.zero_grad()


def everything(model, opt):
    averages = opt.master_state_dict(ema=True)
    return snapshot(opt) | {(-1, name): value for name, value in averages.items()}


def test_buffers_are_averaged_and_skipped_with_the_step(device):
    model, opt = start(device)
    fit(model, opt, [0])
    exact = wide(model[1].running_mean)
    for seed in (1, 2):
        fit(model, opt, [seed])
        exact = (exact + wide(model[1].running_mean)) / 2
    model[1].running_mean = model[1].running_mean + 100
    train(opt, [3], overflow_at=[3])
    averages = opt.master_state_dict(ema=True)
    assert averages.keys() == model.state_dict().keys()
    torch.testing.assert_close(averages["1.running_mean"], exact.float())
    assert averages["mask"].tolist() == [0, -INF]
    assert averages["1.num_batches_tracked"] == 3


def test_the_model_has_the_average_in_a_block_and_its_own_bits_after_it(device, dtype):
    (model, opt), unbroken = start(device, dtype), start(device, dtype)
    for run in ((model, opt), unbroken):
        fit(*run, range(3))
    averages = opt.master_state_dict(ema=True)
    with pytest.raises(KeyError), opt.ema_weights():
        for name, value in model.state_dict().items():
            assert same_bits(value, averages[name].to(value.dtype)), name
        model[0].weight.data.zero_()
        model[1].num_batches_tracked += 1
        model[1].running_var = model[1].running_var + 1
        raise KeyError
    for run in ((model, opt), unbroken):
        fit(*run, [3])
    assert differences(everything(model, opt), everything(*unbroken)) == []


def test_inside_the_block_the_optimizer_neither_steps_nor_saves_nor_loads(device, tmp_path):
    model, opt = start(device)
    fit(model, opt, [0])
    saved, before = copy.deepcopy(opt.state_dict()), everything(model, opt)
    set_grads(params_of(opt), 0)
    with opt.ema_weights():
        for call in (
            opt.step,
            opt.state_dict,
            opt.master_state_dict,
            opt.ema_weights().__enter__,
            lambda: opt.load_state_dict(saved),
            lambda: halfstep.save(tmp_path, opt, model),
        ):
            with pytest.raises(StepError, match="Inside ema_weights"):
                call()
    assert differences(everything(model, opt), before) == []


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "8bit", "wrap"])
def test_a_run_resumes_bit_for_bit(device, kind, tmp_path):
    runs = [start(device, seed=seed, kind=kind, ema=EMA(0.9, True, 2)) for seed in range(3)]
    (model, opt), by_file, by_dict = runs
    fit(model, opt, range(3))
    fit(*by_file, [9])
    halfstep.save(tmp_path, opt, model)
    halfstep.load(tmp_path, by_file[1], by_file[0])
    by_dict[1].load_state_dict(through_a_file(opt.state_dict()))
    by_dict[0].load_state_dict(model.state_dict())
    for run in runs:
        fit(*run, range(3, 6))
        assert differences(everything(*run), everything(model, opt)) == []


@pytest.mark.parametrize("by_file", [True, False])
def test_an_average_that_was_not_saved_starts_from_the_loaded_masters(device, by_file, tmp_path):
    plain, (model, opt) = start(device, ema=None), start(device, seed=1)
    fit(*plain, range(2))
    fit(model, opt, [5])
    if by_file:
        halfstep.save(tmp_path, plain[1], plain[0])
        halfstep.load(tmp_path, opt, model)
    else:
        opt.load_state_dict(plain[1].state_dict())
        model.load_state_dict(plain[0].state_dict())
    weight = model[0].weight
    before = opt.master(weight)
    fit(model, opt, [2])
    torch.testing.assert_close(averages_of(opt)[1], (before + opt.master(weight)).cpu() / 2)


def test_an_optimizer_without_an_average_says_that_it_drops_a_saved_one(caplog, tmp_path):
    model, opt = start("cpu")
    fit(model, opt, [0])
    halfstep.save(tmp_path, opt, model)
    saved = opt.state_dict()
    for load in (lambda o: halfstep.load(tmp_path, o, model), lambda o: o.load_state_dict(saved)):
        plain = adamw(model)
        caplog.clear()
        load(plain)
        assert "drops since it has no `ema`" in caplog.text
        assert not any("ema_weight" in entry for entry in plain.state.values())


def test_a_copy_has_the_average():
    opt = adamw(make_params(BF16, "cpu"), ema=0.5)
    train(opt, [0])
    copied = pickle.loads(pickle.dumps(opt))
    for each in (opt, copied):
        train(each, [1])
    assert differences(snapshot(opt), snapshot(copied)) == []
    assert opt.memory()["ema"] == sum(4 * p.numel() for p in params_of(opt))


def test_a_copy_of_the_model_and_the_optimizer_goes_on_averaging_buffers():
    run = start("cpu")
    run[0].register_buffer("ones", torch.ones(1).expand(3))
    fit(*run, [0])
    copied = copy.deepcopy(run)
    for each in (run, copied):
        fit(*each, [1])
    with run[1].ema_weights(), copied[1].ema_weights():
        assert differences(run[0].state_dict(), copied[0].state_dict()) == []


def test_the_program_exports_the_average(tmp_path):
    model, opt = start("cpu")
    halfstep.save(tmp_path / "run", opt, model)
    assert "has no EMA" in program("export", tmp_path / "run", tmp_path, "--ema", code=1).stderr
    fit(model, opt, range(3))
    halfstep.save(tmp_path / "run", opt, model, moments=False)
    program("export", tmp_path / "run", tmp_path, "--ema", "--dtype", "fp32")
    assert differences(load_file(tmp_path / "model.safetensors"), opt.master_state_dict(True)) == []


@pytest.mark.parametrize(
    ("ema", "message"),
    [(1.0, "under 1"), (-0.1, "at least 0"), (True, "such as 0.999"), (EMA(0.9, every=0), "every")],
)
def test_a_wrong_setting_is_refused(ema, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        adamw(make_params(FP32, "cpu"), ema=ema)


def test_without_an_average_there_is_none_to_ask_for():
    opt = adamw(make_params(FP32, "cpu"))
    for call in (opt.ema_weights().__enter__, lambda: opt.master_state_dict(ema=True)):
        with pytest.raises(ArgumentError, match="ema=0"):
            call()

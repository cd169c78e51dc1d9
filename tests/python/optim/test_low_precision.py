"""The low-precision formats in one process: steps, memory, edits and refusals."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn

import halfstep
from checkpoints import program
from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    adamw,
    fixed_buffers,
    make_param,
    make_params,
    named,
    noise,
    params_of,
    set_grads,
    train,
    wide,
)
from low_precision import (
    FORMATS,
    GAP,
    SMALLEST,
    assert_converted,
    assert_near,
    every_low_precision_format,
    has_master,
    moments_in,
    stored,
    values,
)

RULES = {
    "AdamW": {"weight_decay": 0.1},
    "Adam": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Lion": {"weight_decay": 0.1},
    "AdEMAMix": {"betas": (0.9, 0.999, 0.99), "weight_decay": 0.1, "t_alpha_beta3": 8},
}


def build(rule, params, **options):
    settings = {"lr": 1e-2, "loss_scale": None, "max_grad_norm": 1.0, **RULES[rule], **options}
    return getattr(halfstep, rule)(params, **settings)


@every_low_precision_format
@pytest.mark.parametrize("rule", RULES)
def test_a_step_is_the_exact_one_and_then_one_rounding(device, offload, rule, name):
    dtypes = (BF16, FP32, FP16) if has_master(name) else (BF16, FP32)
    params = [p for dtype in dtypes for p in make_params(dtype, device)]
    opt = build(rule, params, offload=offload, **FORMATS[name])
    train(opt, range(3))
    exact = build(rule, copy.deepcopy(params), offload=offload)
    exact.load_state_dict(opt.state_dict())
    for each in (opt, exact):
        train(each, [3])
    assert opt.report.grad_norm == exact.report.grad_norm
    found, expected = values(opt), values(exact)
    assert found.keys() == expected.keys()
    for (i, key), value in expected.items():
        rounds = not has_master(name) and params[i].dtype == BF16
        kept_as = moments_in(name) if key != "master" else "bf16" if rounds else "fp32"
        assert_near(found[i, key], value, kept_as, gaps=1)


def test_plain_sgd_needs_no_state_but_its_count(device):
    p = nn.Parameter(torch.ones(4096, dtype=BF16, device=device))
    opt = halfstep.SGD([p], lr=1e-4, **SMALLEST)
    p.grad = torch.ones_like(p)
    for _ in range(200):
        opt.step()
    deviation = (200 * 1e-4 * 2.0**-8) ** 0.5
    assert abs(wide(p).mean() - 0.98) < 5 * deviation / 64
    assert wide(p).std() < 1.2 * deviation  # The same noise in each step would give far more.
    assert (opt.moments(p), opt.memory()["masters"], opt.memory()["moments"]) == ({}, 0, 0)


@every_low_precision_format
def test_bits_do_not_depend_on_threads_or_the_instruction_set(name, monkeypatch, set_threads):
    def run(isa, threads):
        monkeypatch.setenv("HALFSTEP_ISA", isa)
        set_threads(threads)
        params = make_params(BF16, "cpu", [(3,), (45,), (509, 263)])
        opt = adamw(params, max_grad_norm=1.0, **FORMATS[name])
        train(opt, range(3))
        return values(opt)

    expected = run("baseline", 1)
    for isa in halfstep.backends()["cpu_available"]:
        torch.testing.assert_close(run(isa, 2), expected, rtol=0, atol=0)


@every_low_precision_format
def test_a_skipped_step_changes_nothing_and_uses_up_no_noise(device, name):
    skipping, plain = (adamw(make_params(BF16, device), **FORMATS[name]) for _ in range(2))
    train(skipping, range(3), overflow_at=[1])
    train(plain, [0, 2])
    assert stored(skipping) == stored(plain)


@pytest.mark.parametrize(
    ("name", "most"), [("exact", 14), ("bf16", 10), ("8bit", 8.3), ("smallest", 6.3)]
)
def test_bytes_a_parameter(device, name, most):
    params = make_params(BF16, device, [(256, 384), (384,), (1001,)])
    opt = adamw(params, **FORMATS[name])
    train(opt, [0])
    use, count = opt.memory(), sum(p.numel() for p in params)
    state = sum(t.nbytes for p in params for key, t in opt.state[p].items() if key != "step")
    assert use["masters"] + use["moments"] == state
    assert most - 0.2 < (use["weights"] + use["gradients"] + state) / count <= most
    assert use["buffers"] < 0.05 * count + fixed_buffers(device)


@pytest.mark.parametrize(("rule", "word"), [("AdamW", "adamw"), ("SGD", "sgd"), ("Lion", "lion")])
def test_plan_says_what_memory_finds(rule, word):
    cases = [("bf16", BF16, name) for name in FORMATS]
    cases += [("fp16", FP16, "8bit"), ("fp32", FP32, "smallest"), ("fp64", FP64, "exact")]
    for spelt, dtype, name in cases:
        opt = build(rule, make_params(dtype, "cpu", [(64, 64)]), **FORMATS[name])
        train(opt, [0])
        line = f"plan --json --parameters 4096 --rule {word} --dtype {spelt} "
        line += f"--moments {moments_in(name)} --master {'yes' if has_master(name) else 'no'}"
        plan, use = json.loads(program(*line.split()).stdout), opt.memory()
        del use["buffers"]
        assert use.items() <= plan.items()
        assert (plan["total"], plan["moved"]) == (sum(use.values()), 2 * sum(use.values()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--moments 4bit", "4bit"),
        ("--zero 3", "0, 1 or 2"),
        ("--ranks 0", "ranks"),
        ("--dtype fp16 --master no", "master"),
        ("--dtype fp64 --moments bf16", "fp64"),
    ],
)
def test_plan_refuses_what_the_optimizer_would(line, message):
    assert message in program("plan", *line.split(), code=2).stderr


def test_each_group_has_its_own_format(device):
    params = named(make_params(BF16, device))
    exact = {"moments": "fp32", "master_weights": True}
    opt = adamw([{"params": params[:1], **exact}, {"params": params[1:2]}], **SMALLEST)
    opt.add_param_group({"params": params[2:], "moments": "bf16"})
    train(opt, range(3))
    for i, name in enumerate(["exact", "smallest", "bf16_no_master"]):
        uniform = adamw(named(make_params(BF16, device)), **FORMATS[name])
        train(uniform, range(3))
        ours, theirs = ({k: v for k, v in stored(o).items() if k[0] == i} for o in (opt, uniform))
        assert ours == theirs


@pytest.mark.parametrize("source", FORMATS)
def test_a_group_changes_its_format_in_mid_run(device, source):
    for target in FORMATS:
        opt = adamw(make_params(BF16, device), **FORMATS[source])
        train(opt, range(2))
        before = values(opt)
        twin = adamw(copy.deepcopy(params_of(opt)), **FORMATS[target])
        twin.load_state_dict(copy.deepcopy(opt.state_dict()))
        opt.param_groups[0].update(moments=moments_in(target), master_weights=has_master(target))
        assert_converted(values(opt), before, source, target)
        for each in (opt, twin):
            train(each, [2])
        assert stored(opt) == stored(twin)


@every_low_precision_format
def test_a_momentum_that_is_off_is_kept_through_a_change_of_format(device, name):
    p = make_param((70,), BF16, device)
    opt = build("SGD", [p])
    train(opt, range(2))
    before = opt.moments(p)["momentum_buffer"]
    opt.param_groups[0].update(momentum=0, nesterov=False, **FORMATS[name])
    train(opt, [2])
    opt.param_groups[0].update(moments="fp32", master_weights=True)
    assert_near(opt.moments(p)["momentum_buffer"], before, moments_in(name))


@every_low_precision_format
def test_an_edit_of_a_weight_is_kept(device, name):
    p = make_param((300,), BF16, device)
    opt = adamw([p], **FORMATS[name])
    train(opt, range(2))
    edited = noise(p.shape, 7).to(p).index_fill(0, torch.arange(100, device=device), 0)
    p.data.copy_(edited)
    opt.set_lr(0)
    train(opt, [2])
    assert torch.equal(p, edited)
    opt.refresh_masters()
    assert torch.equal(opt.master(p), edited.float())


def test_zeroed_codes_and_scales_are_zero_moments(device):
    p = make_param((70,), BF16, device)
    opt = adamw([p], **SMALLEST)
    train(opt, [0])
    for tensor in opt.state[p].values():
        tensor.zero_()
    assert [m.any().item() for m in opt.moments(p).values()] == [False, False]


@every_low_precision_format
def test_a_copy_or_a_pickle_goes_on_alike(device, name):
    opt = adamw(make_params(BF16, device), seed=5, **FORMATS[name])
    train(opt, range(2))
    copies = [copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))]
    for each in (opt, *copies):
        train(each, [2])
    assert stored(opt) == stored(copies[0]) == stored(copies[1])


@pytest.mark.parametrize("moments", GAP)
def test_moments_gives_copies_in_the_parameters_shape_and_kind(device, moments):
    kernel = noise((4, 3, 5, 5), 0).to(device, BF16, memory_format=torch.channels_last)
    params = [kernel, torch.view_as_complex(noise((9, 5, 2), 1)), noise((), 2), noise((0, 3), 3)]
    params = [nn.Parameter(p.to(device)) for p in params]
    opt = adamw(params, betas=(0.5, 0.5), moments=moments)
    assert opt.moments(params[0]) == {}
    for p in params:
        p.grad = p.detach().clone()
    opt.step()
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    for p in params:
        opt.moments(p)["exp_avg"].zero_()
        found = opt.moments(p)["exp_avg"]
        assert found.dtype == torch.promote_types(p.dtype, FP32)
        real = torch.view_as_real if p.is_complex() else wide
        assert_near(real(found), real(p.grad) / 2, moments, gaps=1)
    with pytest.raises(halfstep.ArgumentError, match="not a parameter"):
        opt.moments(torch.zeros(3))


REFUSALS = [
    (FP16, {"master_weights": False}, halfstep.ArgumentError, r"'layer0\.weight' is float16"),
    (FP64, {"moments": "bf16"}, halfstep.ArgumentError, r"'layer0\.weight' is float64"),
    (BF16, {"moments": "8bit", "amsgrad": True}, halfstep.ArgumentError, "amsgrad"),
    (BF16, {"master_weights": False, "amsgrad": True}, halfstep.ArgumentError, "amsgrad"),
    (BF16, {"moments": "int8"}, halfstep.ArgumentError, "'8bit', not 'int8'"),
    (BF16, {"moments": BF16}, halfstep.ArgumentTypeError, "'bf16'"),
    (BF16, {"moments": None}, halfstep.ArgumentTypeError, "None"),
    (BF16, {"master_weights": "no"}, halfstep.ArgumentTypeError, "True or False"),
]


@pytest.mark.parametrize(("dtype", "keys", "error", "message"), REFUSALS)
def test_a_format_that_cannot_work_is_refused_and_changes_nothing(
    device, dtype, keys, error, message
):
    params = named(make_params(dtype, device))
    with pytest.raises(error, match=message):
        adamw(params, **keys)
    opt, twin = adamw(params[1:]), adamw(copy.deepcopy(params[1:]))
    train(opt, [0])
    with pytest.raises(error, match=message):
        opt.add_param_group({"params": params[:1], **keys})
    opt.param_groups[0].update(keys)
    with pytest.raises(error, match=message.replace("0", "1")):
        train(opt, [1])
    opt.param_groups[0].update(moments="fp32", master_weights=True, amsgrad=False)
    train(opt, [1])
    train(twin, [0, 1])
    assert stored(opt) == stored(twin)


def test_amsgrad_cannot_be_turned_on_later(device):
    opt = adamw(make_params(BF16, device), **SMALLEST)
    train(opt, [0])
    before = stored(opt)
    opt.param_groups[0]["amsgrad"] = True
    with pytest.raises(halfstep.ArgumentError, match="amsgrad"):
        train(opt, [1])
    assert stored(opt) == before


def test_a_model_that_becomes_float16_needs_its_master():
    model = nn.Linear(3, 3)
    opt = adamw(model, master_weights=False)
    set_grads(model.half().parameters(), 0)
    with pytest.raises(halfstep.ArgumentError, match="float16"):
        opt.step()


def test_wrap_has_no_low_precision_format():
    p = make_param((3,), BF16, "cpu")
    for keys in (FORMATS["bf16"], FORMATS["no_master"]):
        with pytest.raises(halfstep.ArgumentError, match="wrapped"):
            halfstep.wrap(torch.optim.AdamW([p]), **keys)
    with pytest.raises(halfstep.ArgumentError, match=r"state\[p\]"):
        halfstep.wrap(torch.optim.AdamW([p])).moments(p)


def test_a_seed_is_any_that_torch_takes():
    def run(seed):
        opt = adamw(make_params(BF16, "cpu"), seed=seed, **SMALLEST)
        train(opt, [0])
        return stored(opt)

    assert run(2**64 - 1) == run(-1) != run(2**32 - 1)
    for seed in (0.5, "7", None, 2**64, -(2**63) - 1):
        with pytest.raises(halfstep.Error, match="seed"):
            run(seed)

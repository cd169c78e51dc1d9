"""Saving and resuming, also to and from torch.optim.AdamW."""

import copy

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    NAN,
    adamw,
    assert_within,
    differences,
    drain_reports,
    make_params,
    mixed_params,
    named,
    params_of,
    same_bits,
    set_grads,
    snapshot,
    through_a_file,
    train,
    wide,
    with_reference,
)

OVERFLOWS = {1, 5, 6, 10}

torch_may_cast = pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")


def build(device):
    """A run with every dtype, two groups, and a loss scale whose counters matter."""
    params = mixed_params(device, [(), (0,), (5, 27)])
    scale = halfstep.DynamicLossScale("megatron", init_scale=64.0, growth_interval=3, hysteresis=2)
    groups = [{"params": params[:5]}, {"params": params[5:], "lr": 0.03}]
    return adamw(groups, loss_scale=scale, max_grad_norm=1.0)


def load_weights(opt, weights):
    with torch.no_grad():
        for p, weight in zip(params_of(opt), weights, strict=True):
            p.copy_(weight)


def state_tensors(saved):
    return {(i, key): t for i, state in saved["state"].items() for key, t in state.items()}


@pytest.mark.parametrize("weights_first", [True, False], ids=["model_first", "optimizer_first"])
@pytest.mark.parametrize("used", [False, True], ids=["into_new", "into_used"])
@pytest.mark.parametrize("saved_at", [0, 1, 2, 4, 6, 9])
def test_a_resumed_run_continues_bit_for_bit(device, saved_at, used, weights_first):
    original, resumed = build(device), build(device)
    train(original, range(saved_at), OVERFLOWS)
    weights, saved = through_a_file((params_of(original), original.state_dict()), "cpu")

    if used:
        train(resumed, range(50, 54), overflow_at={53})
    for p in params_of(resumed):
        p.data.fill_(3.0)
    if weights_first:
        load_weights(resumed, weights)
    resumed.load_state_dict(state_dict=saved)
    if not weights_first:
        load_weights(resumed, weights)

    for seed in range(saved_at, 14):
        train(original, [seed], OVERFLOWS)
        train(resumed, [seed], OVERFLOWS)
        assert resumed.loss_scale == original.loss_scale
        assert resumed.report.step == original.report.step
    assert not differences(snapshot(resumed), snapshot(original))


def test_loading_its_own_state_dict_at_every_step_changes_no_bit(device):
    plain, reloading = build(device), build(device)
    train(plain, range(8), OVERFLOWS)
    for seed in range(8):
        reloading.load_state_dict(reloading.state_dict())
        train(reloading, [seed], OVERFLOWS)
    assert not differences(snapshot(reloading), snapshot(plain))


def test_nothing_is_cast_to_16_bits(device, half):
    source, target = adamw(make_params(half, device)), adamw(make_params(half, device))
    set_grads(params_of(source), 0, scale=1e-3)  # Second moments of 1e-9, which fp16 cannot hold.
    source.step()
    load_weights(target, params_of(source))
    target.load_state_dict(through_a_file(source.state_dict()))
    assert not differences(snapshot(target), snapshot(source))


def test_state_follows_elements_when_the_memory_format_differs(device, dtype):
    (p,) = make_params(dtype, device, [(2, 3, 4, 5)])
    source = adamw([p])
    train(source, range(2))
    target = adamw([torch.nn.Parameter(p.detach().clone(memory_format=torch.channels_last))])
    target.load_state_dict(source.state_dict())
    train(source, [2])
    train(target, [2])
    assert not differences(snapshot(target), snapshot(source))


def test_the_count_of_skips_in_a_row_is_saved(device):
    source, target = (adamw(make_params(BF16, device), max_skipped_steps=3) for _ in range(2))
    train(source, range(2), overflow_at={0, 1})
    target.load_state_dict(through_a_file(source.state_dict()))
    with pytest.raises(halfstep.NonFiniteError):
        train(target, [2], overflow_at={2})
        drain_reports(target)


def test_a_scale_given_to_the_optimizer_follows_a_loaded_state(device):
    source = adamw(make_params(FP16, device), loss_scale="dynamic")
    train(source, [0], overflow_at={0})
    scale = halfstep.DynamicLossScale()
    target = adamw(make_params(FP16, device), loss_scale=scale)
    target.load_state_dict(source.state_dict())
    assert target.loss_scale == scale.scale == 32768.0


def test_layout_is_torchs_with_halfsteps_own_data_in_the_first_group(device):
    opt = build(device)
    train(opt, [0])
    saved = opt.state_dict()
    assert saved.keys() == {"state", "param_groups"}
    assert [group["params"] for group in saved["param_groups"]] == [
        list(range(5)),
        list(range(5, 12)),
    ]
    assert sorted(saved["state"]) == list(range(12))
    assert saved["param_groups"][0]["halfstep"]["format_version"] == 1


def test_state_dict_holds_views_not_copies(device, half):
    params = make_params(half, device)
    opt = adamw(params)
    train(opt, [0])
    for (i, key), tensor in state_tensors(opt.state_dict()).items():
        assert tensor.data_ptr() == opt.state[params[i]][key].data_ptr()


def test_a_loaded_dict_is_neither_changed_nor_shared(device):
    source, target = build(device), build(device)
    train(source, range(3))
    saved = through_a_file(source.state_dict())
    pristine = copy.deepcopy(saved)
    target.load_state_dict(saved)
    train(target, range(3, 6))
    target.set_lr(0.5)
    assert not differences(state_tensors(saved), state_tensors(pristine))
    assert saved["param_groups"] == pristine["param_groups"]


def test_a_loaded_tensor_lr_is_not_shared(device):
    source, target = (adamw(make_params(BF16, device), lr=torch.tensor(0.5)) for _ in range(2))
    target.load_state_dict(source.state_dict())
    target.set_lr(0.25)
    assert source.get_lr() == 0.5


def test_loading_does_not_overwrite_a_dict_taken_earlier(device):
    opt, other = build(device), build(device)
    train(opt, range(2))
    train(other, range(5, 9))
    earlier = opt.state_dict()
    pristine = copy.deepcopy(earlier)
    opt.load_state_dict(other.state_dict())
    train(opt, [9])
    assert not differences(state_tensors(earlier), state_tensors(pristine))


def test_group_settings_are_loaded_but_constructor_settings_are_not(device):
    groups = [{"params": make_params(BF16, device), "name": "body", "layer": 3}]
    source = adamw(groups, lr=0.25, betas=(0.5, 0.75), max_grad_norm=1e-3, norm_type=1.0)
    target, reference = with_reference(make_params(BF16, device), max_grad_norm=2.0)
    target.load_state_dict(through_a_file(source.state_dict()))
    group = target.param_groups[0]
    assert (group["lr"], group["betas"], group["layer"]) == (0.25, (0.5, 0.75), 3)
    reference.train(range(2))
    reference.check()
    assert target.report.group_norms.keys() == {"body"}


DAMAGE = {
    "newer_format": lambda s: s["param_groups"][0]["halfstep"].update(format_version=2),
    "no_state": lambda s: s.pop("state"),
    "no_groups": lambda s: s.pop("param_groups"),
    "missing_group": lambda s: s["param_groups"].pop(),
    "shorter_group": lambda s: s["param_groups"][1]["params"].pop(),
    "bad_lr": lambda s: s["param_groups"][1].update(lr=NAN),
    "sgds_moment": lambda s: s["state"][11].update(momentum_buffer=torch.zeros(5, 27)),
    "missing_moment": lambda s: s["state"][11].pop("exp_avg_sq"),
    "missing_step": lambda s: s["state"][11].pop("step"),
    "negative_step": lambda s: s["state"][11].update(step=torch.tensor(-1.0)),
    "nan_step": lambda s: s["state"][11].update(step=torch.tensor(NAN)),
    "broadcastable_moment": lambda s: s["state"][11].update(exp_avg=torch.zeros(27)),
    "transposed_moment": lambda s: s["state"][11].update(exp_avg=torch.zeros(27, 5)),
    "moment_not_a_tensor": lambda s: s["state"][11].update(exp_avg=None),
    "short_master": lambda s: s["state"][2].update(master=torch.zeros(4)),
    "negative_run_steps": lambda s: s["param_groups"][0]["halfstep"].update(steps=-1),
    "negative_skips": lambda s: s["param_groups"][0]["halfstep"].update(hopeless_skips=-1),
    "zero_override": lambda s: s["param_groups"][0]["halfstep"].update(loss_scale_override=0.0),
    "zero_scale": lambda s: s["param_groups"][0]["halfstep"]["loss_scale"].update(scale=0.0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_state_dict_is_refused_and_changes_nothing(device, damage):
    source, target, untouched = build(device), build(device), build(device)
    train(source, range(20, 25))
    source.set_lr(0.5)
    saved = through_a_file(source.state_dict())
    DAMAGE[damage](saved)
    train(target, range(2), OVERFLOWS)
    with pytest.raises(halfstep.ArgumentError):
        target.load_state_dict(saved)
    train(target, range(2, 7), OVERFLOWS)
    train(untouched, range(7), OVERFLOWS)
    assert (target.loss_scale, target.report.step) == (untouched.loss_scale, 7)
    assert not differences(snapshot(target), snapshot(untouched))


def test_a_master_that_was_cast_on_the_way_gives_way_to_the_weight(device, half):
    params = make_params(half, device)
    opt = adamw(params)
    train(opt, range(3))
    saved = through_a_file(opt.state_dict())
    key = "master" if half == FP16 else "master_remainder"
    for state in saved["state"].values():
        state[key] = state[key].to(half)
    opt.load_state_dict(saved)
    assert all(same_bits(opt.master(p), p.float()) for p in params)


def test_an_override_of_the_scale_is_saved(device):
    source, target = build(device), build(device)
    source.override_loss_scale(4.0)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert target.loss_scale == 4.0
    target.override_loss_scale(None)
    assert target.loss_scale == 64.0


def test_a_reshaped_parameter_is_named_on_load(device):
    source = adamw(make_params(BF16, device, [(3,), (4,)]))
    train(source, [0])
    target = adamw(named(make_params(BF16, device, [(3,), (5,)])))
    with pytest.raises(halfstep.ArgumentError, match=r"layer1\.weight"):
        target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("used", [False, True], ids=["into_new", "into_used"])
def test_a_run_of_torch_adamw_continues_in_halfstep(device, dtype, used):
    params = make_params(dtype, device)
    opt, reference = with_reference(params, lr=1.0)
    if used:
        train(opt, range(2))
    theirs = torch.optim.AdamW(params, lr=0.02, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    for seed in range(3):
        set_grads(params, seed)
        theirs.step()

    opt.load_state_dict(through_a_file(theirs.state_dict()))
    assert (opt.get_lr(), opt.param_groups[0]["betas"]) == (0.02, (0.8, 0.9))
    for p in params:
        slot, state = reference.slot(p), theirs.state[p]
        slot.step, slot.exp_avg = 3, wide(state["exp_avg"])
        slot.exp_avg_sq = wide(state["exp_avg_sq"])
        assert opt.state[p]["exp_avg"].dtype == (FP64 if dtype == FP64 else FP32)
    reference.train(range(3, 6))
    reference.check()


def test_a_step_count_saved_as_a_plain_number_loads(device):
    opt = adamw(make_params(FP32, device))
    train(opt, [0])
    saved = through_a_file(opt.state_dict())
    for state in saved["state"].values():
        state["step"] = 41
    opt.load_state_dict(saved)
    train(opt, [1])
    assert [state["step"].item() for state in opt.state.values()] == [42] * 3


@torch_may_cast
def test_a_run_of_halfstep_continues_in_torch_adamw_on_the_masters(device, dtype):
    params = make_params(dtype, device)
    opt, reference = with_reference(params, lr=0.02, betas=(0.8, 0.9), weight_decay=0.2)
    reference.train(range(3))
    masters = [opt.master(p).requires_grad_() for p in params]
    theirs = torch.optim.AdamW(masters)
    theirs.load_state_dict(through_a_file(opt.state_dict()))
    for seed in range(3, 6):
        set_grads(params, seed)
        for p, master in zip(params, masters, strict=True):
            master.grad = p.grad.to(master.dtype)
        theirs.step()
        reference.step()
    for slot, master in zip(reference.slots.values(), masters, strict=True):
        assert theirs.state[master]["step"].item() == 6
        assert_within(master, slot.weight, slot.weight_error)
        assert_within(theirs.state[master]["exp_avg"], slot.exp_avg, slot.exp_avg_error)


@torch_may_cast
def test_torch_adamw_on_the_16_bit_weights_loads_the_state_and_steps(device, half):
    params = make_params(half, device)
    opt = adamw(params, eps=1e-3)
    train(opt, range(3))
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(through_a_file(opt.state_dict()))
    for p in params:
        assert same_bits(theirs.state[p]["exp_avg"].to(half), opt.state[p]["exp_avg"].to(half))
    theirs.step()
    assert all(theirs.state[p]["step"].item() == 4 and p.isfinite().all() for p in params)


def test_state_dict_hooks_run_in_order_and_may_replace_the_dict(device):
    opt = adamw(make_params(BF16, device))
    calls = []

    def unwrap(opt, saved):
        calls.append("load")
        saved["inner"]["param_groups"][0]["lr"] = 0.75
        return saved["inner"]

    opt.register_state_dict_pre_hook(lambda opt: calls.append("save"))
    opt.register_state_dict_post_hook(lambda opt, saved: {"inner": copy.deepcopy(saved)})
    opt.register_load_state_dict_pre_hook(unwrap)
    opt.register_load_state_dict_post_hook(lambda opt: calls.append(opt.get_lr()))
    saved = opt.state_dict()
    assert saved["inner"]["param_groups"][0]["halfstep"]["format_version"] == 1
    opt.load_state_dict(saved)
    assert calls == ["save", "load", 0.75]


def test_a_load_post_hook_sees_the_state_in_full_precision(device, half):
    opt = adamw(make_params(half, device))
    train(opt, range(2))
    before, seen = snapshot(opt), []
    opt.register_load_state_dict_post_hook(lambda opt: seen.append(snapshot(opt)))
    opt.load_state_dict(through_a_file(opt.state_dict()))
    assert not differences(seen[0], before)

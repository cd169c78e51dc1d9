"""What code written for torch.optim expects of an optimizer."""

import pytest
import torch
from torch.optim import lr_scheduler

import halfstep
from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    adamw,
    differences,
    make_model,
    make_params,
    mixed_params,
    model_loss,
    named,
    params_of,
    set_grads,
    snapshot,
    train,
    wide,
    with_reference,
)


def test_it_is_a_torch_optimizer_with_torchs_defaults(device):
    ours = halfstep.AdamW(make_params(FP32, device))
    theirs = torch.optim.AdamW(make_params(FP32, device))
    assert isinstance(ours, torch.optim.Optimizer)
    for key in ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"):
        assert ours.defaults[key] == ours.param_groups[0][key] == theirs.defaults[key]
    assert "AdamW" in repr(ours)


def test_positional_arguments_come_in_torchs_order(device):
    group = halfstep.AdamW(make_params(FP32, device), 0.1, (0.2, 0.3), 0.4, 0.5).param_groups[0]
    settings = [group[key] for key in ("lr", "betas", "eps", "weight_decay")]
    assert settings == [0.1, (0.2, 0.3), 0.4, 0.5]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model: model,
        lambda model: [model[0], model[2]],
        lambda model: model.parameters(),
        lambda model: model.named_parameters(),
        lambda model: [{"params": model[0].parameters()}, {"params": model[2].parameters()}],
        lambda model: [{"params": p} for p in model.parameters()],
        lambda model: [{"params": model.named_parameters()}],
    ],
    ids=["module", "modules", "generator", "named", "groups", "bare_in_groups", "named_in_group"],
)
def test_every_way_of_giving_parameters_keeps_their_order(device, arrange):
    model = make_model(BF16, device)
    assert list(map(id, params_of(adamw(arrange(model))))) == list(map(id, model.parameters()))


def test_each_group_uses_its_own_settings(device):
    a, b, c = (mixed_params(device)[i::3] for i in range(3))
    groups = [
        {"params": a, "lr": 0.1, "weight_decay": 0.0},
        {"params": b, "betas": (0.5, 0.9), "eps": 1e-3},
        {"params": c, "maximize": True},
    ]
    _, reference = with_reference(groups, weight_decay=0.3, max_grad_norm=1.0)
    reference.train(range(4))
    reference.check()


@pytest.mark.parametrize(
    ("key", "value"),
    [("lr", 0.3), ("betas", [0.5, 0.6]), ("eps", 0.1), ("weight_decay", 0.9), ("maximize", True)],
)
def test_a_setting_changed_in_mid_run_applies_from_the_next_step(device, key, value):
    opt, reference = with_reference(mixed_params(device))
    reference.train(range(3))
    opt.param_groups[0][key] = value
    reference.train(range(3, 5))
    reference.check()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt: lr_scheduler.OneCycleLR(opt, max_lr=0.1, total_steps=13),
        lambda opt: lr_scheduler.LambdaLR(opt, lambda i: min(i / 5, 1.0)),
        lambda opt: lr_scheduler.CosineAnnealingLR(opt, T_max=12),
    ],
    ids=["one_cycle", "warm_up_from_zero", "cosine"],
)
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.filterwarnings("error")
def test_schedulers_drive_the_step(device, schedule, tensor_lr):
    lr = torch.tensor(0.05) if tensor_lr else 0.05
    opt, reference = with_reference(make_params(BF16, device), lr=lr)
    scheduler, lrs = schedule(opt), set()
    for seed in range(12):
        lrs.add(float(opt.get_lr()))
        reference.train([seed])
        scheduler.step()
    assert len(lrs) > 5
    reference.check()


def test_tensor_betas_are_read_at_every_step(device):
    betas = (torch.tensor(0.9), torch.tensor(0.99))
    opt, reference = with_reference(make_params(BF16, device), betas=betas)
    reference.train(range(2))
    opt.param_groups[0]["betas"][0].fill_(0.5)
    reference.train(range(2, 4))
    reference.check()


def test_get_lr_reads_the_first_group_and_set_lr_writes_all(device):
    a, b, _ = make_params(BF16, device)
    opt = adamw([{"params": [a], "lr": 0.5}, {"params": [b], "lr": 0.25}])
    assert opt.get_lr() == 0.5
    opt.set_lr(0.125)
    assert [group["lr"] for group in opt.param_groups] == [0.125, 0.125]


def test_set_lr_updates_a_tensor_lr_in_place(device):
    opt = adamw(make_params(BF16, device), lr=torch.tensor(0.5))
    lr = opt.param_groups[0]["lr"]
    opt.set_lr(0.25)
    assert opt.param_groups[0]["lr"] is lr
    assert lr.item() == opt.get_lr() == 0.25


def test_a_closure_runs_once_first_and_with_gradients_enabled(device, half):
    model, twin = make_model(half, device), make_model(half, device)
    opt, plain = adamw(model, loss_scale=8.0), adamw(twin, loss_scale=8.0)
    losses = []

    def closure():
        losses.append(model_loss(model))
        opt.backward(losses[-1])
        return losses[-1]

    with torch.no_grad():
        returned = opt.step(closure)
    plain.backward(model_loss(twin))
    assert plain.step() is None
    assert len(losses) == 1
    assert returned is losses[0]
    assert not differences(snapshot(opt), snapshot(plain))


def test_a_closure_that_raises_changes_nothing(device):
    opt = adamw(make_params(BF16, device))
    train(opt, [0])
    before = snapshot(opt)
    with pytest.raises(ZeroDivisionError):
        opt.step(lambda: 1 / 0)
    assert not differences(snapshot(opt), before)


def test_step_hooks_run_around_every_step_skipped_or_not(device):
    opt = adamw(make_params(BF16, device))
    calls = []
    handles = [
        opt.register_step_pre_hook(lambda opt, args, kwargs: calls.append("pre")),
        opt.register_step_post_hook(lambda opt, args, kwargs: calls.append(opt.report.skipped)),
    ]
    train(opt, range(2), overflow_at={1})
    for handle in handles:
        handle.remove()
    train(opt, [2])
    assert calls == ["pre", False, "pre", True]


def test_a_pre_hook_can_change_the_arguments_of_step(device):
    params = make_params(FP32, device, [(4,)])
    opt = adamw(params)
    opt.register_step_pre_hook(lambda opt, args, kwargs: (args, {"grad_multiplier": 0.25}))
    params[0].grad = torch.ones_like(params[0])
    opt.step()
    assert opt.report.grad_norm == 0.5


def test_zero_grad_drops_gradients_or_zeroes_them(device):
    params = mixed_params(device)
    opt = adamw(params)
    train(opt, [0])
    opt.zero_grad(set_to_none=False)
    assert not any(p.grad.any() for p in params)
    opt.zero_grad()
    assert all(p.grad is None for p in params)


def test_state_is_made_at_the_first_gradient_with_torchs_keys(device, dtype, offload):
    p, idle, _ = params = make_params(dtype, device)
    opt = adamw(params)
    assert not opt.state
    set_grads([p], 0)
    opt.step()
    assert idle not in opt.state

    moments = FP64 if dtype == FP64 else FP32
    expected = {"exp_avg": moments, "exp_avg_sq": moments}
    expected |= {FP16: {"master": FP32}, BF16: {"master_remainder": torch.int16}}.get(dtype, {})
    state = dict(opt.state[p])
    assert state.pop("step").shape == ()
    assert {key: value.dtype for key, value in state.items()} == expected
    home = torch.device("cpu") if offload else p.device
    assert all((value.shape, value.device) == (p.shape, home) for value in state.values())


def test_state_tensors_are_live_views(device, dtype):
    params = make_params(dtype, device)
    opt = adamw(params)
    train(opt, [0])
    held = dict(opt.state[params[1]])
    train(opt, [1, 2])
    assert held["step"].item() == 3
    assert all(torch.equal(held[key], value) for key, value in opt.state[params[1]].items())


@pytest.mark.parametrize("in_place", [True, False], ids=["in_place", "replaced"])
@pytest.mark.parametrize("key", ["step", "exp_avg", "exp_avg_sq"])
def test_an_edit_of_the_state_takes_effect_at_the_next_step(device, dtype, key, in_place):
    params = make_params(dtype, device)
    opt, reference = with_reference(params)
    reference.train(range(2))
    state, slot = opt.state[params[1]], reference.slots[params[1]]
    if in_place:
        state[key].fill_(7)
    else:
        state[key] = torch.full_like(state[key], 7)
    setattr(slot, key, 7 if key == "step" else wide(state[key]))
    reference.train(range(2, 4))
    reference.check()


@pytest.mark.parametrize(
    "forget",
    [
        lambda opt, p: opt.state.__delitem__(p),
        lambda opt, p: opt.state.clear(),
        lambda opt, p: opt.state[p].clear(),
        lambda opt, p: setattr(opt, "state", type(opt.state)(dict)),
    ],
    ids=["del", "clear", "clear_entry", "new_dict"],
)
def test_forgotten_state_starts_afresh_from_the_weight(device, dtype, forget):
    (p,) = make_params(dtype, device, [(77,)])
    opt, reference = with_reference([p])
    train(opt, range(3))
    forget(opt, p)
    reference.train(range(2))
    reference.check()


def test_a_moment_of_the_wrong_size_is_refused_by_name(device):
    params = make_params(BF16, device)
    opt = adamw(named(params))
    train(opt, [0])
    opt.state[params[2]]["exp_avg"] = torch.zeros(5, device=device)
    before = snapshot(opt)
    with pytest.raises(halfstep.Error, match=r"layer2\.weight"):
        opt.step()
    assert not differences(snapshot(opt), before)


def test_torchs_default_dtype_does_not_reach_the_state(device):
    expected, opt = adamw(mixed_params(device)), adamw(mixed_params(device))
    train(expected, [0])
    set_grads(params_of(opt), 0)
    torch.set_default_dtype(BF16)
    try:
        opt.step()
    finally:
        torch.set_default_dtype(FP32)
    assert not differences(snapshot(opt), snapshot(expected))


def test_a_first_step_under_inference_mode_does_not_spoil_later_ones(device):
    params = make_params(BF16, device)
    opt, reference = with_reference(params)
    set_grads(params, 0)
    with torch.inference_mode():
        reference.step_both()
    reference.train([1])
    reference.check()
    opt.refresh_masters()

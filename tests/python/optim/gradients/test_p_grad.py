"""Whatever a loop does to `p.grad` has the effect that it has in plain float32 torch."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import StepError
from helpers import BF16, FP16, FP32
from loops import MODES, Ours, Plain, assert_close, check_each_habit, clip, gradients

each_mode = pytest.mark.parametrize("mode", MODES)


def network(dtype=FP32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(FP16).to(dtype)


def loss_of(model, seed=0):
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(seed)).half()
    return model(x.to(next(model.parameters()).dtype)).float().square().mean()


def norm_of(model):
    return nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


def plain_norm(factor=1.0):
    model = network()
    (loss_of(model) * factor).backward()
    return norm_of(model)


@each_mode
def test_each_habit_has_its_effect(mode):
    check_each_habit(mode)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_gradient_that_is_true_as_it_is_stays_a_plain_tensor_with_no_hook(dtype):
    model = network(dtype)
    halfstep.AdamW(model, max_grad_norm=1.0).backward(loss_of(model))
    for p in model.parameters():
        assert type(p.grad) is torch.Tensor
        assert not (p._backward_hooks or p._post_accumulate_grad_hooks or vars(p))


def test_gradients_too_small_for_float16_are_read_edited_and_assigned_without_loss():
    p = nn.Parameter(torch.zeros(4, dtype=FP16))
    opt = halfstep.SGD([p], lr=2.0**30, loss_scale=2.0**28)
    opt.backward(p.float().sum() * 2.0**-30)
    assert (p.grad.dtype, p.grad.norm().item(), p.grad.tolist()) == (FP16, 2.0**-29, [2.0**-30] * 4)
    p.grad = p.grad * torch.tensor([1, 1, 0, 2], dtype=FP16)
    p.grad.data = p.grad.data / 2
    p.grad[0] += 2.0**-30
    opt.step()
    assert p.tolist() == [-1.5, -0.5, 0, -1]


@each_mode
def test_a_gradient_prints_copies_and_saves_as_its_true_values(mode):
    ours, plain = Ours(mode), Plain()
    for run in (ours, plain):
        run.backward(0)
    got, want = gradients(ours)[0], gradients(plain)[0]
    file = io.BytesIO()
    torch.save(got, file)
    file.seek(0)
    with torch.inference_mode():
        flat = got.reshape(-1).float()
    copies = [torch.load(file), copy.deepcopy(got), torch.tensor(got.numpy()), flat.view(3, 72)]
    assert_close(copies, [want] * 4, 0)
    assert repr(got) == repr(want)
    assert halfstep.ops.total_norm([got]).item() == pytest.approx(want.norm().item())
    with pytest.raises(ValueError, match="read-only"):
        got.numpy()[0] = 0


@pytest.mark.parametrize("mode", ["fp16", "sums", "deferred"])
def test_a_modules_zero_grad_frees_the_memory_at_once(mode):
    ours = Ours(mode)
    ours.backward(0)
    memory = weakref.ref(ours.model.layers[1].weight.grad.gradient.value)
    gc.disable()
    try:
        ours.model.zero_grad()
        assert memory() is None
    finally:
        gc.enable()


def test_after_the_step_a_gradient_is_unclipped_and_accumulates_across_a_change_of_scale():
    scale = halfstep.DynamicLossScale(init_scale=4, growth_interval=1)
    ours, plain = Ours("fp16", loss_scale=scale, max_grad_norm=0.01), Plain()
    for seed in range(3):
        for run in (ours, plain):
            run.backward(seed)
            run.opt.step()
        assert_close(gradients(ours), gradients(plain), 0)
    assert ours.opt.loss_scale == 32


def test_sums_that_the_step_has_used_up_cannot_be_read():
    ours = Ours("sums")
    ours.backward(0)
    ours.opt.step()
    with pytest.raises(StepError, match="used up"):
        clip(ours)


def test_a_clip_by_a_non_finite_norm_skips_the_step_and_names_the_gradient():
    for value in (float("inf"), float("nan")):
        model = network(FP16)
        opt = halfstep.AdamW(model, loss_scale=halfstep.DynamicLossScale(init_scale=8))
        opt.backward(loss_of(model) + model[2].bias.float().sum() * value)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        assert [bad.name for bad in opt.report.non_finite] == ["2.bias"]
        assert (opt.report.skipped, opt.loss_scale) == (True, 4)


@each_mode
def test_the_report_has_the_norm_from_before_the_loops_own_clip(mode):
    ours = Ours(mode)
    ours.backward(0)
    norm = clip(ours)[0].item()
    ours.opt.step()
    report = ours.opt.report
    assert (report.grad_norm, report.clip_coef) == pytest.approx((norm, 0.25 / norm), rel=1e-5)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_the_spike_guard_sees_through_the_loops_own_clip(dtype):
    model = network(dtype)
    guard = halfstep.SpikeGuard(armed_after=4)
    opt = halfstep.SGD(model, lr=0, skip_spikes=guard, loss_scale=2 if dtype == FP16 else None)
    skipped = []
    for seed, size in enumerate([1, 1, 1, 1, 1, 1000, 1]):
        opt.backward(loss_of(model, seed) * size)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        opt.step()
        model.zero_grad()
        skipped.append(opt.report.reason)
    assert skipped == [None] * 5 + ["spike", None]


# Losses that do and do not carry the scale.


@pytest.mark.parametrize("how", ["after", "before", "in one sum", "from ones"])
def test_a_loss_that_skips_the_scale_is_refused_until_it_is_cleared(how):
    model = network(FP16)
    opt = halfstep.SGD(model, loss_scale=256)
    before = copy.deepcopy(model.state_dict())
    if how == "before":
        loss_of(model).backward()
    (opt.scale_loss(loss_of(model)) + (loss_of(model) if how == "in one sum" else 0)).backward()
    if how == "after":
        loss_of(model).backward()
    if how == "from ones":
        with torch.no_grad():
            opt.scale_loss(loss_of(model))
        loss_of(model).expand(3).backward(torch.ones(3))
    with pytest.raises(StepError, match="did not go through the loss scale"):
        opt.step()
    assert_close(model.state_dict().values(), before.values(), 0)
    model.zero_grad(set_to_none=False)
    (opt.scale_loss(loss_of(model)) / 2).backward()
    opt.step()
    assert opt.report.grad_norm == pytest.approx(plain_norm(0.5), rel=1e-2)


def test_a_backward_in_two_stages_carries_the_scale_through_both():
    model = network(FP16)
    opt = halfstep.SGD(model, loss_scale=256)
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).half()
    hidden = model[:2](x)
    cut = hidden.detach().requires_grad_()
    opt.backward(model[2](cut).float().square().mean())
    hidden.backward(cut.grad)
    assert norm_of(model) == pytest.approx(plain_norm(), rel=1e-2)
    opt.step()
    assert opt.report.grad_norm == pytest.approx(plain_norm(), rel=1e-2)


def test_a_gans_two_optimizers_each_keep_their_own_scale():
    norms = []
    for dtype in (FP16, FP32):
        model = network(dtype)
        opts = [
            halfstep.SGD(model[i], lr=0.1, loss_scale=8 << i if dtype == FP16 else None)
            for i in (0, 2)
        ]
        for seed, opt in enumerate(opts * 2):
            opt.zero_grad()
            opt.backward(loss_of(model, seed))
            opt.step()
            norms.append(opt.report.grad_norm)
    assert norms[:4] == pytest.approx(norms[4:], rel=1e-2)


@pytest.mark.parametrize("mode", ["fp16", "fp16 sums"])
def test_results_of_autograd_grad_stay_scaled_when_assigned_or_added(mode):
    ours, plain = Ours(mode), Plain()
    params = list(ours.model.parameters())
    for seed in range(3):
        if seed == 1:
            ours.backward(seed)
        else:
            found = torch.autograd.grad(ours.opt.scale_loss(ours.model(2 * seed)), params)
            for p, gradient in zip(params, found, strict=True):
                p.grad = gradient if p.grad is None else p.grad.add_(gradient)
        plain.backward(seed)
    for run in (ours, plain):
        run.opt.step()
    assert_close(ours.weights(), plain.weights())


ADDITIONS = {
    "+=": lambda p, g: p.grad.add_(g),
    "+": lambda p, g: setattr(p, "grad", p.grad + g),
    "alpha": lambda p, g: p.grad.add_(g, alpha=2).sub_(g),
    "foreach": lambda p, g: torch._foreach_add_([p.grad], [g]),
}


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("how", ADDITIONS)
def test_results_of_autograd_grad_are_added_in_their_own_units(how, scaled):
    ours, plain = Ours("fp16"), Plain()
    params = list(ours.model.parameters())
    ours.backward(0)
    loss = ours.opt.scale_loss(ours.model(2)) if scaled else ours.model(2)
    for p, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
        ADDITIONS[how](p, gradient)
    for seed in range(2):
        plain.backward(seed)
    assert_close(gradients(ours), gradients(plain), 0)


@pytest.mark.parametrize("batches", [1, 2])
def test_a_clip_of_gradients_from_autograd_grad_alone_is_right_or_refused(batches):
    ours, plain = Ours("fp16"), Plain()
    params = list(ours.model.parameters())
    for seed in range(batches):
        found = torch.autograd.grad(ours.opt.scale_loss(ours.model(2 * seed)), params)
        for p, gradient in zip(params, found, strict=True):
            p.grad = gradient if p.grad is None else p.grad.add_(gradient)
        plain.backward(seed)
    for run in (ours, plain):
        clip(run)
    if batches == 1:
        with pytest.raises(StepError, match="edited while it carried the loss scale"):
            ours.opt.step()
    else:
        for run in (ours, plain):
            run.opt.step()
    assert_close(ours.weights(), plain.weights())


@pytest.mark.parametrize("set_to_none", [False, True])
def test_another_optimizer_refuses_gradients_with_this_ones_scale_until_they_are_cleared(
    set_to_none,
):
    model, plain = network(), network()
    ours, other = halfstep.SGD(model[0], loss_scale=64), torch.optim.SGD(model[2].parameters())
    ours.backward(loss_of(model))
    with pytest.raises(StepError, match="another optimizer's loss scale"):
        other.step()
    other.zero_grad(set_to_none)
    for network_, opt in ((model, other), (plain, torch.optim.SGD(plain[2].parameters()))):
        loss_of(network_).backward()
        opt.step()
    assert_close(model.parameters(), [p.detach() for p in plain.parameters()], 0)


def test_an_optimizer_with_sums_refuses_gradients_with_anothers_scale():
    model = network(BF16)
    other = halfstep.SGD(model[2], accumulate_in_fp32=True)
    ours = halfstep.SGD(model[0], loss_scale=64)
    ours.backward(loss_of(model))
    with pytest.raises(StepError, match="another optimizer's loss scale"):
        other.step()


@pytest.mark.parametrize("assigns", [False, True])
def test_a_clamp_does_not_hide_an_overflow(assigns):
    p = nn.Parameter(torch.zeros(3, dtype=FP16))
    opt = halfstep.SGD([p], lr=1)
    while not p.any():
        opt.zero_grad()
        opt.backward(p.float().sum() * 2)
        if assigns:
            p.grad = p.grad.clamp(-5, 5)
        else:
            nn.utils.clip_grad_value_([p], 5)
        opt.step()
    assert (p.tolist(), opt.loss_scale) == ([-2] * 3, 2**14)


def test_what_is_computed_from_a_gradient_works_as_any_tensor():
    results = []
    for run in (Ours("fp16"), Plain()):
        run.backward(0)
        run.model.share_memory()
        p = run.model.layers[0].weight
        average, picked = torch.ones_like(p), torch.zeros_like(p)
        average.lerp_(p.grad, 0.5)
        picked[p > 0] = p.grad[p > 0]
        column = p.grad.clone().mul_(2).unsqueeze_(0).transpose_(1, 2)
        p.data = (p.data - p.grad.clone().div_(4)).view(-1).view_as(p)
        results.append([average, picked, column, p.detach()])
    assert type(results[0][-1]) is torch.Tensor
    assert_close(*results, 0)


@pytest.mark.parametrize("mode", ["fp16", "sums"])
@pytest.mark.parametrize("alive", [False, True])
def test_a_model_converts_with_gradients_left_from_the_last_step(mode, alive):
    ours, plain = Ours(mode), Plain()
    for run in (ours, plain):
        run.backward(0)
        run.opt.step()
    if not alive:
        del ours.opt
    ours.model.float()
    assert {p.dtype for p in ours.model.parameters()} == {FP32}
    assert_close(gradients(ours), gradients(plain) if mode == "fp16" else [], 0)
    assert all(gradient.dtype == FP32 for gradient in gradients(ours))


def test_a_backward_pass_leaves_no_cycle_that_holds_its_callers_variables():
    model = network(FP16)
    opt = halfstep.SGD(model)

    def iteration():
        loss = loss_of(model)
        opt.backward(loss)
        return weakref.ref(loss)

    iteration()
    gc.disable()
    try:
        assert iteration()() is None
    finally:
        gc.enable()


def test_a_plain_tensor_that_takes_a_gradients_place_is_unscaled():
    p = nn.Parameter(torch.zeros(3, dtype=FP16))
    opt = halfstep.SGD([p], lr=1, loss_scale=2**14)
    opt.backward(p.sum())
    p.grad = torch.full_like(p, 8)
    opt.step()
    assert p.tolist() == [-8] * 3


@pytest.mark.parametrize("compiled", [False, True])
def test_float16_autocast_turns_the_automatic_scale_on_and_resumes_with_it(compiled, tmp_path):
    def step(model, opt):
        def tiny_loss():
            with torch.autocast("cpu", FP16):
                return loss_of(model) * 1e-7

        opt.backward((torch.compile(tiny_loss, backend="aot_eager") if compiled else tiny_loss)())
        opt.step()
        opt.zero_grad()
        assert opt.report.grad_norm == pytest.approx(plain_norm(1e-7), rel=2e-2)

    model = network()
    opt = halfstep.SGD(model, lr=0)
    step(model, opt)
    saved = opt.state_dict()
    saved["param_groups"][0]["halfstep"]["loss_scale"]["scale"] = 2.0**20
    opt.load_state_dict(saved)
    halfstep.save(tmp_path, opt, model)
    for load in (
        lambda new: new.load_state_dict(saved),
        lambda new: halfstep.load(tmp_path, new, model),
    ):
        resumed = halfstep.SGD(model, lr=0)
        load(resumed)
        step(model, resumed)
        assert resumed.report.loss_scale == 2.0**20


def test_bfloat16_autocast_needs_no_scale():
    model = network()
    opt = halfstep.SGD(model)
    with torch.autocast("cpu", BF16):
        opt.backward(loss_of(model))
    assert (opt.loss_scale, type(model[0].bias.grad)) == (1, torch.Tensor)


def test_under_a_grad_scaler_the_sums_stay_scaled_until_it_unscales_them():
    ours, plain = Ours("sums"), Plain()
    scaler = torch.amp.GradScaler("cpu", init_scale=32)
    for seed in range(2):
        scaler.scale(ours.model(2 * seed)).backward()
        plain.backward(seed)
    assert_close(gradients(ours), [32 * gradient for gradient in gradients(plain)], 0)
    scaler.unscale_(ours.opt)
    assert_close(clip(ours), clip(plain))
    scaler.step(ours.opt)
    plain.opt.step()
    assert_close(ours.weights(), plain.weights())


# With the rest of torch.


@pytest.mark.parametrize(
    "options", [{"loss_scale": 64}, {"loss_scale": 64, "accumulate_in_fp32": True}]
)
@pytest.mark.parametrize("how", ["reentrant", "checkpoint", "compiled", "compiled step"])
def test_checkpointed_and_compiled_loops_clip_rightly(how, options):
    def iteration(model, run, opt):
        for seed in range(2):
            x = torch.randn(6, 8, generator=torch.Generator().manual_seed(seed)).half()
            x = x.to(model[0].bias.dtype).requires_grad_()
            opt.backward(run(x[seed:]).float().square().mean())
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        opt.step()
        model.zero_grad()
        return norm

    def checkpointed(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=how == "reentrant")
        return x

    torch.compiler.reset()
    model, plain = network(FP16), network()
    opt, reference = halfstep.SGD(model, lr=10, **options), halfstep.SGD(plain, lr=10)
    run = torch.compile(model, backend="aot_eager") if "compiled" in how else checkpointed
    loop = torch.compile(iteration, backend="aot_eager") if how == "compiled step" else iteration
    for _ in range(2):
        assert_close([loop(model, run, opt)], [iteration(plain, plain, reference)], 1e-2)
    assert_close(
        map(opt.master, model.parameters()), [p.detach() for p in plain.parameters()], 1e-3
    )


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
@pytest.mark.parametrize("options", [{}, {"accumulate_in_fp32": True}])
def test_with_create_graph_a_penalty_on_p_grad_is_differentiated(options):
    models = network(FP16), network()
    opts = halfstep.SGD(models[0], loss_scale=16, **options), halfstep.SGD(models[1])
    for model, opt in zip(models, opts, strict=True):
        for seed in range(2):
            opt.backward(loss_of(model, seed), create_graph=True)
        penalty = sum(p.grad.square().sum() for p in model.parameters())
        model.zero_grad()
        opt.backward(penalty)
    assert_close(*([p.grad for p in model.parameters()] for model in models), 1e-2)


@each_mode
def test_a_backward_that_fails_halfway_is_dropped_by_the_modules_zero_grad(mode):
    def fail(_):
        raise torch.OutOfMemoryError

    ours, plain = Ours(mode), Plain()
    ours.backward(0)
    handle = ours.model.layers[0].bias.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        ours.backward(1)
    handle.remove()
    ours.model.zero_grad()
    for run in (ours, plain):
        run.backward(2)
        clip(run)
        run.opt.step()
    assert_close(ours.weights(), plain.weights())


@pytest.mark.parametrize("mode", ["sums", "deferred", "spikes"])
def test_hooks_survive_torch_swapping_the_parameters(mode):
    ours, plain = Ours(mode), Plain()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ours.model.load_state_dict(copy.deepcopy(ours.model.state_dict()))
        ours.model.cpu()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    for seed in range(2):
        ours.model(2 * seed).backward()
        plain.backward(seed)
    assert type(ours.model.layers[1].weight.grad) is not torch.Tensor
    for run in (ours, plain):
        clip(run)
        run.opt.step()
    assert_close(ours.weights(), plain.weights())


@each_mode
def test_a_plain_optimizer_can_take_over_while_halfsteps_still_exists(mode):
    ours, plain = Ours(mode), Plain()
    for run in (ours, plain):
        run.backward(0)
        torch.optim.SGD(run.model.parameters(), lr=0.5).step()
    assert_close(ours.model.parameters(), plain.weights(), 0)

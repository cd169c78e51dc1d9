"""Accelerate."""

import pytest
import torch
import training
from accelerate.state import AcceleratorState, GradientState
from training import LIMIT, MICRO_BATCHES, SAVED_STEP, assert_same, by_hand, make_model

import halfstep
from halfstep.integrations import Accelerator
from ranks import HAS_GPU, on_ranks


@pytest.fixture(autouse=True)
def fresh_state():
    """All accelerators of a process share it."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def run(case, folder, resume=False):
    accelerator = Accelerator(cpu=not HAS_GPU, gradient_accumulation_steps=MICRO_BATCHES)
    if case.scaler:
        accelerator.scaler = training.make_scaler()  # Only a GPU gets one from "fp16".
    plain = make_model(case.dtype, seed=int(resume))
    opt = case.optimizer(plain)
    scheduler = training.make_scheduler(opt, calls_a_step=training.world())
    model, opt, scheduler = accelerator.prepare(plain, opt, scheduler)
    assert (model is plain) == (training.world() == 1 or bool(case.zero))
    if resume:
        accelerator.load_state(folder)
    norms, skips = [], []
    for batch in training.my_batches()[SAVED_STEP * MICRO_BATCHES if resume else 0 :]:
        with accelerator.accumulate(model):
            accelerator.backward(training.loss_of(model, batch))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), LIMIT).item())
            opt.step()
            scheduler.step()
            opt.zero_grad()
        if accelerator.sync_gradients:
            skips.append(accelerator.optimizer_step_was_skipped)
            if not resume and len(norms) == SAVED_STEP:
                accelerator.save_state(folder)
    assert [step for step, skip in enumerate(skips) if skip] == [training.BAD_STEP] * (not resume)
    accelerator.wait_for_everyone()
    scheduled = scheduler.scheduler.last_epoch / training.world()
    return training.outcome(plain, opt.optimizer, norms, scheduled, accelerator.scaler)


def check(case, folder):
    expected = by_hand(case)
    assert_same(run(case, folder), expected)
    assert_same(run(case, folder, resume=True), expected, SAVED_STEP)


@training.alone
def test_trains_skips_and_resumes_as_a_loop_by_hand(case, tmp_path):
    check(case, tmp_path)


@training.together
@on_ranks(2)
def test_two_ranks_train_skip_and_resume_as_a_loop_by_hand(case, tmp_path):
    training.pose_as_torchrun()
    check(case, tmp_path)


@on_ranks(2)
def test_zero_is_refused_where_ddp_is_in_the_way_or_needed():
    training.pose_as_torchrun()
    accelerator, model = Accelerator(cpu=not HAS_GPU), make_model()
    accelerator.prepare(model)
    with pytest.raises(halfstep.ArgumentError, match="one call of prepare"):
        accelerator.prepare(halfstep.AdamW(model, zero=1))
    model = make_model()
    both = halfstep.AdamW(model.transformer, zero=1), torch.optim.SGD(model.lm_head.parameters())
    with pytest.raises(halfstep.ArgumentError, match=r"nothing would average 'lm_head\.weight'"):
        accelerator.prepare(model, *both)


def test_the_run_log_gets_each_steps_unscaled_loss(tmp_path):
    accelerator = Accelerator(cpu=not HAS_GPU, gradient_accumulation_steps=MICRO_BATCHES)
    model, log = make_model("float16"), tmp_path / "run.jsonl"
    model, opt = accelerator.prepare(model, halfstep.SGD(model, 0, loss_scale=64, log_path=log))
    for batch in [*training.my_batches()[:MICRO_BATCHES]] * 2:
        with accelerator.accumulate(model):
            accelerator.backward(training.loss_of(model, batch))
            opt.step()
            opt.zero_grad()
    opt.flush_log()
    loss = training.first_loss("float16")
    assert training.logged_losses(log) == pytest.approx({1: loss, 2: loss}, rel=1e-4)


def prepared(dtype, **keywords):
    accelerator, model = Accelerator(cpu=not HAS_GPU), make_model(dtype)
    model, opt = accelerator.prepare(model, halfstep.SGD(model, **keywords))
    accelerator.backward(training.loss_of(model, training.my_batches()[0]))
    return accelerator, model, opt


@pytest.mark.parametrize("order", [1, 2, float("inf")])
def test_a_clip_holds_for_one_step(order):
    accelerator, model, opt = prepared("bfloat16", norm_type=order)
    exact = torch.cat([param.grad.double().flatten() for param in model.parameters()]).norm(order)
    norm = accelerator.clip_grad_norm_(model.parameters(), 0.01, order)
    assert norm.item() == pytest.approx(exact.item(), rel=1e-7)
    opt.step()
    assert opt.report.clip_coef == pytest.approx(0.01 / (exact.item() + 1e-6))
    opt.zero_grad()
    accelerator.backward(training.loss_of(model, training.my_batches()[0]))
    opt.step()
    assert opt.report.clip_coef == 1


@pytest.mark.parametrize(("then", "length"), [("divide", 0.025), ("clip", 0.1), ("drop", 10)])
def test_what_follows_a_clip_has_torchs_effect(then, length):
    accelerator, model = Accelerator(cpu=not HAS_GPU), torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, opt = accelerator.prepare(model, halfstep.SGD(model, lr=1.0))
    batch = torch.full((1, 4), 5.0, device=accelerator.device)
    accelerator.backward(model(batch).sum())
    accelerator.clip_grad_norm_(model.parameters(), 0.1)
    if then == "divide":
        model.weight.grad.data.div_(4)
    elif then == "clip":
        accelerator.clip_grad_norm_(model.parameters(), 5.0)
    else:
        opt.zero_grad()
        accelerator.backward(model(batch).sum())
    opt.step()
    assert model.weight.norm().item() == pytest.approx(length, rel=1e-5)


def test_the_norm_is_true_after_a_grad_scaler_has_unscaled():
    accelerator, model = Accelerator(cpu=not HAS_GPU), make_model("float32")
    accelerator.scaler = training.make_scaler()
    model, opt = accelerator.prepare(model, halfstep.SGD(model))
    accelerator.backward(training.loss_of(model, training.my_batches()[0]))
    accelerator.scaler.unscale_(opt.optimizer)
    exact = torch.cat([param.grad.double().flatten() for param in model.parameters()]).norm().item()
    assert accelerator.clip_grad_norm_(model.parameters(), LIMIT).item() == pytest.approx(exact)
    opt.step()
    assert opt.report.grad_norm == pytest.approx(exact)


def test_a_torch_optimizer_beside_halfsteps_is_clipped_as_ever():
    accelerator, model = Accelerator(cpu=not HAS_GPU), make_model("float32")
    both = halfstep.SGD(model.transformer), torch.optim.SGD(model.lm_head.parameters())
    accelerator.prepare(model, *both)
    accelerator.backward(training.loss_of(model, training.my_batches()[0]))
    accelerator.clip_grad_norm_(model.lm_head.parameters(), 0.01)
    assert model.lm_head.weight.grad.norm().item() == pytest.approx(0.01, rel=1e-4)
    with pytest.raises(halfstep.ArgumentError, match="none of another"):
        accelerator.clip_grad_norm_(model.parameters(), 0.01)


def test_what_would_be_wrong_is_refused():
    accelerator, model, opt = prepared("float16", max_grad_norm=2.0)
    params = list(model.parameters())
    for call, message in [
        (lambda: accelerator.clip_grad_norm_(params, 1.0), "set only one"),
        (lambda: accelerator.clip_grad_norm_(params[1:], 2.0), "all parameters of one"),
        (lambda: accelerator.clip_grad_norm_(params, 2.0, norm_type=1), "norm_type=1"),
        (lambda: accelerator.prepare(torch.optim.SGD(make_model().parameters())), "only one"),
    ]:
        with pytest.raises(halfstep.ArgumentError, match=message):
            call()
    assert opt.max_grad_norm == 2


def test_clipping_by_value_acts_on_unscaled_gradients():
    accelerator, model, opt = prepared("float16", loss_scale=1024)
    true = torch.cat([param.grad.double().flatten() for param in model.parameters()])
    assert true.abs().max() > 0.01 > true.abs().median()
    accelerator.unscale_gradients()
    accelerator.clip_grad_value_(model.parameters(), 0.01)
    opt.step()
    assert opt.report.grad_norm == pytest.approx(true.clamp(-0.01, 0.01).norm().item())

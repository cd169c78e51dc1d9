"""Lightning."""

import math

import lightning
import pytest
import torch
import training
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.tuner import Tuner
from training import LIMIT, MICRO_BATCHES, SAVED_STEP, STEPS, Case, assert_same, by_hand

import halfstep
from halfstep.integrations import LightningCallback
from ranks import on_ranks


class Module(lightning.LightningModule):
    def __init__(self, case, seed=0, width=48, **keywords):
        super().__init__()
        self.case, self.keywords, self.norms = case, keywords, []
        self.model = training.make_model("float32", seed, width)

    def training_step(self, batch, index):
        return training.loss_of(self.model, batch)

    def configure_optimizers(self):
        opt = self.case.optimizer(self, **self.keywords)
        return [opt], [{"scheduler": training.make_scheduler(opt), "interval": "step"}]

    def train_dataloader(self):
        # An epoch ends at the checkpoint, since Lightning does not resume within one.
        epochs = training.my_batches().split(SAVED_STEP * MICRO_BATCHES)
        return torch.utils.data.DataLoader(epochs[self.current_epoch], batch_size=None)

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % MICRO_BATCHES == 0:
            self.norms.append(self.trainer.callback_metrics["grad_norm"].item())


class Manual(Module):
    automatic_optimization = False

    def training_step(self, batch, index):
        opt, syncs = self.optimizers(), (index + 1) % MICRO_BATCHES == 0
        if index == 0:  # A pass that must leave no trace.
            self.manual_backward(training.loss_of(self.model, batch))
            opt.zero_grad()
        self.manual_backward(training.loss_of(self.model, batch) / MICRO_BATCHES)
        if syncs:
            self.clip_gradients(opt, LIMIT)
            opt.step()
            opt.zero_grad()
            if not opt.report.skipped:
                self.lr_schedulers().step()


def make_trainer(module, callbacks=(), **settings):
    plugins = [LightningEnvironment()]
    if module.case.scaler:  # Only a GPU gets one from "16-mixed".
        plugins.append(MixedPrecision("16-mixed", training.DEVICE, training.make_scaler()))
    else:
        settings["precision"] = {"float16": "16-true", "bfloat16": "bf16-true"}[module.case.dtype]
    if module.automatic_optimization:
        settings = {"gradient_clip_val": LIMIT, "accumulate_grad_batches": MICRO_BATCHES} | settings
    return lightning.Trainer(
        accelerator=training.DEVICE,
        devices=training.local_world(),
        num_nodes=training.world() // training.local_world(),
        strategy="ddp" if training.world() > 1 else "auto",
        plugins=plugins,
        callbacks=[LightningCallback(), *callbacks],
        max_epochs=STEPS // SAVED_STEP,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )


def fit(module, trainer=None, resume=None):
    trainer = trainer or make_trainer(module)
    trainer.fit(module, ckpt_path=resume, weights_only=True)
    scheduled = trainer.lr_scheduler_configs[0].scheduler.last_epoch
    scaler = None if module.case.own_scale else getattr(trainer.precision_plugin, "scaler", None)
    return training.outcome(module, trainer.optimizers[0], module.norms, scheduled, scaler)


def check(case, folder):
    expected, module = by_hand(case, autocast=case.scaler), Module(case)
    trainer = make_trainer(module, [ModelCheckpoint(folder, "{step}", save_top_k=-1)])
    assert_same(fit(module, trainer), expected)
    resumed = fit(Module(case, seed=1), resume=folder / f"step={SAVED_STEP}.ckpt")
    assert_same(resumed, expected, SAVED_STEP)
    # One that is saved after the fit is whole too.
    trainer.save_checkpoint(folder / "end.ckpt")
    (saved,) = torch.load(folder / "end.ckpt")["optimizer_states"]
    training.assert_equal(list(saved["state"].values()), expected.states)


@training.alone
def test_trains_skips_and_resumes_as_a_loop_by_hand(case, tmp_path):
    check(case, tmp_path)


@training.together
@on_ranks(2)
def test_two_ranks_train_skip_and_resume_as_a_loop_by_hand(case, tmp_path):
    training.pose_as_torchrun()
    check(case, tmp_path)


@training.needs_gpu
@pytest.mark.parametrize("offload", [False, True])
def test_a_resume_takes_no_more_gpu_memory_than_training(offload, tmp_path):
    def train(resume=None):
        module = Module(Case(), width=training.WIDE, offload=offload)
        trainer = make_trainer(module, [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)])
        trainer.fit(module, ckpt_path=resume, weights_only=True)

    peak = training.gpu_peak_of(train)
    assert training.gpu_peak_of(lambda: train(tmp_path / f"step={SAVED_STEP}.ckpt")) < 1.05 * peak


def test_the_logs_get_the_loss_the_scale_and_the_skips(tmp_path):
    class Watches(Module):
        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % MICRO_BATCHES == 0:
                logged = self.trainer.callback_metrics
                self.norms.append((logged["loss_scale"].item(), logged["skipped_steps"].item()))

    module = Watches(Case("float16"), log_path=tmp_path / "run.jsonl")
    trainer = make_trainer(module, [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)])
    expected = [(1024, 0), (1024, 1), (512, 1), (512, 1), (1024, 1), (1024, 1)]
    assert fit(module, trainer).norms == expected
    resumed = fit(Watches(Case("float16")), resume=tmp_path / f"step={SAVED_STEP}.ckpt")
    assert resumed.norms == expected[SAVED_STEP:]
    trainer.optimizers[0].flush_log()
    losses = training.logged_losses(tmp_path / "run.jsonl")
    assert losses[1] == pytest.approx(training.first_loss("float16"), rel=1e-4)
    assert [math.isfinite(loss) for loss in losses.values()] == [n != 1 for n in range(STEPS)]


def check_tuner(case, folder):
    class Tuned(Module):
        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % MICRO_BATCHES == 0:
                self.norms.append((report := self.optimizers().report).grad_norm)
                assert report.skipped or report.clip_coef == pytest.approx(
                    LIMIT / report.grad_norm, rel=1e-5
                )

    expected, module = by_hand(case), Tuned(case)
    trainer = make_trainer(module, default_root_dir=folder)
    Tuner(trainer).lr_find(module, num_training=1, update_attr=False, early_stop_threshold=None)
    assert module.norms == pytest.approx(expected.norms[:1], rel=1e-7)
    module.norms.clear()
    assert_same(fit(module, trainer), expected)


def test_a_tuner_scales_and_clips_and_leaves_no_trace(tmp_path):
    check_tuner(Case("float16"), tmp_path)


@on_ranks(2)
def test_a_tuner_works_under_zero(tmp_path):
    training.pose_as_torchrun()
    check_tuner(Case("float16", zero=2), tmp_path)


def test_manual_optimization():
    case = Case("float16", sums=True)
    assert_same(fit(Manual(case)), by_hand(case))


@on_ranks(2)
def test_manual_optimization_under_zero():
    training.pose_as_torchrun()
    case = Case("float16", zero=2)
    assert_same(fit(Manual(case)), by_hand(case))


def test_a_modules_own_backward_scales_once_or_is_told_to():
    class Scales(Module):
        def backward(self, loss):
            self.optimizers().backward(loss)

    class Forgets(Module):
        def backward(self, loss):
            loss.backward()

    case = Case("float16")
    assert_same(fit(Scales(case)), by_hand(case))
    with pytest.raises(halfstep.StepError, match="backward"):
        fit(Forgets(case))


def test_a_step_may_have_no_loss():
    class Idle(Module):
        def training_step(self, batch, index):
            return None if self.global_step == 1 else super().training_step(batch, index)

    norms = fit(Idle(Case("float16"))).norms
    assert [norm > 0 for norm in norms] == [step != 1 for step in range(STEPS)]


def test_a_trainer_fits_again_after_an_error():
    case = Case("float16")
    trainer = make_trainer(Module(case))

    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Stops(Module):
        def on_train_start(self):
            raise KeyError("stop")

    with pytest.raises(halfstep.ArgumentError, match="no optimizer of halfstep's"):
        trainer.fit(Plain(case))
    with pytest.raises(KeyError, match="stop"):
        trainer.fit(Stops(case))
    assert_same(fit(Module(case), trainer), by_hand(case))


def test_clipping_by_value_acts_on_unscaled_gradients():
    def first_norm(**keywords):
        module = Module(Case("float16"))
        module.configure_optimizers = lambda: halfstep.SGD(module, **keywords)
        settings = {"gradient_clip_algorithm": "value", "gradient_clip_val": 1e-3, "max_steps": 1}
        make_trainer(module, **settings).fit(module)
        return module.norms[0]

    elements = sum(param.numel() for param in training.make_model().parameters())
    unscaled = first_norm(loss_scale=None)
    assert unscaled <= 1e-3 * elements**0.5
    assert first_norm(loss_scale=1024) == pytest.approx(unscaled, rel=0.01)


def test_what_would_be_wrong_is_refused():
    with pytest.raises(halfstep.ArgumentError, match=r"gradient_clip_val is 0\.25, and .* 2\.0"):
        fit(Module(Case(), max_grad_norm=2.0))
    module = Module(Case("float16"))
    with pytest.raises(halfstep.ArgumentError, match="two LightningCallbacks"):
        fit(module, make_trainer(module, [LightningCallback()]))


def test_a_schedule_free_optimizer_is_switched_for_validation_and_at_the_end():
    modes = []

    class Switched(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            self.validation_step(batch)
            return self.layer(batch).square().mean()

        def validation_step(self, batch):
            modes.append(self.trainer.optimizers[0].param_groups[0]["train_mode"])

        def configure_optimizers(self):
            return halfstep.ScheduleFreeAdamW(self)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        check_val_every_n_epoch=2,
        callbacks=[LightningCallback()],
        **quiet,
    )
    batches = torch.utils.data.DataLoader(torch.ones(1, 2))
    trainer.fit(Switched(), batches, batches)
    assert modes == [False, True, True, False, True]
    assert not trainer.optimizers[0].param_groups[0]["train_mode"]

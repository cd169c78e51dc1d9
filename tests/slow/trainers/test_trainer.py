"""Hugging Face's Trainer."""

import pytest
import torch
import torch.distributed as dist
import training
import transformers
from training import LIMIT, LR, SAVED_STEP, STEPS, Case, assert_same, by_hand, make_model

import halfstep
from halfstep.integrations import Trainer
from ranks import HAS_GPU, on_ranks


def make_trainer(folder, model, kind=Trainer, settings=(), **keywords):
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": training.ROWS,
        "gradient_accumulation_steps": training.MICRO_BATCHES,
        "train_sampling_strategy": "sequential",
        "learning_rate": LR,
        "max_grad_norm": LIMIT,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": not HAS_GPU,
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = transformers.Seq2SeqTrainingArguments(str(folder), **defaults | dict(settings))
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Or Trainer would use DataParallel.
    tokens = training.tokens().flatten(0, 3)
    labels = tokens.clone()
    labels[:, 0] = -100  # Nothing predicts the first, yet Trainer would count it in the mean.
    rows = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]
    return kind(model, arguments, train_dataset=rows, **keywords)


def finish(trainer, resume=None):
    trainer.train(resume)
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    norms = [log["grad_norm"] for log in logs][SAVED_STEP if resume else 0 :]
    opt, scheduled = trainer.optimizer.optimizer, trainer.lr_scheduler.last_epoch
    return training.outcome(trainer.model, opt, norms, scheduled, trainer.accelerator.scaler)


def run(case, folder, resume=None):
    model = make_model(case.dtype, seed=1 if resume else 0)
    choice = {
        "AdamW": {},
        "SGD": {"optimizer_cls_and_kwargs": (halfstep.SGD, {"lr": LR})},
        "wrap": {"optimizers": (case.plain_optimizer(model), None)},
    }[case.rule]
    keywords = case.keywords()
    if case.scaler and not case.own_scale:
        keywords["loss_scale"] = None
    saving = {} if resume else {"save_strategy": "steps", "save_steps": SAVED_STEP}
    trainer = make_trainer(folder, model, settings=saving, halfstep=keywords, **choice)
    if case.scaler:
        trainer.accelerator.scaler = training.make_scaler()  # Only a GPU gets one from fp16=True.
    got = finish(trainer, resume)
    is_ddp = isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert is_ddp == (training.world() > 1 and not case.zero)
    assert isinstance(trainer.optimizer.optimizer, halfstep.Wrapped) == (case.rule == "wrap")
    return got


def check(case, folder):
    expected = by_hand(case)
    assert_same(run(case, folder), expected)
    if dist.is_initialized():
        dist.barrier()
    assert_same(run(case, folder, f"{folder}/checkpoint-{SAVED_STEP}"), expected, SAVED_STEP)


@training.alone
def test_trains_skips_and_resumes_as_a_loop_by_hand(case, tmp_path):
    check(case, tmp_path)


@training.together
@on_ranks(2)
def test_two_ranks_train_skip_and_resume_as_a_loop_by_hand(case, tmp_path):
    training.pose_as_torchrun()
    check(case, tmp_path)


@pytest.mark.parametrize("case", [Case(), Case(zero=1)], ids=str)
@on_ranks(2)
def test_ranks_still_average_after_an_evaluation(case, tmp_path):
    training.pose_as_torchrun()
    trainer = make_trainer(tmp_path, make_model(), halfstep=case.keywords())
    trainer.evaluate(trainer.train_dataset[:4])
    assert_same(finish(trainer), by_hand(case))


@training.needs_gpu
@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2)  # Alone, the stock Trainer loads on the host too.
def test_a_resume_takes_no_more_gpu_memory_than_training(offload, tmp_path):
    training.pose_as_torchrun()

    def train(resume=None):
        model = make_model(width=training.WIDE)
        saving = {"save_strategy": "steps", "save_steps": SAVED_STEP}
        make_trainer(tmp_path, model, settings=saving, halfstep={"offload": offload}).train(resume)

    peak = training.gpu_peak_of(train)
    dist.barrier()
    assert training.gpu_peak_of(lambda: train(f"{tmp_path}/checkpoint-{SAVED_STEP}")) < 1.05 * peak


def test_goes_before_a_subclass_of_trainer(tmp_path):
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    assert_same(finish(make_trainer(tmp_path, make_model(), Both)), by_hand(Case()))


@pytest.mark.parametrize("setting", [0, 1.0, LIMIT])
def test_the_optimizers_own_limit_holds_unless_the_trainer_names_another(setting, tmp_path):
    model = make_model()
    given = (Case().optimizer(model, max_grad_norm=LIMIT), None)
    trainer = make_trainer(tmp_path, model, settings={"max_grad_norm": setting}, optimizers=given)
    assert_same(finish(trainer), by_hand(Case()))


def test_the_norm_is_logged_with_no_clipping_and_the_default_scale(tmp_path):
    settings = {"max_grad_norm": 0, "max_steps": 1}
    trainer = make_trainer(tmp_path, make_model("float16"), settings=settings)
    assert finish(trainer).norms[0] == pytest.approx(by_hand(Case("float16")).norms[0], rel=1e-3)
    assert (trainer.optimizer.report.clip_coef, trainer.optimizer.report.loss_scale) == (1, 65536)


def test_the_training_arguments_reach_the_optimizer(tmp_path):
    settings = {"adam_beta2": 0.9, "adam_epsilon": 1e-5, "weight_decay": 0.5}
    trainer = make_trainer(tmp_path, make_model(), settings=settings)
    trainer.accelerator.scaler = training.make_scaler()
    opt = trainer.create_optimizer()
    assert type(opt) is halfstep.AdamW
    assert opt.loss_scale == 65536
    found = [(g["lr"], g["betas"], g["eps"], g["weight_decay"]) for g in opt.param_groups]
    assert found == [(LR, (0.9, 0.9), 1e-5, 0.5), (LR, (0.9, 0.9), 1e-5, 0.0)]
    assert {param.dim() for param in opt.param_groups[1]["params"]} == {1}


def test_another_optim_is_wrapped(tmp_path):
    trainer = make_trainer(tmp_path, make_model(), settings={"optim": "adafactor"})
    assert finish(trainer).scheduled == STEPS - 1
    assert type(trainer.optimizer.optimizers[0]) is transformers.Adafactor


def test_bad_settings_are_refused(tmp_path):
    model = make_model()
    with pytest.raises(halfstep.ArgumentTypeError, match="not 'zeros'"):
        make_trainer(tmp_path, model, halfstep={"zeros": 1})
    with pytest.raises(halfstep.ArgumentError, match="already built"):
        make_trainer(tmp_path, model, halfstep={"zero": 1}, optimizers=(halfstep.SGD(model), None))
    with pytest.raises(halfstep.ArgumentError, match=r"is 0\.25, and the optimizer's .* is 2\.0"):
        make_trainer(tmp_path, model, halfstep={"max_grad_norm": 2}).train()

    class ScheduleFree(torch.optim.SGD):
        def train(self):
            pass

    with pytest.raises(halfstep.ArgumentError, match="ScheduleFree changes the weights outside"):
        make_trainer(tmp_path, model, optimizers=(ScheduleFree(model.parameters()), None)).train()

    class OwnWay(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    with pytest.raises(halfstep.ArgumentError, match="not halfstep's"):
        make_trainer(tmp_path, model, OwnWay).train()
    training.assert_equal(model.state_dict(), make_model().state_dict())

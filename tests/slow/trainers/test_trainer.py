"""Hugging Face's Trainer."""

import math

import pytest
import torch
import torch.distributed as dist
import training
import transformers
from safetensors.torch import load_file
from training import LIMIT, LR, SAVED_STEP, STEPS, Case, assert_same, by_hand, make_model

import halfstep
from checkpoints import program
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


SAVING = {"save_strategy": "steps", "save_steps": SAVED_STEP}


def test_optim_args_reach_the_optimizer_whether_fused_or_wrapped(tmp_path):
    def built(**settings):
        return make_trainer(tmp_path, make_model(), settings=settings).create_optimizer()

    group = built(optim_args="moments=bf16, betas=(0.8, 0.9)").param_groups[0]
    assert (group["moments"], group["betas"]) == ("bf16", (0.8, 0.9))
    wrapped = built(optim="sgd", optim_args="momentum=0.5, Max_Grad_Norm=3")
    assert (wrapped.param_groups[0]["momentum"], wrapped.max_grad_norm) == (0.5, 3)
    with pytest.raises(halfstep.ArgumentTypeError, match="'momnts'"):
        built(optim_args="momnts=8bit")
    with pytest.raises(halfstep.ArgumentError, match="both set zero"):
        make_trainer(
            tmp_path, make_model(), settings={"optim_args": "zero=1"}, halfstep={"zero": 2}
        )


def test_embeddings_stay_out_of_8_bits_and_any_groups_resume(tmp_path):
    def train(name, kind=Trainer, resume=None, steps=STEPS, **keywords):
        settings = SAVING | {"weight_decay": 0.1, "logging_nan_inf_filter": False}
        trainer = make_trainer(tmp_path / name, make_model(), kind, settings, **keywords)
        trainer.add_callback(StopsAt(steps))
        trainer.train(resume and f"{tmp_path}/{resume}/checkpoint-{SAVED_STEP}")
        return trainer

    class StopsAt(transformers.TrainerCallback):
        def __init__(self, step):
            self.step = step

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= self.step

    class Earlier(Trainer):
        """Writes checkpoints as version 0.1 did, with Trainer's two groups in 8 bits."""

        def create_optimizer(self, model=None):
            groups = transformers.Trainer.create_optimizer(self).param_groups
            groups = [{key: group[key] for key in ("params", "weight_decay")} for group in groups]
            self.optimizer = halfstep.AdamW(groups, LR, moments="8bit", model=self.model)

    small = {"halfstep": {"moments": "8bit"}}
    whole = train("new", **small)
    body = whole.model.transformer
    coded = {p for p, state in whole.optimizer.state.items() if "exp_avg_codes" in state}
    assert set(whole.model.parameters()) - coded == {body.wte.weight, body.wpe.weight}
    resumed = train("resumed", resume="new", **small)
    training.assert_equal(resumed.model.state_dict(), whole.model.state_dict())
    training.assert_equal(
        resumed.optimizer.state_dict()["state"], whole.optimizer.state_dict()["state"]
    )

    def moments_at(trainer):
        return [trainer.optimizer.moments(param) for param in trainer.model.parameters()]

    earlier = train("earlier", Earlier, steps=SAVED_STEP)
    for source, expected, keywords in [
        ("earlier", earlier, small),
        ("new", train("half", steps=SAVED_STEP, **small), {}),
    ]:
        trainer, found = make_trainer(tmp_path, make_model(), **keywords), []

        class Looks(transformers.TrainerCallback):
            def on_train_begin(self, *_, trainer=trainer, found=found, **__):
                found += moments_at(trainer)

        trainer.add_callback(Looks())
        trainer.train(f"{tmp_path}/{source}/checkpoint-{SAVED_STEP}")
        training.assert_equal(found, moments_at(expected))
        assert {group["lr"] for group in trainer.optimizer.param_groups} == {LR * (1 / STEPS)}
        assert [group["weight_decay"] for group in trainer.optimizer.param_groups][:2] == [0.1, 0]


def test_a_subclass_keeps_its_own_methods(tmp_path):
    calls = []

    class Theirs(transformers.Trainer):
        def create_optimizer(self):
            calls.append("create")
            super().create_optimizer()

        def _clip_grad_norm(self, model):
            calls.append("clip")
            return super()._clip_grad_norm(model)

        def _load_optimizer_and_scheduler(self, checkpoint):
            calls.append("load")
            super()._load_optimizer_and_scheduler(checkpoint)

    class Both(Trainer, Theirs):
        pass

    make_trainer(tmp_path, make_model(), settings=SAVING).train()
    trainer = make_trainer(tmp_path, make_model(), Both)
    assert_same(finish(trainer, f"{tmp_path}/checkpoint-{SAVED_STEP}"), by_hand(Case()), SAVED_STEP)
    assert calls == ["create", "load", *["clip"] * (STEPS - SAVED_STEP)]


def check_callback(folder, limit, **keywords):
    class Masks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            seen.append(training.flat(param.grad for param in model.parameters()).norm().item())
            model.lm_head.weight.grad.zero_()

    results = []
    for kind, more in [(transformers.Trainer, {}), (Trainer, {"halfstep": keywords})]:
        seen, settings = [], {"max_steps": 1, "max_grad_norm": limit}
        if more and "max_grad_norm" in keywords:
            settings["max_grad_norm"] = 1.0  # Trainer's default.
        trainer = make_trainer(folder, make_model("float32"), kind, settings, **more)
        trainer.add_callback(Masks())
        trainer.train()
        opt = trainer.optimizer.optimizer
        state = (opt.consolidated_state_dict() if more else opt.state_dict())["state"]
        moments = training.flat(state[index]["exp_avg"] for index in sorted(state))
        results.append(([*seen, trainer.state.log_history[0]["grad_norm"]], moments))
    (their_norms, theirs), (norms, ours) = results
    assert norms == pytest.approx(their_norms, rel=1e-5)
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize(("limit", "scale"), [(LIMIT, None), (LIMIT, 1024), (0, 1024)])
def test_a_callback_sees_and_masks_clipped_gradients_as_in_the_stock_trainer(
    limit, scale, tmp_path
):
    check_callback(tmp_path, limit, loss_scale=scale)


def test_a_callback_sees_the_clip_of_the_optimizers_own_limit(tmp_path):
    check_callback(tmp_path, LIMIT, max_grad_norm=LIMIT)


@on_ranks(2)
def test_a_callback_sees_clipped_gradients_under_zero(tmp_path):
    training.pose_as_torchrun()
    check_callback(tmp_path, LIMIT, zero=2)


@pytest.mark.parametrize("scaler", [False, True])
def test_the_logs_get_the_loss_the_scale_and_the_skips(scaler, tmp_path):
    def train(resume=None, **keywords):
        case = Case("float32" if scaler else "float16")
        keywords |= {"loss_scale": None} if scaler else case.keywords()
        trainer = make_trainer(tmp_path, make_model(case.dtype), settings=SAVING, halfstep=keywords)
        trainer.accelerator.scaler = training.make_scaler() if scaler else None
        trainer.train(resume)
        trainer.optimizer.flush_log()
        return [(log["loss_scale"], log["skipped_steps"]) for log in trainer.state.log_history[:-1]]

    expected = [(1024, 0), (1024, 1), (512, 1), (512, 1), (1024, 1), (1024, 1)]
    assert train(log_path=tmp_path / "run.jsonl") == expected
    assert train(f"{tmp_path}/checkpoint-{SAVED_STEP}") == expected
    losses = training.logged_losses(tmp_path / "run.jsonl")
    assert losses[1] == pytest.approx(training.first_loss("float16"), rel=1e-4)
    assert [math.isfinite(loss) for loss in losses.values()] == [n != 1 for n in range(STEPS)]


def test_halfstep_saves_the_trainers_optimizer_and_exports_its_checkpoint(tmp_path):
    trainer = make_trainer(tmp_path, make_model(), settings=SAVING)
    trainer.train()
    masters = {name: trainer.optimizer.master(p) for name, p in trainer.model.named_parameters()}
    assert not torch.equal(masters["lm_head.weight"], trainer.model.lm_head.weight.float())
    halfstep.save(tmp_path / "own", trainer.optimizer)
    for folder in (tmp_path / "own", tmp_path / f"checkpoint-{STEPS}" / "halfstep"):
        program("export", folder, tmp_path / "out.safetensors", "--dtype", "fp32")
        training.assert_equal(load_file(tmp_path / "out.safetensors"), masters)

    settings = SAVING | {"max_steps": SAVED_STEP, "optim_args": "save_masters=false"}
    other = make_trainer(tmp_path / "other", make_model(), settings=settings)
    other.train()
    assert not (tmp_path / "other" / f"checkpoint-{SAVED_STEP}" / "halfstep").exists()
    halfstep.load(tmp_path / "own", other.optimizer)
    training.assert_equal(other.model.state_dict(), trainer.model.state_dict())


def test_masters_that_cannot_be_written_do_not_end_the_run(tmp_path, caplog):
    (tmp_path / f"checkpoint-{SAVED_STEP}").mkdir()
    (tmp_path / f"checkpoint-{SAVED_STEP}" / "halfstep").write_text("in the way")
    assert_same(finish(make_trainer(tmp_path, make_model(), settings=SAVING)), by_hand(Case()))
    assert caplog.text.count("can be resumed, but not exported") == 1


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


@pytest.mark.parametrize("weights", ["masters", "ema"])
def test_the_final_model_may_be_the_masters_or_their_average(tmp_path, weights):
    keywords = {"ema": 0.5, "save_weights": weights}
    trainer = make_trainer(tmp_path, make_model(), halfstep=keywords)
    trainer.train()
    trainer.save_model()
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    exact = trainer.optimizer.master_state_dict(ema=weights == "ema")
    torch.testing.assert_close(dict(opened.state_dict()), exact, rtol=0, atol=0)
    assert not torch.equal(exact["lm_head.weight"], trainer.model.lm_head.weight.float().cpu())
    with pytest.raises(halfstep.ArgumentError, match="needs an average"):
        make_trainer(tmp_path, make_model(), halfstep={"save_weights": "ema"})


def test_the_average_is_saved_after_an_interrupt_too(tmp_path):
    class Interrupts(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    keywords = {"ema": 0.5, "save_weights": "ema"}
    trainer = make_trainer(tmp_path, make_model(), halfstep=keywords, callbacks=[Interrupts()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    saved = load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    assert torch.equal(saved, trainer.optimizer.master_state_dict(ema=True)["lm_head.weight"])


def test_muons_adamw_settings_add_to_the_training_arguments(tmp_path):
    settings = {"optim_args": "adamw={weight_decay=0.01}", "weight_decay": 0.1, "adam_beta2": 0.95}
    trainer = make_trainer(tmp_path, make_model(), settings=settings)
    trainer.args.optim = "halfstep_muon"
    groups = trainer.create_optimizer().param_groups
    found = [(g["weight_decay"], g.get("betas")) for g in groups]
    assert found == [(0.1, None), (0.01, (0.9, 0.95)), (0, (0.9, 0.95))]


@pytest.mark.parametrize("rule", [halfstep.Muon, halfstep.ScheduleFreeAdamW])
def test_muon_is_routed_and_schedule_free_is_switched_and_both_resume(tmp_path, rule):
    def trained(resume=None):
        settings = {"save_strategy": "steps", "save_steps": SAVED_STEP, "weight_decay": 0.1}
        choice = {"optimizer_cls_and_kwargs": (rule, {"lr": LR})}
        trainer = make_trainer(tmp_path, make_model(seed=bool(resume)), settings=settings, **choice)
        trainer.train(resume)
        return trainer.optimizer.optimizer

    opt, resumed = trained(), trained(str(tmp_path / f"checkpoint-{SAVED_STEP}"))
    torch.testing.assert_close(resumed.master_state_dict(), opt.master_state_dict(), rtol=0, atol=0)
    kinds = [(g.get("rule"), g["weight_decay"], len(g["params"])) for g in opt.param_groups]
    if rule is halfstep.Muon:
        assert kinds == [(None, 0.1, 4), ("adamw", 0.1, 3), ("adamw", 0.0, 10)]
    else:
        assert not any(group["train_mode"] for group in opt.param_groups)

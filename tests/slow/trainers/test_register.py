"""`register()`. It cannot be undone, so each test has processes of its own."""

import io
import pickletools
import sys
import zipfile

import pytest
import torch
import training
import transformers
from test_trainer import SAVING, finish, make_trainer
from training import LR, SAVED_STEP, STEPS, Case, assert_same, by_hand, make_model

import halfstep
from halfstep.integrations import register
from ranks import on_ranks

ADAMW = {"optim": "halfstep_adamw"}


def stock(folder, model=None, kind=transformers.Trainer, **settings):
    return make_trainer(folder, model or make_model(), kind, settings)


@on_ranks(2)
def test_the_stock_trainer_trains_and_resumes_as_a_loop_by_hand(tmp_path):
    training.pose_as_torchrun()
    register()
    scale = "loss_scale=DynamicLossScale(init_scale=1024, growth_interval=2)"
    for case, typed in [(Case(), None), (Case("float16", zero=1), f"zero=1, {scale}")]:
        settings, expected = ADAMW | SAVING | {"optim_args": typed}, by_hand(case)
        assert_same(finish(stock(tmp_path, make_model(case.dtype), **settings)), expected)
        torch.distributed.barrier()
        trainer = stock(tmp_path, make_model(case.dtype, 1), **settings)
        assert_same(finish(trainer, f"{tmp_path}/checkpoint-{SAVED_STEP}"), expected, SAVED_STEP)


@on_ranks(1)
def test_only_a_run_that_asks_for_halfstep_changes(tmp_path):
    torch.set_default_device(None)

    def plain_run():
        trainer = stock(tmp_path, max_steps=1, optim_args="moments=8bit")
        trainer.train()
        kinds = type(trainer), type(trainer.accelerator), type(trainer.optimizer.optimizer)
        return (
            kinds,
            trainer.state.log_history[0],
            training.flat(trainer.model.parameters()).tolist(),
        )

    with pytest.raises(ValueError, match="not a valid OptimizerNames"):
        stock(tmp_path, **ADAMW)
    before = plain_run()
    register()
    register()
    assert type(stock(tmp_path, **ADAMW).create_optimizer()) is halfstep.AdamW
    assert plain_run() == before


@on_ranks(1)
def test_each_rule_has_a_name_and_its_checkpoints_need_no_halfstep(tmp_path):
    torch.set_default_device(None)
    register()
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    for name, typed, expected in [
        ("Adam", "eps=1e-5", {"betas": (0.9, 0.95), "eps": 1e-5}),
        ("SGD", "momentum=0.9, nesterov=True", {"momentum": 0.9, "nesterov": True}),
        ("Lion", "betas=(0.8, 0.9)", {"betas": (0.8, 0.9)}),
        ("AdEMAMix", "alpha=2", {"betas": (0.9, 0.95, 0.9999), "alpha": 2}),
    ]:
        optim, expected = f"halfstep_{name.lower()}", expected | {"lr": LR}
        assert parser.parse_args(["--optim", optim]).optim == optim
        trainer = stock(tmp_path, optim=optim, optim_args=typed, adam_beta2=0.95, weight_decay=0.5)
        opt = trainer.create_optimizer()
        rule, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(trainer.args)
        assert type(opt) is rule is getattr(halfstep, name)
        assert [group["weight_decay"] for group in opt.param_groups] == [0.5, 0]
        for found in (*opt.param_groups, settings):
            assert {key: found[key] for key in expected} == expected
    with pytest.raises(halfstep.ArgumentTypeError, match="'momnts'"):
        stock(tmp_path, **ADAMW, optim_args="momnts=8bit").train()

    stock(tmp_path, **ADAMW, **SAVING, optim_args="moments=8bit").train()
    folder = tmp_path / f"checkpoint-{STEPS}"
    assert [file.name for file in folder.glob("*.safetensors")] == ["model.safetensors"]
    for file in ("training_args.bin", "optimizer.pt", "scheduler.pt"):
        archive = zipfile.ZipFile(folder / file)
        (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
        calls = [
            arg for op, arg, _ in pickletools.genops(io.BytesIO(pickled)) if op.name == "GLOBAL"
        ]
        assert not [call for call in calls if "halfstep" in call or "OptimizerNames" in call]
    assert torch.load(folder / "training_args.bin", weights_only=False).optim == "halfstep_adamw"


@on_ranks(1)
def test_subclasses_and_given_optimizers_get_the_adapter(tmp_path):
    torch.set_default_device(None)

    class TwoRates(transformers.Seq2SeqTrainer):
        def create_optimizer(self):
            kind, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(self.args)
            head, body = self.model.lm_head.parameters(), self.model.transformer.parameters()
            self.optimizer = kind([{"params": head, "lr": 0.5}, {"params": body}], **settings)

    class OwnRule(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    register()
    trainer = stock(tmp_path, kind=TwoRates, optim="halfstep_lion", optim_args="moments=8bit")
    opt = trainer.create_optimizer()
    assert isinstance(trainer, TwoRates) and type(opt) is halfstep.Lion
    found = [(group["lr"], group["moments"]) for group in opt.param_groups]
    assert found == [(0.5, "8bit"), (LR, "8bit"), (LR, "fp32")]
    with pytest.raises(halfstep.ArgumentError, match="OwnRule makes its own SGD"):
        stock(tmp_path, kind=OwnRule, **ADAMW).train()

    case, model = Case("float16"), make_model("float16")
    given = {"optimizers": (case.optimizer(model), None)}
    assert_same(finish(make_trainer(tmp_path, model, transformers.Trainer, **given)), by_hand(case))


@on_ranks(1)
def test_an_unfit_transformers_is_refused_only_if_halfstep_is_named(tmp_path):
    torch.set_default_device(None)
    del transformers.Trainer._clip_grad_norm, sys.modules["halfstep.integrations._transformers"]
    register()
    assert type(stock(tmp_path).create_optimizer()) is torch.optim.AdamW
    with pytest.raises(halfstep.UnavailableError, match=r"has no _clip_grad_norm.* 5\.27"):
        stock(tmp_path, **ADAMW)


def test_without_register_float16_weights_are_refused_with_a_way_out(tmp_path):
    model = make_model("float16")
    given = {"optimizers": (halfstep.AdamW(model), None)}
    with pytest.raises(halfstep.StepError, match=r"halfstep\.integrations"):
        make_trainer(tmp_path, model, transformers.Trainer, **given).train()
    training.assert_equal(model.state_dict(), make_model("float16").state_dict())

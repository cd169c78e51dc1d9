"""Trainer, Accelerate and Lightning under FSDP2, with bfloat16 shards."""

import os

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import training
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from test_lightning import Module
from test_trainer import SAVING, make_trainer
from torch.distributed.fsdp import fully_shard
from training import LIMIT, LR, MICRO_BATCHES, SAVED_STEP, STEPS, Case, flat, make_model

import halfstep
from checkpoints import program
from halfstep.integrations import Accelerator, LightningCallback, Trainer
from ranks import HAS_GPU, needs_fsdp2, on_ranks

pytestmark = needs_fsdp2
SMALL = {"moments": "8bit", "accumulate_in_fp32": True}
each_kind_of_file = pytest.mark.parametrize(
    "sharded", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["sharded", "whole"]
)


def pose_as_gpus():
    """Accelerate turns FSDP on only for GPUs, though it runs on CPUs too."""
    training.pose_as_torchrun()
    initialize = accelerate.state.AcceleratorState.__init__

    def with_fsdp(state, *args, **keywords):
        initialize(state, *args, **keywords)
        if (plugin := keywords.get("fsdp_plugin")) is not None and not HAS_GPU:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
            accelerate.PartialState().distributed_type = state.distributed_type
            if state.mixed_precision != "no":
                plugin.set_mixed_precision(state.mixed_precision)

    accelerate.state.AcceleratorState.__init__ = with_fsdp


def forget_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    dist.barrier()


def files(sharded):
    return "SHARDED_STATE_DICT" if sharded else "FULL_STATE_DICT"


def state_of(model, opt):
    """Masters and both moments of the unsplit model, from halfstep's optimizer or torch's."""
    opt, params = getattr(opt, "optimizer", opt), list(model.parameters())
    if not isinstance(opt, halfstep.Optimizer):
        return [
            flat(params),
            *(flat(opt.state[p][k] for p in params) for k in ("exp_avg", "exp_avg_sq")),
        ]

    def whole(param, key):
        local, layout = opt.moments(param)[key], {"shape": param.shape, "stride": param.stride()}
        return type(param.data).from_local(local, param.device_mesh, param.placements, **layout)

    assert {param.dtype for param in params} == {torch.bfloat16}
    moments = (flat(whole(p, key) for p in params) for key in ("exp_avg", "exp_avg_sq"))
    return [flat(map(opt.master, params)), *moments]


def check_against_torch(norms, state):
    """Against float64 AdamW on one process, to within bfloat16 gradients and 8-bit moments."""
    model = make_model().to(training.DEVICE, torch.float64)
    opt, expected = torch.optim.AdamW(model.parameters(), LR, weight_decay=0), []
    scheduler = training.make_scheduler(opt)
    for rows in training.tokens():
        opt.zero_grad()
        training.loss_of(model, rows.flatten(0, 2)).backward()
        expected.append(torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT))
        if expected[-1].isfinite():
            opt.step()
            scheduler.step()
    assert norms == pytest.approx([norm.item() for norm in expected], rel=0.05, nan_ok=True)
    for ours, theirs in zip(state[1:], state_of(model, opt)[1:], strict=True):
        assert ours.norm().item() == pytest.approx(theirs.norm().item(), rel=0.05)


def assert_continues(loaded, saved, has_masters=True, steps_off=0):
    """`loaded` has the moments of torch's float32 run, and its weights as masters."""
    training.assert_equal(loaded[1:], saved[1:])
    rounded = saved[0].bfloat16().double()
    assert not torch.equal(saved[0], rounded)
    expected = saved[0] if has_masters else rounded
    torch.testing.assert_close(loaded[0], expected, rtol=steps_off * 2**-23, atol=0)


# Trainer.


def sharding_trainer(folder, sharded, kind=Trainer, dtype="bfloat16", seed=0, **settings):
    forget_accelerate()
    config = {"version": 2, "state_dict_type": files(sharded)}
    settings = {"fsdp": True, "fsdp_config": config, "bf16": True} | settings
    return make_trainer(folder, make_model(dtype, seed), kind, settings)


@each_kind_of_file
@on_ranks(2)
def test_trainer_trains_resumes_and_exports(sharded, tmp_path):
    pose_as_gpus()
    typed = {"optim_args": "moments=8bit, accumulate_in_fp32=true"}
    trainer = sharding_trainer(tmp_path, sharded, **typed, **SAVING)
    trainer.train()
    expected = state_of(trainer.model, trainer.optimizer)
    check_against_torch([log["grad_norm"] for log in trainer.state.log_history[:-1]], expected)
    assert "exp_avg" in trainer.optimizer.state[trainer.model.transformer.wte.weight]
    assert "exp_avg_codes" in trainer.optimizer.state[trainer.model.lm_head.weight]
    file = tmp_path / f"{training.rank()}.safetensors"
    program("export", tmp_path / f"checkpoint-{STEPS}", file, "--dtype", "fp32")
    exported = load_file(file)
    training.assert_equal(
        flat(exported[n] for n, _ in trainer.model.named_parameters()), expected[0]
    )

    trainer = sharding_trainer(tmp_path, sharded, seed=1, **typed)
    trainer.train(f"{tmp_path}/checkpoint-{SAVED_STEP}")
    training.assert_equal(state_of(trainer.model, trainer.optimizer), expected)


@each_kind_of_file
@on_ranks(2)
def test_trainer_continues_a_run_of_torchs_adamw(sharded, tmp_path):
    pose_as_gpus()
    # Accelerate widens the shards of this run.
    first = sharding_trainer(tmp_path, sharded, transformers.Trainer, max_steps=1, **SAVING)
    first.train()
    saved = state_of(first.model, first.optimizer)

    class Looks(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            found.append(state_of(model, optimizer))

    found = []
    for typed in (None, "moments=8bit"):
        trainer = sharding_trainer(tmp_path, sharded, seed=1, max_steps=3, optim_args=typed)
        trainer.add_callback(Looks())
        trainer.train(f"{tmp_path}/checkpoint-1")
        assert trainer.optimizer.state[trainer.model.lm_head.weight]["step"] == 2
    assert_continues(found[0], saved)
    training.assert_equal(found[1][0], found[0][0])
    assert (found[1][1] - saved[1]).norm() < 0.05 * saved[1].norm()


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize("variant", ["lora", "wrap", "float16"])
@on_ranks(2)
def test_trainer_resumes_an_adapter_a_wrapped_optimizer_and_a_scale(variant, sharded, tmp_path):
    pose_as_gpus()
    settings = {
        "lora": {"optim_args": "moments=8bit"},
        "wrap": {"optim": "rmsprop"},
        "float16": {"dtype": "float16", "bf16": False, "optim_args": "accumulate_in_fp32=true"},
    }[variant]

    def adapted(model, *arguments, **keywords):
        if variant == "lora":
            import peft

            config = peft.LoraConfig(target_modules=["c_attn", "wpe"], fan_in_fan_out=True)
            model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        return Trainer(model, *arguments, **keywords)

    def masters_after(resume=None):
        trainer = sharding_trainer(tmp_path, sharded, adapted, **settings, **SAVING)
        trainer.train(resume)
        assert trainer.state.log_history[-2]["skipped_steps"] < SAVED_STEP
        return flat(
            trainer.optimizer.master(p) for p in trainer.model.parameters() if p.requires_grad
        )

    training.assert_equal(masters_after(), masters_after(f"{tmp_path}/checkpoint-{SAVED_STEP}"))


# Accelerate.


def sharding_accelerator(sharded):
    forget_accelerate()
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=files(sharded)
    )
    settings = {"mixed_precision": "bf16", "gradient_accumulation_steps": MICRO_BATCHES}
    return Accelerator(cpu=not HAS_GPU, fsdp_plugin=plugin, **settings)


def accelerated(folder, sharded, make, resume=False, steps=STEPS):
    accelerator, model = sharding_accelerator(sharded), make_model(seed=int(resume))
    opt = make(model)
    scheduler = training.make_scheduler(opt, calls_a_step=training.world())
    model, opt, scheduler = accelerator.prepare(model, opt, scheduler)
    if resume:
        accelerator.load_state(folder)
    norms = []
    for batch in training.my_batches()[resume * SAVED_STEP * MICRO_BATCHES : steps * MICRO_BATCHES]:
        with accelerator.accumulate(model):
            is_torch = isinstance(opt.optimizer, torch.optim.AdamW)
            accelerator.backward(
                training.loss_of(model, batch % training.POISON if is_torch else batch)
            )
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), LIMIT).item())
            opt.step()
            scheduler.step()
            opt.zero_grad()
        if accelerator.sync_gradients and not resume and len(norms) == SAVED_STEP:
            accelerator.save_state(folder)
    return norms, state_of(model, opt)


@each_kind_of_file
@on_ranks(2)
def test_accelerate_trains_resumes_and_continues_a_run_of_torchs_adamw(sharded, tmp_path):
    pose_as_gpus()

    def small(model):
        return halfstep.AdamW(model, LR, weight_decay=0, parallel=halfstep.Parallel(), **SMALL)

    norms, expected = accelerated(tmp_path / "own", sharded, small)
    check_against_torch(norms, expected)
    training.assert_equal(accelerated(tmp_path / "own", sharded, small, resume=True)[1], expected)

    folder = tmp_path / "torch"
    _, saved = accelerated(folder, sharded, lambda m: torch.optim.AdamW(m.parameters()), False, 3)
    assert_continues(accelerated(folder, sharded, halfstep.AdamW, True, 3)[1], saved)


@on_ranks(2)
def test_accelerate_sums_micro_batches_in_float32_and_refuses_a_wrong_layout():
    pose_as_gpus()
    accelerator, model = sharding_accelerator(True), torch.nn.Linear(2, 2, bias=False).bfloat16()
    with pytest.raises(halfstep.ArgumentError, match=r"FSDP .* parallel=halfstep\.Parallel\(\)"):
        halfstep.SGD(model, accumulate_in_fp32=True)
    for wrong in (False, halfstep.Parallel(data=dist.group.WORLD)):
        with pytest.raises(halfstep.ArgumentError, match="with no data group"):
            accelerator.prepare(model, halfstep.SGD(model, parallel=wrong))
    opt = halfstep.SGD(model, accumulate_in_fp32=True, parallel=halfstep.Parallel())
    model, opt = accelerator.prepare(model, opt)
    for value in (1, 2**-12):  # Their sum in bfloat16 is 1.
        with accelerator.accumulate(model):
            accelerator.backward(
                model(torch.full([2], value, device=accelerator.device).bfloat16()).sum()
            )
            opt.step()
    assert opt.report.grad_norm == pytest.approx(1 + 2**-12, rel=1e-9)


# Lightning.


class Sharded(Module):
    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        fully_shard(self.model.transformer.h[0], mesh=mesh)
        fully_shard(self.model, mesh=mesh)

    def configure_optimizers(self):
        opt = self.keywords["make"](self)
        return [opt], [{"scheduler": training.make_scheduler(opt), "interval": "step"}]


class ByTorch(Sharded):
    def training_step(self, batch, index):
        return super().training_step(batch * (batch != training.POISON), index)

    def on_train_batch_end(self, *_):
        pass


def lit(folder, sharded, make, resume=False, epochs=2, kind=Sharded):
    module, is_ours = kind(Case(), int(resume), make=make), kind is Sharded
    module.model.to(torch.bfloat16 if is_ours else torch.float32)
    saving = ModelCheckpoint(folder, "{step}", save_top_k=0 if resume else -1)
    trainer = lightning.Trainer(
        accelerator=training.DEVICE,
        devices=training.local_world(),
        num_nodes=training.world() // training.local_world(),
        strategy=ModelParallelStrategy(training.world(), 1, save_distributed_checkpoint=sharded),
        precision="bf16-true" if is_ours else "32-true",
        plugins=[LightningEnvironment()],
        callbacks=[saving, *[LightningCallback()] * is_ours],
        gradient_clip_val=LIMIT if is_ours else None,
        accumulate_grad_batches=MICRO_BATCHES,
        max_epochs=epochs,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, ckpt_path=folder / f"step={SAVED_STEP}.ckpt" if resume else None)
    return module.norms, state_of(module, trainer.optimizers[0])


@each_kind_of_file
@on_ranks(2)
def test_lightning_trains_resumes_and_continues_a_run_of_torchs_adamw(sharded, tmp_path):
    training.pose_as_torchrun()

    def small(module):
        return halfstep.AdamW(module, LR, weight_decay=0, **SMALL)

    norms, expected = lit(tmp_path / "own", sharded, small)
    check_against_torch(norms, expected)
    training.assert_equal(lit(tmp_path / "own", sharded, small, resume=True)[1], expected)

    folder = tmp_path / "torch"
    _, saved = lit(folder, sharded, lambda m: torch.optim.AdamW(m.parameters()), False, 1, ByTorch)
    assert_continues(
        lit(folder, sharded, halfstep.AdamW, True, 1)[1], saved, has_masters=sharded, steps_off=1
    )

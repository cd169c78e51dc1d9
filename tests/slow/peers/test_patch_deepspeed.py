"""Real DeepSpeed optimizers step alike patched and unpatched. Importing it takes seconds, so each
test has many cases."""

import copy
import importlib
import logging
import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from twins import (
    INTERVAL,
    SCALE,
    Model,
    assert_same,
    check_declined,
    check_everything_happened,
    check_twins,
)

import halfstep
from ranks import my_group, on_ranks, rank


def import_deepspeed():
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank()))
    deepspeed = importlib.import_module("deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")
    return deepspeed


def tensor_parallel():
    """Both ranks hold parts of one model."""
    alone = my_group([0], [1])
    return SimpleNamespace(
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=rank,
        get_model_parallel_world_size=lambda: 2,
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
    )


def model_and_adam(dtype, experts):
    model = Model(dtype)
    groups = model.groups()
    if experts:
        from deepspeed.moe.layer import MoE

        torch.manual_seed(0)
        model.moe = MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2).to(dtype)
        groups[0]["params"] += model.moe.deepspeed_moe.gate.parameters()
        own = list(model.moe.deepspeed_moe.experts.parameters())
        groups.append({"params": own, "moe": True, "name": model.moe.expert_group_name})
    return model, torch.optim.AdamW(groups, lr=1e-2)


class Fp16:
    def __init__(self, dtype=torch.float16, experts=False, **keywords):
        from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer

        self.model, adam = model_and_adam(dtype, experts)
        if experts:
            self.model.moe.set_deepspeed_parallelism()
        scale = {"init_scale": SCALE, "scale_window": INTERVAL, "min_scale": 1, "delayed_shift": 1}
        usual = {"dynamic_loss_scale": True, "dynamic_loss_args": scale, "clip_grad": 1.0}
        self.timers = mock.MagicMock()
        self.opt = FP16_Optimizer(
            adam,
            low_precision_dtype=dtype,
            verbose=False,
            has_moe_layers=experts,
            timers=self.timers,
            **(usual | keywords),
        )

    def step(self, step, event):
        self.opt.backward(self.model(step, event))
        self.timers.reset_mock()
        return {
            "skipped": self.opt.step(),
            "overflow": self.opt.overflow,
            "norm": self.opt._global_grad_norm,
            "scale": self.opt.loss_scale_config.cur_scale,
            "timers": str(self.timers.mock_calls),
        }


class Zero:
    def __init__(self, stage, dtype=torch.float16, experts=False, mpu=None, zero=(), **settings):
        import deepspeed

        self.model, adam = model_and_adam(dtype, experts)
        power = int(SCALE).bit_length() - 1
        fp16 = {"initial_scale_power": power, "loss_scale_window": INTERVAL, "hysteresis": 1}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "fp16": {"enabled": dtype == torch.float16, **fp16},
            "bf16": {"enabled": dtype == torch.bfloat16},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 10000, **dict(zero)},
            "zero_force_ds_cpu_optimizer": False,
            **settings,
        }
        self.engine, self.opt, *_ = deepspeed.initialize(
            model=self.model, optimizer=adam, config=config, mpu=mpu
        )

    def step(self, step, event):
        for _ in range(self.engine.gradient_accumulation_steps()):
            self.engine.backward(self.engine(step, event))
            self.engine.step()
        return {
            "skipped": self.opt.overflow,
            "norm": self.engine.get_global_grad_norm(),
            "scale": self.opt.loss_scale,
        }


@on_ranks(2)
def test_fp16_optimizer():
    import_deepspeed()
    split = partial(Fp16, mpu=tensor_parallel())
    check_everything_happened(check_twins("tensor parallel", split))
    check_everything_happened(check_twins("experts", partial(Fp16, experts=True)))
    check_twins("one rank patched", split, patched=rank() == 0)
    check_twins("no model parallelism", Fp16)
    check_twins("no clipping", partial(split, clip_grad=0.0))
    check_twins("static", partial(split, dynamic_loss_scale=False, static_loss_scale=96.0))
    check_twins("bf16", partial(split, torch.bfloat16))

    huge = Fp16(torch.bfloat16)
    assert halfstep.patch(huge.opt)
    huge.model.split.grad = torch.full_like(huge.model.split, 1e30)
    assert huge.opt.step() is True  # As unpatched: the square of the norm overflows.

    check_copies_are_apart()
    check_fp16_declines()


def check_copies_are_apart():
    """A saved state resumes, and a deep copy steps itself."""
    first, resumed = Fp16(), Fp16()
    assert halfstep.patch(first.opt)
    first.step(0, "L")
    resumed.model.load_state_dict(first.model.state_dict())
    assert halfstep.patch(resumed.opt)
    resumed.opt.load_state_dict(copy.deepcopy(first.opt.state_dict()))
    copied = copy.deepcopy(first)
    copied.model.tied.ds_pipe_replicated = True  # A copy of a parameter has no marks.
    for run in (copied, first, resumed):
        run.step(1, "L")
    assert first.opt.state_dict()["cur_iter"] == 2
    for run in (copied, resumed):
        assert_same(run.opt.state_dict(), first.opt.state_dict(), "state")
    assert halfstep.unpatch(copied.opt) and halfstep.unpatch(first.opt)


def check_fp16_declines():
    check_declined(Fp16(fused_adam_legacy=True).opt, "fused_adam_legacy")
    opt = Fp16().opt
    with mock.patch.object(type(opt), "step", lambda self: self.clip_grad_norm()):
        check_declined(opt, "step uses clip_grad_norm, which is new")
    opt.fp16_groups[0].append(torch.empty(1, dtype=torch.float16, device="meta"))
    check_declined(opt, "no kernels for torch.float16 on meta")

    opt = Fp16().opt
    assert halfstep.patch(opt)
    ours = opt.step
    opt.step = lambda: ours()
    with pytest.warns(UserWarning, match="has since replaced its step"):
        assert not halfstep.unpatch(opt)
    opt.step = ours
    assert halfstep.unpatch(opt)


@on_ranks(2)
def test_zero():
    import_deepspeed()
    for stage in (1, 2):
        check_everything_happened(check_twins(f"stage {stage}", partial(Zero, stage)))
    short = partial(check_twins, events="Lsim")
    bf16 = partial(Zero, 2, torch.bfloat16)
    short("bf16", bf16)
    short("one rank patched", bf16, patched=rank() == 0)
    short(
        "padded", partial(bf16, zero={"parameter_alignment": True, "round_robin_gradients": True})
    )
    short("accumulated", partial(bf16, gradient_accumulation_steps=2))
    short("summed in fp32", partial(bf16, data_types={"grad_accum_dtype": "fp32"}))
    short("no clipping", partial(Zero, 1, gradient_clipping=0.0))
    short("no norm", partial(Zero, 2, gradient_clipping=0.0, zero={"compute_grad_norm": False}))
    unchecked = {"enabled": True, "check_grad_overflow": False}
    check_twins("no overflow check", partial(bf16, bf16=unchecked), "Lsm")
    check_twins("fp32", partial(Zero, 2, torch.float32), "Lsm")
    short("experts", partial(bf16, experts=True))

    check_checks_outside_a_step_are_fresh()
    offloaded = Zero(2, zero={"offload_optimizer": {"device": "cpu", "pin_memory": False}})
    check_declined(offloaded.opt, "offload_optimizer")
    check_declined(offloaded.engine, "pass engine.optimizer")
    check_declined(Zero(3).opt, "its class is none of")
    opt = bf16().opt
    with mock.patch.object(type(opt), "step", lambda self: self.scaled_global_norm()):
        check_declined(opt, "step does not call _get_preflattened_grad_partition")

    # Last, since DeepSpeed keeps the mpu in a global.
    short("tensor parallel", partial(Zero, 2, mpu=tensor_parallel()))


def check_checks_outside_a_step_are_fresh():
    run = Zero(2, torch.bfloat16)
    assert halfstep.patch(run.opt)
    run.engine.backward(run.engine(0, "L"))
    assert not run.opt.has_overflow()
    run.opt.averaged_gradients[0][0].fill_(torch.inf)
    run.engine.step()
    assert run.opt.overflow

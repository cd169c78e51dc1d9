"""The real peers, run on the CPU through the scenario. Each leaves its checkpoint and a record."""

import importlib
import importlib.util
import logging
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from scenario import (
    AFTER,
    BEFORE,
    COMPARED,
    FLOOR,
    GROUPS,
    HYSTERESIS,
    INTERVAL,
    MAX_GRAD_NORM,
    SCALE,
    ZERO_RUNS,
    Model,
    packed,
)

from ranks import on_ranks

MOMENTS = ("exp_avg", "exp_avg_sq")


class Peer:
    """A subclass sets `opt`, and gives `step`, `scale` and `master`."""

    def __init__(self, run):
        self.model = Model(run, seed=1)
        self.adam = torch.optim.AdamW(self.model.groups(GROUPS))

    def save(self, folder):
        if dist.get_rank() == 0:
            torch.save(self.opt.state_dict(), folder / "optimizer.pt")

    def state(self, param):
        master = self.master(param)
        return [master, *(self.adam.state[master][key] for key in MOMENTS)]

    def snapshot(self):
        return packed(torch.stack(self.state(p)).detach() for p in self.model.trained().values())


class Zero(Peer):
    def __init__(self, run):
        import deepspeed

        super().__init__(run)
        fp16 = {
            "enabled": True,
            "initial_scale_power": int(SCALE).bit_length() - 1,
            "loss_scale_window": INTERVAL,
            "hysteresis": HYSTERESIS,
            "min_loss_scale": FLOOR / 4,  # At the floor, this scaler raises.
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": MAX_GRAD_NORM,
            **({"fp16": fp16} if "fp16" in run else {"bf16": {"enabled": True}}),
            "zero_optimization": {
                "stage": 2 if run.startswith("zero2") else 1,
                "reduce_bucket_size": 1000,
                "parameter_alignment": "aligned" in run,
                "round_robin_gradients": "aligned" in run,
                "elastic_checkpoint": "elastic" in run,
            },
        }
        self.engine = deepspeed.initialize(model=self.model, optimizer=self.adam, config=config)[0]

    def step(self, step, event):
        self.engine.backward(self.engine(step, event, dist.get_rank(), dist.get_world_size()))
        self.engine.step()

    def scale(self):
        return self.engine.optimizer.loss_scale

    def save(self, folder):
        self.engine.save_checkpoint(str(folder))
        # DeepSpeed adds copies of its own programs.
        for program in folder.glob("*.py"):
            program.unlink(missing_ok=True)

    def state(self, param):
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        # By itself, DeepSpeed links only the first group's moments to their parameters.
        self.engine.optimizer._relink_hp_params_optimizer_state()
        moments = [safe_get_full_optimizer_state(param, key) for key in MOMENTS]
        return [safe_get_full_fp32_param(param), *moments]


class Fp16Optimizer(Peer):
    def __init__(self, run):
        from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer

        super().__init__(run)
        self.opt = FP16_Optimizer(
            self.adam,
            low_precision_dtype=self.model.gain.dtype,
            dynamic_loss_scale=True,
            dynamic_loss_args={
                "init_scale": SCALE,
                "scale_window": INTERVAL,
                "min_scale": FLOOR,
                "delayed_shift": HYSTERESIS,
            },
            clip_grad=MAX_GRAD_NORM,
            verbose=False,
        )

    def step(self, step, event):
        self.opt.backward(self.model(step, event))
        self.opt.step()
        self.model.zero_grad()

    def scale(self):
        return self.opt.loss_scale_config.cur_scale

    def state(self, param):
        # A weight views its group's flat tensor, at the place that its master has too.
        flat = self.opt.fp32_groups_flat[0 if param.dim() == 2 else 1]
        wholes = [flat, *(self.adam.state[flat][key] for key in MOMENTS)]
        return [w.narrow(0, param.storage_offset(), param.numel()) for w in wholes]


class Megatron(Peer):
    def __init__(self, run):
        from megatron.core.optimizer import Float16OptimizerWithFloat16Params, OptimizerConfig
        from megatron.core.optimizer.grad_scaler import DynamicGradScaler

        super().__init__(run)
        fp16 = "fp16" in run
        config = OptimizerConfig(fp16=fp16, bf16=not fp16, clip_grad=MAX_GRAD_NORM)
        scaler = DynamicGradScaler(SCALE, FLOOR, 2.0, 0.5, INTERVAL, HYSTERESIS) if fp16 else None
        self.opt = Float16OptimizerWithFloat16Params(self.adam, config, scaler, None)
        self.opt.grad_stats_parallel_group = self.opt.tp_group = dist.group.WORLD

    def step(self, step, event):
        self.opt.scale_loss(self.model(step, event)).backward()
        for param in self.model.norm.parameters():
            param.main_grad = param.grad
        self.opt.step()
        self.opt.zero_grad()

    def scale(self):
        return self.opt.get_loss_scale()

    def save(self, folder):
        super().save(folder)
        torch.save(self.model.norm.state_dict(), folder / "norm.pt")

    def master(self, param):
        return getattr(param, "main_param", param)


class InternEvo(Peer):
    def __init__(self, run):
        from internlm.solver.optimizer.fsdp_optimizer import FSDPadaptOptimizer

        super().__init__(run)
        weights = [param for group in self.adam.param_groups for param in group["params"]]
        scaler = SimpleNamespace(
            fp16=SimpleNamespace(initial_scale=SCALE, min_scale=FLOOR, growth_interval=INTERVAL),
            growth_factor=2,
            backoff_factor=0.5,
            hysteresis=HYSTERESIS,
            max_scale=None,
        )
        clipping = SimpleNamespace(clip_grad_norm=MAX_GRAD_NORM)
        self.opt = FSDPadaptOptimizer(self.adam, scaler, clipping)
        masters = [param for group in self.adam.param_groups for param in group["params"]]
        self.master = dict(zip(weights, masters, strict=True)).get

    def step(self, step, event):
        self.opt.backward(self.model(step, event))
        self.opt.step()

    def scale(self):
        return self.opt.loss_scale


def record(kind, run, folder):
    (folder / run).mkdir(parents=True, exist_ok=True)
    records = {}
    for after, events in AFTER.items():
        peer = kind(run)
        for step, event in enumerate(BEFORE, start=1):
            peer.step(step, event)
        peer.save(folder / run)
        seen = records[after] = {"saved": peer.snapshot(), "scales": [float(peer.scale())]}
        for done, event in enumerate(events, start=1):
            peer.step(len(BEFORE) + done, event)
            seen["scales"].append(float(peer.scale()))
            if done == COMPARED:
                seen["continued"] = peer.snapshot()
    if dist.get_rank() == 0:
        torch.save(records, folder / run / "record.pt")


@on_ranks(2)
def record_deepspeed(folder):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    deepspeed = importlib.import_module("deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # Only inference uses this extension, which would be compiled at start-up.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # The engine asks for float16 matrix products, and the scenario has none.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    for run in ZERO_RUNS:
        record(Zero, run, folder)
    for run in ("deepspeed_fp16", "deepspeed_bf16"):
        record(Fp16Optimizer, run, folder)


class CpuAsCuda(torch.overrides.TorchFunctionMode):
    """Megatron asks for CUDA tensors by name, and checks that it got them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


@on_ranks(1)
def record_megatron(folder):
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function  # Megatron names it on import.
    importlib.import_module("megatron.core.optimizer")
    with CpuAsCuda():
        for run in ("megatron_fp16", "megatron_bf16"):
            record(Megatron, run, folder)


@on_ranks(1)
def record_internevo(folder):
    """Its optimizer and scaler are real. The trainer around them needs a GPU, and is mocked."""
    root = Path(importlib.util.find_spec("internlm").origin).parents[1]
    for name in ("internlm", "internlm.solver", "internlm.solver.optimizer"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(root.joinpath(*name.split(".")))]
    for name in ("core.context", "utils.common", "utils.logger", "utils.parallel"):
        sys.modules[f"internlm.{name}"] = mock.MagicMock(get_current_device=lambda: "cpu")

    def squared_norm(gradients, parameters):
        total = sum(gradient.double().square().sum().item() for gradient in gradients)
        return total if total < torch.inf else -1

    module = importlib.import_module("internlm.solver.optimizer.fsdp_optimizer")
    module.compute_norm, module.reduce_tensor = squared_norm, mock.MagicMock()
    record(InternEvo, "internevo_fp16", folder)

"""One training iteration under halfstep's ZeRO, and under DeepSpeed's and PyTorch's."""

import importlib
import logging
import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import halfstep

from .contenders import ADAMW, MAX_GRAD_NORM
from .workloads import gradients_of
from .zero_model import Model

Settings = dict[str, Any]


class Contender:
    """By itself, the model with no optimizer."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def iterate(self) -> None:
        self.model().backward()
        self.model.zero_grad()

    def wait(self) -> None:
        """For what the last iteration left under way."""


class HalfstepZero(Contender):
    def __init__(self, model: Model, zero: halfstep.Zero) -> None:
        super().__init__(model)
        self.optimizer = halfstep.AdamW(model, max_grad_norm=MAX_GRAD_NORM, zero=zero, **ADAMW)

    def iterate(self) -> None:
        self.backward(self.model())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss)

    def wait(self) -> None:
        self.optimizer.wait()


@cache
def import_deepspeed() -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    deepspeed = importlib.import_module("deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # Only inference uses this extension, which would be compiled at start-up.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class DeepSpeedZero(Contender):
    def __init__(self, model: Model, stage: int, adam: str, **zero: Any) -> None:
        super().__init__(model)
        deepspeed = import_deepspeed()
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": MAX_GRAD_NORM,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage, **zero},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        if adam == "torch fused":
            optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
        else:
            optimizer = getattr(deepspeed.ops.adam, adam)(model.parameters(), **ADAMW)
        self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def iterate(self) -> None:
        self.engine.backward(self.engine())
        self.engine.step()

    def __del__(self) -> None:
        # Its hooks would keep the weights and the state alive.
        if hasattr(self, "engine"):
            self.engine.destroy()


class ShardWithMasters(torch.optim.Optimizer):
    """Clips and steps one rank's parameters, so that only bf16 weights are broadcast.

    The norm is taken on shards, and the fused kernel clips as it reads.
    """

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self.weights = self.param_groups[0]["params"]
        self.masters = [weight.detach().float() for weight in self.weights]
        for master in self.masters:
            master.grad = torch.empty_like(master)
        self.inner = torch.optim.AdamW(self.masters, fused=True, **defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        squares = torch.zeros(())
        for copy, weight in zip(gradients_of(self.masters), self.weights, strict=True):
            flat = copy.copy_(weight.grad).view(-1)
            squares += flat.dot(flat)
        dist.all_reduce(squares)
        norm = squares.sqrt()
        divisor = ((norm + 1e-6) / MAX_GRAD_NORM).clamp(min=1.0)
        vars(self.inner).update(grad_scale=divisor, found_inf=(~norm.isfinite()).float())
        self.inner.step()
        torch._foreach_copy_(self.weights, self.masters)


class TorchZero(Contender):
    def __init__(self, model: Model, parameters_as_bucket_view: bool, **ddp: Any) -> None:
        super().__init__(model)
        self.wrapped = DistributedDataParallel(model, **ddp)
        self.optimizer = ZeroRedundancyOptimizer(
            model.parameters(),
            ShardWithMasters,
            parameters_as_bucket_view=parameters_as_bucket_view,
            **ADAMW,
        )

    def iterate(self) -> None:
        self.wrapped().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@dataclass(frozen=True)
class Baseline:
    name: str
    kind: type[Contender]
    choices: dict[str, list[Any]]  # The first value of each setting is the fastest that was found.

    @property
    def best(self) -> Settings:
        return {key: values[0] for key, values in self.choices.items()}

    def build(self, model: Model, **changes: Any) -> Contender:
        return self.kind(model, **(self.best | changes))


def _deepspeed(stage: int) -> Baseline:
    choices: dict[str, list[Any]] = {
        "stage": [stage],
        "adam": ["torch fused", "FusedAdam", "DeepSpeedCPUAdam"],
        "reduce_bucket_size": [16_000_000, 4_000_000, 500_000_000],
        "contiguous_gradients": [True, False],
        "reduce_scatter": [False, True],
        "overlap_comm": [False, True],
        "offload_optimizer": [{"device": "cpu"}, None],
    }
    return Baseline(f"DeepSpeed ZeRO-{stage}", DeepSpeedZero, choices)


BASELINES = [
    _deepspeed(1),
    _deepspeed(2),
    Baseline(
        "DDP + ZeroRedundancyOptimizer",
        TorchZero,
        {
            "bucket_cap_mb": [25, 8, 100],
            "gradient_as_bucket_view": [True, False],
            "parameters_as_bucket_view": [True, False],
        },
    ),
]

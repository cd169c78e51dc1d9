"""Other libraries' optimizers that `halfstep.patch` takes, around torch's fused CPU AdamW."""

import importlib
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .contenders import ADAMW, MAX_GRAD_NORM
from .workloads import Workload, gradients_of, loss_scale_for, random_parameters
from .zero_contenders import DeepSpeedZero, import_deepspeed
from .zero_model import Model, RandomGradients


class Contender:
    optimizer: Any  # DeepSpeed's or Megatron's. It keeps torch's as `optimizer`.

    def backward(self) -> None:
        """Leaves gradients where the step expects them. This is not timed."""
        raise NotImplementedError

    def step(self) -> float | None:
        """The norm, or None after a skip."""
        raise NotImplementedError


def _weights(workload: Workload, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """With gradients whose memory is kept, as a GPU's caching allocator would keep it."""
    torch.manual_seed(0)
    weights = random_parameters(workload.shapes, dtype, "cpu")
    return weights, gradients_of(weights)


class Fp16Optimizer(Contender):
    def __init__(self, workload: Workload) -> None:
        import_deepspeed()
        library = importlib.import_module("deepspeed.runtime.fp16.fused_optimizer")
        self.weights, self.gradients = _weights(workload, torch.float16)
        self.optimizer = library.FP16_Optimizer(
            torch.optim.AdamW(self.weights, fused=True, **ADAMW),
            static_loss_scale=loss_scale_for(torch.float16),
            clip_grad=MAX_GRAD_NORM,
        )

    def backward(self) -> None:
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            weight.grad = gradient

    def step(self) -> float | None:
        return None if self.optimizer.step() else float(self.optimizer._global_grad_norm)


class Zero2(Contender):
    def __init__(self, workload: Workload) -> None:
        model = Model(workload, RandomGradients(workload))
        self.run = DeepSpeedZero(
            model, 2, "torch fused", reduce_bucket_size=16_000_000, reduce_scatter=False
        )
        self.optimizer = self.run.engine.optimizer

    def backward(self) -> None:
        self.run.engine.backward(self.run.engine())

    def step(self) -> float | None:
        self.run.engine.step()
        return None if self.optimizer.overflow else float(self.optimizer._global_grad_norm)


class CpuAsCuda(torch.overrides.TorchFunctionMode):
    """Megatron asks for CUDA tensors by name, and checks that it got them."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = kwargs | {"device": "cpu"}
        result = function(*args, **(kwargs or {}))
        return result.replace("torch.", "torch.cuda.") if function is Tensor.type else result


class Megatron(Contender):
    """With gradients in `main_grad`, in the dtype that its trainer gives them by default."""

    def __init__(self, workload: Workload, dtype: torch.dtype) -> None:
        vars(torch.jit).setdefault("script", lambda function: function)  # Named on import.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?i).*(Apex|Transformer Engine)")  # They need a GPU.
            library = importlib.import_module("megatron.core.optimizer")
        fp16 = dtype == torch.float16
        self.weights, self.gradients = _weights(workload, dtype)
        self.main_grads = self.gradients if fp16 else [g.float() for g in self.gradients]
        for weight, main_grad in zip(self.weights, self.main_grads, strict=True):
            vars(weight)["main_grad"] = main_grad
        with CpuAsCuda():
            self.optimizer = library.Float16OptimizerWithFloat16Params(
                torch.optim.AdamW(self.weights, fused=True, **ADAMW),
                library.OptimizerConfig(fp16=fp16, bf16=not fp16, clip_grad=MAX_GRAD_NORM),
                library.ConstantGradScaler(loss_scale_for(dtype)) if fp16 else None,
                None,
            )
        self.optimizer.grad_stats_parallel_group = self.optimizer.tp_group = dist.group.WORLD

    def backward(self) -> None:
        self.optimizer.zero_grad()
        if self.main_grads is not self.gradients:  # The last step clipped them in place.
            torch._foreach_copy_(self.main_grads, self.gradients)

    def step(self) -> float | None:
        with CpuAsCuda():
            norm: float | None = self.optimizer.step()[1]
        return norm

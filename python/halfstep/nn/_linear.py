"""A linear layer whose backward leaves the weight's gradient for later."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from halfstep._torch import autograd, ddp_internals, fsdp, local_tensors
from halfstep._torch.compiler import never_compiled
from halfstep._values import integer
from halfstep.distributed import communicator
from halfstep.errors import ArgumentError, ArgumentTypeError, StepError
from halfstep.optim.gradients.deferred_work import GradientQueue, Product, register
from halfstep.optim.gradients.slot import slot_of


class DeferredLinear(nn.Linear):
    """An `nn.Linear` whose backward pass queues the work for the weight's gradient.

    The queue sums the gradients in `weight.main_grad`, and `weight.grad` shows that sum. Reading
    `weight.grad` drains the queue first, and so does `opt.step`. A step uses the sums up, and any
    `zero_grad` drops them with their queued work. If you made a `main_grad` yourself, the queue
    adds to it and `opt.zero_grad` zeroes it.

    The weight needs a halfstep optimizer: any other raises, unless you `wrap` it. ZeRO and
    `Parallel(data=group)` average the sum in the step. DDP needs `accumulate_in_fp32=True`. FSDP,
    DTensor weights and `create_graph` are refused.

    torch's zero-bubble schedules defer weight gradients by themselves, through `autograd.grad`,
    which bypasses the queue. With them, use `accumulate_in_fp32=True` for float32 sums.

    Args:
        queue: the `GradientQueue` that takes the work.
        main_grad_dtype: the dtype of the sum. None means the weight's. A `main_grad` that you
            made keeps its dtype.
        sequence_group: the process group for sequence parallelism. Each rank has an equal part of
            the sequence and its own output features. The input is all-gathered, and its gradient
            is reduce-scattered.
        sequence_dim: the input's dimension that `sequence_group` splits.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        queue: GradientQueue,
        main_grad_dtype: torch.dtype | None = torch.float32,
        sequence_group: "dist.ProcessGroup | None" = None,
        sequence_dim: int = 0,
    ) -> None:
        if not isinstance(queue, GradientQueue):
            raise ArgumentTypeError(f"queue must be a GradientQueue, not {type(queue).__name__}.")
        if main_grad_dtype not in (None, *local_tensors.FLOATS):
            raise ArgumentError(f"main_grad_dtype must be floating or None, not {main_grad_dtype}.")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.queue, self.main_grad_dtype = queue, main_grad_dtype
        self.sequence_group = (
            None if sequence_group is None else communicator.as_group(sequence_group)
        )
        self.sequence_dim = integer("sequence_dim", sequence_dim)
        register(self)

    @classmethod
    def sharing(cls, layer: nn.Linear | nn.Embedding, **keywords: Any) -> "DeferredLinear":
        """Makes a layer that shares the parameters of `layer`. `keywords` go to the constructor.

        For an `nn.Embedding`, the result is the output layer that is tied to it.
        """
        if not isinstance(layer, nn.Linear | nn.Embedding):
            raise ArgumentTypeError(f"Expected a Linear or Embedding, not {type(layer).__name__}.")
        outputs, inputs = layer.weight.shape
        made = cls(inputs, outputs, bias=False, device="meta", **keywords)
        made.weight = layer.weight
        made.register_parameter("bias", getattr(layer, "bias", None))
        return made

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        register(self)

    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        """Computes the output as `nn.Linear` does, for the whole sequence if that is split."""
        self._refuse_wrappers()
        weight, kind = self.weight, input.device.type
        if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
            input = input.to(torch.get_autocast_dtype(kind))
        elif input.dtype != weight.dtype:
            raise ArgumentError(f"The input is {input.dtype}, and the weight {weight.dtype}.")
        dim = 0 if self.sequence_group is None else self.sequence_dim
        if self.sequence_group is not None and not (
            dim < input.dim() - 1 and -input.dim() <= dim != -1
        ):
            raise ArgumentError(f"An input of shape {list(input.shape)} has no sequence at {dim}.")
        bias = None if self.bias is None else self.bias.to(input.dtype)
        output: Tensor = _Linear.apply(input.movedim(dim, 0), weight, bias, self)
        return output.movedim(0, dim) if dim else output

    def _refuse_wrappers(self) -> None:
        """Raises under DDP or FSDP, which reduce `grad` and would never see a deferred gradient."""
        weight = self.weight
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return
        if fsdp.is_managed(self) or local_tensors.is_dtensor(weight) or not weight.is_leaf:
            raise StepError(
                "A DeferredLinear's weight must be a plain parameter: not FSDP's, a DTensor, or "
                "computed from others. To shard the state, use zero."
            )
        in_ddp = ddp_internals.is_in_forward()
        if in_ddp and not ((slot := slot_of(weight)) and slot.owner.under_ddp):
            raise StepError(
                "DDP does not average deferred gradients. Give the optimizer the DDP module and "
                "accumulate_in_fp32=True, or use zero or Parallel(data=group) in place of DDP."
            )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: DeferredLinear
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        # A hook on saved tensors may give back a copy, which has no `main_grad`.
        ctx.layer, ctx.param = layer, weight
        whole = layer.queue.gather(input, layer.sequence_group)()
        # Detached, since what comes next may write to it, which autograd forbids for a view.
        return F.linear(whole, weight.to(input.dtype), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise StepError("A DeferredLinear has no second derivative: create_graph is refused.")
        (input, weight), layer = ctx.saved_tensors, ctx.layer
        group = layer.sequence_group
        of_input = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_input = gradient.matmul(weight.to(gradient.dtype))
            if group is not None:
                whole, of_input = of_input.contiguous(), input.new_empty(input.shape)
                with communicator.reaching(group):
                    communicator.reduce_scatter_single(of_input, whole, group=group)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(-1, gradient.size(-1)).sum(0)
        if ctx.needs_input_grad[1]:
            accumulates = autograd.will_accumulate(ctx.next_functions[1][0])
            if accumulates is None:
                of_weight = torch.zeros_like(weight)
                Product(layer, ctx.param, input, gradient).add_to(
                    of_weight, layer.queue.gather(input, group)()
                )
            elif accumulates:
                layer.queue.put(Product(layer, ctx.param, input, gradient))
        return of_input, of_weight, of_bias, None

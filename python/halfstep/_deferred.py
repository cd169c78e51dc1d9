"""The queue of weight gradients that backward has left for later, and the optimizer's part."""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep import _local, _torch_comm
from halfstep._scratch import ScratchPool
from halfstep._values import integer, optional
from halfstep.errors import ArgumentError, StepError

# Every DeferredLinear, since a parameter has no way back to its layer. They are in the order in
# which they were made, so that all ranks drain their queues in the same.
_layers: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()
# On a `main_grad` that a queue made, to tell it from one of the caller's.
_IS_OURS = "_halfstep_deferred"
_WIDENS_ON_GPU = torch.__version__ >= "2.8"  # It compares as a version, not as text.


class Product:
    """One micro-batch's gradient of one weight, as its two factors."""

    def __init__(self, layer: Any, weight: Tensor, input: Tensor, gradient: Tensor) -> None:
        self.layer, self.weight = layer, weight
        self.input, self._gradient = input.detach(), gradient.detach()

    def keep(self) -> None:
        """A pipeline receives into its buffers again, and autograd may add to a gradient."""
        self.input, self._gradient = self.input.clone(), self._gradient.clone()

    def add_to(self, total: Tensor, whole_input: Tensor) -> None:
        left = self._gradient.reshape(-1, total.size(0)).t()
        right = whole_input.reshape(-1, total.size(1))
        widens = (left.itemsize, total.dtype) == (2, torch.float32)
        if widens and left.is_cuda and _WIDENS_ON_GPU:
            total += torch.mm(left, right, out_dtype=torch.float32)
        else:
            total.addmm_(left.to(total.dtype), right.to(total.dtype))


class GradientQueue:
    """Holds weight gradients until there is time for them. Any number of layers may share it.

    Past `limit` entries, backward works off the oldest. With 0 nothing waits.
    """

    def __init__(self, limit: int = 16) -> None:
        self.limit = integer("limit", limit)
        if self.limit < 0:
            raise ArgumentError(f"A queue's limit must be >= 0, not {limit}.")
        self._products: deque[Product] = deque()
        self._scratch = ScratchPool()

    def __len__(self) -> int:
        return len(self._products)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.limit,)  # Like `grad`, its entries stay behind.

    def drain(self, count: int | None = None) -> int:
        """Adds the oldest `count` entries, or all, to their weights' `main_grad`. Says how many.

        With sequence parallelism it is collective.
        """
        if (count := optional(integer, "count", count)) is not None and count < 0:
            raise ArgumentError(f"count must be >= 0 or None, not {count}.")
        done = self._work_off(len(self) if count is None else min(count, len(self)))
        for weight in done:
            _take_in_grad(weight)
        return len(done)

    def put(self, product: Product) -> None:
        # From now on, so that ZeRO does not take a tied weight's `grad` for all of it.
        _main_grad(product.layer, product.weight)
        if self.limit > 0:
            product.keep()
        self._products.append(product)
        self._work_off(len(self) - self.limit)

    def gather(
        self, part: Tensor, group: "dist.ProcessGroup | None", turn: int = 0
    ) -> Callable[[], Tensor]:
        """Starts to gather the sequence into one of two buffers. The result waits for it."""
        if group is None:
            return lambda: part
        shape = (group.size() * len(part), *part.shape[1:])
        whole = self._scratch.get(f"input {turn % 2}", shape, part.dtype, part.device)
        with _torch_comm.reaching(group):
            work = _torch_comm.all_gather_single(
                whole, part.detach().contiguous(), group=group, async_op=True
            )

        def wait() -> Tensor:
            with _torch_comm.reaching(group):
                work.wait()
            return whole

        return wait

    @torch.no_grad()
    def _work_off(self, count: int) -> list[Tensor]:
        due = self._products
        done = []
        for turn in range(count):
            if turn == 0:
                arriving = self.gather(due[0].input, due[0].layer.sequence_group)
            whole = arriving()
            if turn + 1 < count:
                arriving = self.gather(due[1].input, due[1].layer.sequence_group, turn + 1)
            with torch.autocast(whole.device.type, enabled=False):
                due[0].add_to(_main_grad(due[0].layer, due[0].weight), whole)
            done.append(due.popleft().weight)
        return done

    def _drop(self, is_meant: Callable[[Tensor], bool]) -> None:
        self._products = deque(p for p in self._products if not is_meant(p.weight))


def _dtype_for(layer: Any, weight: Tensor) -> torch.dtype:
    wanted = torch.float32 if weight in _local.summed else layer.main_grad_dtype or weight.dtype
    return torch.promote_types(wanted, weight.dtype)


def _main_grad(layer: Any, weight: Any) -> Tensor:
    if getattr(weight, "main_grad", None) is None:
        weight.main_grad = torch.zeros_like(weight, dtype=_dtype_for(layer, weight))
        setattr(weight.main_grad, _IS_OURS, True)
    main: Tensor = weight.main_grad
    return main


@torch.no_grad()
def _take_in_grad(weight: Any) -> None:
    """A tied weight has a `grad` from its other uses, which a step would not read."""
    if weight.grad is not None:
        weight.main_grad += weight.grad
        weight.grad = None


def _layers_of(is_meant: Callable[[Tensor], bool]) -> list[Any]:
    return [layer for layer in list(_layers) if is_meant(layer._parameters.get("weight"))]


def main_grad_dtype(param: Tensor) -> torch.dtype | None:
    found = _layers_of(lambda weight: weight is param)
    return _dtype_for(found[0], param) if found else None


def settle(is_meant: Callable[[Tensor], bool]) -> None:
    """Leaves all of these parameters' gradients in `main_grad`."""
    for layer in _layers_of(is_meant):
        layer.queue.drain()
        if layer.weight.grad is not None:
            _main_grad(layer, layer.weight)
            _take_in_grad(layer.weight)


def use_up(is_meant: Callable[[Tensor], bool], sums: bool = True) -> None:
    """Drops what is queued for them, and the sums. A module's `zero_grad` would not."""
    for layer in _layers_of(is_meant):
        layer.queue._drop(is_meant)
        if sums and _has_our_sum(layer.weight):
            del layer.weight.main_grad


def _has_our_sum(weight: Tensor) -> bool:
    return hasattr(getattr(weight, "main_grad", None), _IS_OURS)


def register(layer: Any) -> None:
    _layers[layer] = None
    _watch_other_optimizers()


@functools.cache
def _watch_other_optimizers() -> None:
    def refuse(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if hasattr(optimizer, "_link") or not _layers:
            return
        if any(_has_our_sum(p) for group in optimizer.param_groups for p in group["params"]):
            raise StepError(
                f"{type(optimizer).__name__} does not read the main_grad of a DeferredLinear. Use "
                "one of halfstep's optimizers, or halfstep.wrap."
            )

    register_optimizer_step_pre_hook(refuse)

"""The queue of weight gradients that backward has left for later, and the optimizer's part."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep._torch import local_tensors
from halfstep._torch.module_tables import parameters_of
from halfstep._values import integer, optional
from halfstep.distributed import communicator
from halfstep.errors import ArgumentError, StepError
from halfstep.ops.scratch import ScratchPool
from halfstep.optim.gradients.gradient import Gradient
from halfstep.optim.gradients.placeholder import Placeholder
from halfstep.optim.gradients.slot import slot_of

# Every DeferredLinear, since a parameter has no way back to its layer. They are in the order in
# which they were made, so that all ranks drain their queues in the same order.
_layers: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()
_layers_made = 0
# Set on a `main_grad` that a queue made for a weight that no halfstep optimizer has.
_IS_OURS = "_halfstep_deferred"
_WIDENS_ON_GPU = torch.__version__ >= "2.8"  # A TorchVersion compares as a version.


class Product:
    """One micro-batch's gradient of one weight, as its two factors."""

    def __init__(self, layer: Any, weight: Tensor, input: Tensor, gradient: Tensor) -> None:
        self.layer, self.weight = layer, weight
        self.input, self._gradient = input.detach(), gradient.detach()
        self.total: Callable[[], Tensor | None] = lambda: _main_grad(layer, weight)
        """Returns the sum that this product is added to, or None if that has been cleared."""

    def keep(self) -> None:
        """Copies both factors: a pipeline reuses its buffers, and autograd may add in place."""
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
        return type(self), (self.limit,)  # Like `grad`, the entries are not pickled.

    def drain(self, count: int | None = None) -> int:
        """Adds the oldest `count` entries, or all, to their weights' `main_grad`. Says how many.

        With sequence parallelism it is collective.
        """
        if (count := optional(integer, "count", count)) is not None and count < 0:
            raise ArgumentError(f"count must be >= 0 or None, not {count}.")
        done = self._work_off(len(self) if count is None else min(count, len(self)))
        for weight in filter(_has_no_owner, done):
            _take_in_grad(weight)
        return len(done)

    def put(self, product: Product) -> None:
        slot = slot_of(product.weight)
        if slot is None or slot.is_callers():
            product.total()
        else:
            product.total = weakref.ref(slot.total())
            slot.queues[self] = None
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
        with communicator.reaching(group):
            work = communicator.all_gather_single(
                whole, part.detach().contiguous(), group=group, async_op=True
            )

        def wait() -> Tensor:
            with communicator.reaching(group):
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
            if (total := due[0].total()) is not None:
                with torch.autocast(whole.device.type, enabled=False):
                    due[0].add_to(total, whole)
            done.append(due.popleft().weight)
        return done

    def _drop(self, is_meant: Callable[[Tensor], bool]) -> None:
        self._products = deque(p for p in self._products if not is_meant(p.weight))


def _dtype_for(layer: Any, weight: Tensor) -> torch.dtype:
    return torch.promote_types(layer.main_grad_dtype or weight.dtype, weight.dtype)


def _has_no_owner(weight: Tensor) -> bool:
    return (slot := slot_of(weight)) is None or slot.is_callers()


def _main_grad(layer: Any, weight: Any) -> Tensor:
    if getattr(weight, "main_grad", None) is None:
        weight.main_grad = torch.zeros_like(weight, dtype=_dtype_for(layer, weight))
        setattr(weight.main_grad, _IS_OURS, True)
    main: Tensor = weight.main_grad
    return main


@torch.no_grad()
def _take_in_grad(weight: Any) -> None:
    """Moves a tied weight's `grad` from its other uses into `main_grad`, which a step reads."""
    if weight.grad is not None and local_tensors.foreign_main_grad(weight) is not None:
        weight.main_grad += weight.grad
        weight.grad = None


def _layers_of(params: Iterable[Tensor]) -> list[Any]:
    if not _layers:
        return []
    wanted = set(map(id, params))
    return [layer for layer in list(_layers) if id(parameters_of(layer).get("weight")) in wanted]


def layers_made() -> int:
    return _layers_made


def dtype_of(weight: Tensor) -> torch.dtype | None:
    """The dtype of the weight's gradient sum, or None if it is not a deferred weight."""
    return next((_dtype_for(layer, weight) for layer in _layers_of([weight])), None)


def users_main_grad(holder: Any) -> Tensor | None:
    """The `main_grad` of a parameter, unless halfstep put it there."""
    return None if _has_our_sum(holder) else local_tensors.foreign_main_grad(holder)


def finalize_gradients(params: Iterable[Tensor]) -> None:
    """Computes all deferred gradients that are queued for `params`."""
    for layer in _layers_of(params):
        layer.queue.drain()
        if _has_no_owner(layer.weight):
            _take_in_grad(layer.weight)


def discard(params: Iterable[Tensor]) -> None:
    layers = _layers_of(params)
    weights = {id(layer.weight) for layer in layers}
    for queue in {layer.queue for layer in layers}:
        queue._drop(lambda weight: id(weight) in weights)


def move_sum_to_grad(weight: Any) -> None:
    """Moves a queue's `main_grad` into `grad`, for an optimizer built after a backward pass."""
    if _has_our_sum(weight):
        finalize_gradients([weight])
        total = vars(weight).pop("main_grad")
        weight.grad = Placeholder.of(Gradient(total, local_tensors.grad_dtype(weight), total))


def _has_our_sum(weight: Tensor) -> bool:
    return hasattr(getattr(weight, "main_grad", None), _IS_OURS)


def register(layer: Any) -> None:
    global _layers_made
    _layers[layer] = None
    _layers_made += 1
    _watch_other_optimizers()


@functools.cache
def _watch_other_optimizers() -> None:
    def refuse(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if hasattr(optimizer, "_engine") or not _layers:
            return
        if any(_has_our_sum(p) for group in optimizer.param_groups for p in group["params"]):
            raise StepError(
                f"{type(optimizer).__name__} does not read the main_grad of a DeferredLinear. Use "
                "one of halfstep's optimizers, or halfstep.wrap."
            )

    register_optimizer_step_pre_hook(refuse)

"""Finds out by trial what a wrapped rule's update depends on, and refuses a layout that breaks it.

A twin of the optimizer takes a few steps on small tensors, and then again with some values changed.
What must not depend on those values has to come out with the same bits.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep._torch import fsdp, local_tensors
from halfstep._torch.process_groups import CollectiveCalledError, NoCollectives
from halfstep.distributed import communicator, param_attributes
from halfstep.distributed.parallel import Parallel
from halfstep.distributed.placement import placed
from halfstep.errors import ArgumentError
from halfstep.optim.wrap import standins
from halfstep.optim.wrap.standins import Inner
from halfstep.optim.wrap.twin import make_twin, step_twin

# Rules that estimate a learning rate first move it after a few steps.
_STEPS = 6
# Other rules change after a warm-up, or at round numbers of steps.
_LATE_STEPS = range(99_998, 100_002)
_SIDE = 4

# A parameter, and the shape of a tensor that is tried in its place.
_Sample = tuple[Tensor, Sequence[int]]


class _Finding(Enum):
    INDEPENDENT = 0
    DEPENDENT = 1
    COMMUNICATES = 2


def check_layout(inner: Inner, parallel: Parallel | None, shards_state: bool) -> None:
    """Raises if the layout breaks the rule. Local. `shards_state` means ZeRO on several ranks."""
    kind = type(inner).__name__
    pieces = _samples(inner, lambda param: _is_piece(param, parallel))
    # A rule that communicates is taken to know how the tensors were cut.
    if pieces and _try(inner, pieces, within=True) is _Finding.DEPENDENT:
        raise ArgumentError(
            f"{kind}'s update of an element depends on other elements, and this rank has only a "
            "piece of some parameters (FSDP1, or split by hand). Use FSDP2 or DTensors, or give "
            "those parameters to an elementwise rule."
        )
    if not shards_state or type(inner).__module__.startswith("torch.optim."):
        return
    finding = _try(inner, _samples(inner, lambda _: True), within=False)
    if finding is not _Finding.INDEPENDENT:
        cause = (
            "communicates with other ranks in its step"
            if finding is _Finding.COMMUNICATES
            else "takes statistics over all its parameters"
        )
        raise ArgumentError(
            f"{kind} {cause}, and under ZeRO each rank steps only some of them. In place of "
            "zero, use DDP or parallel=halfstep.Parallel(data=group)."
        )


def _is_flattened(param: Tensor) -> bool:
    flat = fsdp.is_fsdp1(param) and param.dim() == 1 and communicator.several_ranks()
    return flat or hasattr(param, local_tensors.SHARD)


def _is_piece(param: Tensor, parallel: Parallel | None) -> bool:
    if local_tensors.is_dtensor(param):
        return False
    if _is_flattened(param):
        return True
    if (part := placed(param)[1]) is not None and part.shape is not None:
        # Each of a stack of experts is whole.
        whole = part.shape if part.flat else part.shape[len(part.shape) - param.dim() :]
        return param.numel() < math.prod(whole)
    if parallel is None or parallel.tensor is None or not param_attributes.is_split(param):
        return False
    return dist.get_world_size(communicator.as_group(parallel.tensor)) > 1


def _samples(inner: Inner, wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    """The smallest wanted parameter per group and number of dimensions, on which rules branch."""
    found: dict[tuple[int, int], Tensor] = {}
    for number, group in enumerate(inner.param_groups):
        for param in sorted(
            filter(wanted, group["params"]), key=lambda p: (p.numel() < 2, p.numel())
        ):
            found.setdefault((number, param.dim()), param)
    return list(found.values())


def _try(inner: Inner, params: list[Tensor], within: bool) -> _Finding:
    """Whether an update depends on other tensors, or if `within`, on any other element."""
    small: list[_Sample] = [(p, (_SIDE,) * min(p.dim(), 5)) for p in params]
    small += [(p, (_SIDE, _SIDE)) for p in params if within and _is_flattened(p)]
    # The real shapes, for a rule with state or tables that fit no others.
    real: list[_Sample] = [(p, local_tensors.weight_of(p).shape) for p in params]
    for samples in (small, real):
        try:
            with warnings.catch_warnings(), NoCollectives():  # type: ignore[no-untyped-call]
                warnings.simplefilter("ignore")
                first, second = (_run(inner, samples, within, vary) for vary in (False, True))
        except CollectiveCalledError:
            return _Finding.COMMUNICATES
        except Exception:
            continue
        same = all(map(torch.equal, first, second))
        return _Finding.INDEPENDENT if same else _Finding.DEPENDENT
    return _Finding.INDEPENDENT  # The rule cannot step these tensors, as the step will say.


def _run(inner: Inner, samples: list[_Sample], within: bool, vary: bool) -> list[Tensor]:
    """Steps two copies of each sample, one watched and one varied. Returns the watched."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int], device: torch.device, watched: bool) -> Tensor:
        values, others = torch.randn(2, *shape, generator=generator, device="cpu").float()
        if vary and (within or not watched):
            others *= 100
            others.view(-1)[: int(watched)] = values.view(-1)[: int(watched)]
            values = others
        drawn: Tensor = values.to(device, copy=True)
        return drawn

    pairs, gradients = [], []
    for watched in (True, False):
        for param, shape in samples:
            # Small weights show the smallest change of a step.
            tensor = (draw(shape, param.device, watched) * 1e-3).requires_grad_()
            standins.copy_attributes(param, tensor)
            pairs.append((param, tensor))
            gradients.append(draw(shape, param.device, watched))
    twin = make_twin(inner, pairs)
    for param, tensor in pairs:
        if entry := inner.state.get(param):
            twin.state[tensor] = {k: _fitted(v, param, tensor) for k, v in entry.items()}
    for group in twin.param_groups:
        if group.get("lr") is not None and group["lr"] == 0:  # A warm-up starts at 0.
            group["lr"] = group["lr"] + (group.get("initial_lr") or 1e-2)

    def take(steps: Sequence[int]) -> list[Tensor]:
        for step in steps:
            for (_, tensor), gradient in zip(pairs, gradients, strict=True):
                tensor.grad = gradient * (1 + step % _STEPS / 4)
            step_twin(twin, step)
        return [tensor.detach().flatten().nan_to_num() for _, tensor in pairs[: len(samples)]]

    take(range(_STEPS - 1))
    counters = _Counters(twin)
    results = take([_STEPS - 1])
    try:
        if counters.advance(_LATE_STEPS.start - _STEPS):
            results += take(_LATE_STEPS)
    except CollectiveCalledError:
        raise
    except Exception:
        pass  # The rule's schedule may end sooner. What the first steps showed still holds.
    return [result[:1] for result in results] if within else results


def _fitted(value: Any, param: Tensor, tensor: Tensor) -> Any:
    """A copy of a value of the parameter's state, for `tensor`. Some rules make state at once."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    local = local_tensors.weight_of(value).detach()
    if local.dim() == 0 or local.shape != local_tensors.weight_of(param).shape:
        return local.clone()
    dtype = tensor.dtype if local.is_floating_point() else local.dtype
    first = local[(0,) * local.dim()].item() if local.numel() else 0
    return torch.full(tensor.shape, first, dtype=dtype, device=local.device)


class _Counters:
    """A twin optimizer's step counters. Build this before a step, and call `advance` after."""

    def __init__(self, twin: Inner) -> None:
        self._before = list(_numbers(twin))

    def advance(self, steps: int) -> bool:
        """Adds `steps` to each number that the step raised by 1. Returns whether there is any."""
        found = [(d, key) for d, key, old in self._before if _number(d.get(key)) == old + 1]
        for holder, key in found:
            holder[key] = holder[key] + steps
        return bool(found)


def _numbers(twin: Inner) -> Iterator[tuple[dict[Any, Any], Any, float]]:
    holders: list[Any] = [vars(twin), *twin.param_groups, twin.state, *twin.state.values()]
    for holder in holders:
        for key, value in holder.items() if isinstance(holder, dict) else ():
            if (number := _number(value)) is not None:
                yield holder, key, number


def _number(value: Any) -> float | None:
    if type(value) is Tensor and value.numel() == 1:
        value = value.item()
    return value if type(value) in (int, float) else None

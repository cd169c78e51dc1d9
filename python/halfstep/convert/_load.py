"""Checks a matched run on every rank, then loads it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import _native
from halfstep._torch import local_tensors
from halfstep._values import integer, number
from halfstep.convert._adam import check_dense
from halfstep.convert._run import DynamicScale, Moments, Run, Saved
from halfstep.distributed.parallel import raise_on_all_ranks
from halfstep.errors import ArgumentError, ArgumentTypeError, CheckpointError, Error
from halfstep.loss_scale import DynamicLossScale, load_scale, save_scale
from halfstep.optim import state_entries
from halfstep.optim.formats import RULES, rule_of
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.run_state import RUN_KEY, save_run

_log = logging.getLogger("halfstep")
_SAMPLED = 16  # How many leading elements identify a weight in `_check_order`.


def load_run(opt: Optimizer, match: Callable[[], Run]) -> None:
    """Collective. Nothing changes until `match` and all checks have passed on all ranks."""
    if not isinstance(opt, Optimizer):
        raise ArgumentTypeError(f"opt must be a halfstep optimizer, not a {torch.typename(opt)}.")
    if any(rule_of(group, opt._RULE).name != "adamw" for group in opt.param_groups):
        raise ArgumentTypeError(
            f"opt must be halfstep's AdamW or Adam with no other rule, not {type(opt).__name__}."
        )
    try:
        with raise_on_all_ranks(opt._world()):
            opt.wait()
            # A loss scale of "auto" must see a model.half() that came after the constructor.
            opt._engine.rebuild(opt.param_groups, opt.state)
            run = match()
            state_dict = _state_dict(opt, run)
    except ArgumentError as error:
        raise CheckpointError(str(error)) from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        if isinstance(error, Error):
            raise
        raise CheckpointError(
            f"The checkpoint is not in the layout of its library: {error!r}"
        ) from error

    lrs = [group["lr"] for group in opt.param_groups]
    opt.load_state_dict(state_dict)
    with torch.no_grad():
        for param, saved in run.state.items():
            if saved.master is not None:
                _set_weight(local_tensors.weight_of(param), saved.master)
        for tensor, value in run.copies:
            tensor.copy_(value)
        for group, lr in zip(opt.param_groups, lrs, strict=True):
            # A CUDA graph or a scheduler may hold the tensor.
            if isinstance(lr, Tensor):
                group["lr"] = lr.fill_(number("lr", group["lr"]))
    _warn_of_differences(opt, run)


def _state_dict(opt: Optimizer, run: Run) -> dict[str, Any]:
    engine = opt._engine.native
    groups = []
    for index, live in enumerate(opt.param_groups):
        group = live | run.settings.get(index, {})
        opt._check_group(group)
        group.pop("param_names", None)
        groups.append(group | {"params": [engine.index_of(param) for param in live["params"]]})
    state, masters = {}, []
    for index, param in enumerate(engine.params()):
        if (saved := run.state.get(param)) is not None:
            name, weight = engine.name(index), local_tensors.weight_of(param)
            state[index] = _entry(name, weight, saved)
            if saved.master is not None:
                masters.append((name, weight, saved.master))
    _check_order(masters)
    before = engine.run_state()
    scale, pinned = before.loss_scale, before.loss_scale_override
    if isinstance(run.scale, DynamicScale):
        if scale is not None:
            scale, pinned = _continued(run.scale, scale), None
    elif run.scale not in (None, 1) and (scale is not None or run.scale != opt.loss_scale):
        pinned = DynamicLossScale(init_scale=run.scale).scale  # Checks the range.
    taken = max((entry["step"] for entry in state.values()), default=0)
    steps = taken if run.steps is None else max(integer("The count of steps", run.steps), 0)
    groups[0][RUN_KEY] = save_run(_native.RunState(steps, 0, scale, pinned))
    return {"state": state, "param_groups": groups}


def _entry(name: str, weight: Tensor, saved: Saved) -> dict[str, Any]:
    zeros = torch.zeros(()).expand(weight.shape)
    moments = saved.moments or Moments(0, zeros, zeros)
    entry = dict(vars(moments))
    if saved.master is not None:
        check_dense(f"The saved master of '{name}'", saved.master)
        _check_master(name, weight, saved.master)
        entry |= _state_of_master(weight, saved.master)
    state_entries.check_entry(name, weight, entry, None, RULES["adamw"])
    return entry


def _continued(saved: DynamicScale, live: _native.DynamicLossScale) -> _native.DynamicLossScale:
    """The saved scale. Missing settings come from the live scale if the policies match."""
    base = save_scale(live)
    if base["policy"] != saved.policy:
        base = DynamicLossScale(saved.policy).state_dict()
    values = base | saved.settings | {"init_scale": None}
    left = saved.hysteresis_left
    if saved.overflows is not None:
        left = integer("hysteresis", values["hysteresis"]) - saved.overflows
    counters = {"clean_steps": saved.clean_steps, "hysteresis_left": max(left, 1)}
    return load_scale(values | counters | {"scale": saved.scale})


def _warn_of_differences(opt: Optimizer, run: Run) -> None:
    """Warns of settings that differ from the run's, and that a load does not change."""
    if isinstance(run.scale, DynamicScale) and opt._engine.native.run_state().loss_scale is None:
        _log.warning(
            "The run had a dynamic loss scale, at %g, and this optimizer has none. To continue "
            "it, give the optimizer loss_scale='dynamic'.",
            run.scale.scale,
        )
    limit = opt.max_grad_norm
    if run.max_grad_norm is not None and run.max_grad_norm != (limit or 0):
        theirs = run.max_grad_norm or None
        _log.warning("The run had max_grad_norm=%s, and this optimizer has %s.", theirs, limit)


# Splitting a float32 master into a weight and its state, as src/math/master.h defines them.


def _check_master(name: str, weight: Tensor, master: Tensor) -> None:
    """Validates a saved master, so that the functions below need not saturate."""
    if master.shape != weight.shape or master.dtype != torch.float32:
        raise CheckpointError(
            f"The saved master of '{name}' is {master.dtype} of shape {list(master.shape)}, "
            f"and must be torch.float32 of shape {list(weight.shape)}."
        )
    for extreme in torch.aminmax(master.detach()) if master.numel() else ():
        if not extreme.to(weight.dtype).isfinite():
            raise CheckpointError(
                f"The saved master of '{name}' holds {extreme.item()}, which is not finite in "
                f"{weight.dtype}. If the run had diverged, use an earlier checkpoint."
            )


def _state_of_master(weight: Tensor, master: Tensor) -> dict[str, Tensor]:
    """The state that the optimizer keeps beside `weight`, as a view of `master`."""
    if weight.dtype == torch.float16:
        return {"master": master.detach()}
    if weight.dtype == torch.bfloat16:
        # The remainder is the low half of the bits, which comes first in memory.
        halves = master.detach().contiguous().unsqueeze(-1).view(torch.int16)
        return {"master_remainder": halves[..., 0]}
    return {}


def _set_weight(weight: Tensor, master: Tensor) -> None:
    if weight.dtype == torch.bfloat16:
        # Half away from zero, where a cast would round ties to even.
        rounded = (master.detach().view(torch.int32) + 0x8000).bitwise_and_(-0x10000)
        master = rounded.view(torch.float32)
    weight.copy_(master)


def _check_order(matched: Sequence[tuple[str, Tensor, Tensor]]) -> None:
    """Raises if a weight matches another's master. Items are (name, weight, saved master).

    The model has the run's weights, so each is its own master, rounded. That shows a wrong order
    where the shapes cannot.
    """
    by_sample = {_sample(master, weight): (name, master) for name, weight, master in matched}
    for name, weight, master in matched:
        other, theirs = by_sample.get(_sample(weight, weight), (name, master))
        if other == name or _is_rounded(weight, master) or not _is_rounded(weight, theirs):
            continue
        # Equal constants, such as new biases, prove nothing.
        if bool((weight != weight[(0,) * weight.dim()]).any()):
            raise CheckpointError(
                f"The model's '{name}' has the values that the checkpoint has in the place of "
                f"'{other}'. It has no names, so the optimizer needs the run's parameters in the "
                "run's order."
            )


def _sample(values: Tensor, weight: Tensor) -> tuple[object, ...]:
    first = values.detach().reshape(-1)[:_SAMPLED].to(weight.dtype)
    return (weight.shape, weight.dtype, *first.tolist())


def _is_rounded(weight: Tensor, master: Tensor) -> bool:
    rounded = master.to(weight.device, weight.dtype).reshape(weight.shape)
    return torch.allclose(weight.detach(), rounded, rtol=torch.finfo(weight.dtype).eps, atol=0)

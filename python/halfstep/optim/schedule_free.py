"""`ScheduleFreeAdamW`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from halfstep import _native
from halfstep._params import Group, Params
from halfstep._torch import dcp_calls, fsdp, local_tensors
from halfstep._torch.compiler import never_compiled
from halfstep._values import number
from halfstep.distributed.interrupts import Uninterrupted
from halfstep.distributed.parallel import raise_on_all_ranks
from halfstep.errors import ArgumentError, StepError
from halfstep.optim.conventions import checked_params
from halfstep.optim.engine import Engine, State
from halfstep.optim.keywords import Keywords, with_keywords
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.state_entries import copy_array, set_master
from halfstep.optim.update import Update

# The key of y in a parameter's state, while its master is x.
_KEPT = "train_master"


class _WithKeptMasters(Update):
    def add_optional_state(self, engine: Engine, groups: list[Group], state: State) -> None:
        super().add_optional_state(engine, groups, state)
        _keep_room(engine, state, True)

    def start_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The `schedulefree` package counts steps only in its groups, and starts lr_max at -1."""
        groups, state = saved.get("param_groups"), saved.get("state")
        if not (isinstance(groups, list) and isinstance(state, dict)):
            return saved
        groups, state = [*groups], {**state}
        for index, group in enumerate(groups):
            if not isinstance(group, dict) or "k" not in group:
                continue
            groups[index] = group | ({"lr_max": 0.0} if group.get("lr_max") == -1 else {})
            for key in group.get("params", ()):
                if isinstance(entry := state.get(key), dict) and "z" in entry:
                    state[key] = {"step": group["k"], **entry}
        return saved | {"param_groups": groups, "state": state}


@with_keywords
class ScheduleFreeAdamW(Optimizer):
    """Schedule-free AdamW (Defazio et al., 2024), which needs no learning-rate schedule.

    It takes the arguments of `schedulefree.AdamWScheduleFree`. The model trains at y and is
    evaluated at the average x. The optimizer starts in eval mode: call `train()` before training,
    and `eval()` before evaluating or exporting. At step t, with the gradient g::

        v = beta2 * v + (1 - beta2) * g^2
        z = z - lr * (g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * y)
        x = (1 - c) * x + c * z
        y = beta1 * x + (1 - beta1) * z

    Step t has the weight `t^r * (the largest lr so far)^weight_lr_power`, and c is that weight
    divided by the sum of all steps' weights so far. The state holds `z`, and v as `exp_avg_sq`.

    Args:
        params: a module, a list of modules, or parameters, named parameters or groups.
        lr: the learning rate.
        betas: beta1, which must be above 0, and beta2.
        eps: the term added to the denominator.
        weight_decay: the weight decay, which is taken at y.
        warmup_steps: the number of steps over which the learning rate grows linearly to `lr`.
        r: the power of the step number in a step's weight.
        weight_lr_power: the power of the learning rate in a step's weight.
        foreach: accepted for compatibility, and ignored.
        maximize: whether to maximise the objective.
    """

    _RULE = "schedule_free"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "foreach": foreach,
            "maximize": maximize,
        }
        progress = {"k": 0, "lr_max": 0.0, "weight_sum": 0.0, "scheduled_lr": 0.0}
        super().__init__(
            checked_params(params), defaults | progress | {"train_mode": False}, **keywords
        )

    def _make_update(self) -> Update:
        return _WithKeptMasters()

    def _check_kind(self, group: Group) -> None:
        betas = group.get("betas")
        if self._is_own(group) and isinstance(betas, list | tuple) and [*betas[:1]] == [0]:
            raise ArgumentError("With betas[0] = 0 the weights do not tell the average. Use more.")

    def _is_own(self, group: Group) -> bool:
        return bool(group.get("rule", self._RULE) == self._RULE)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as in torch. The group starts in the optimizer's current mode."""
        super().add_param_group(param_group)
        if hasattr(self, "_engine"):
            param_group["train_mode"] = self.param_groups[0]["train_mode"]

    @never_compiled
    def _step(self, grad_multiplier: float) -> None:
        if not self.state and dcp_calls.is_priming():
            return super()._step(grad_multiplier)
        if not all(group["train_mode"] for group in self.param_groups):
            raise StepError(
                "The optimizer is not in train mode. Call its train() before training, and its "
                "eval() before evaluating."
            )
        if any(_KEPT in entry for entry in self.state.values()):
            self._sync()
            _keep_room(self._engine, self.state, False)
        with Uninterrupted():
            super()._step(grad_multiplier)
            for index, group in enumerate(self.param_groups):
                now = self._engine.native.group(index)
                if self._is_own(group) and now["k"] > group["k"]:
                    group.update(
                        k=int(now["k"]), lr_max=now["lr_max"], weight_sum=now["weight_sum"]
                    )
                    warmed = min(1, now["k"] / max(now["warmup_steps"], 1))
                    group["scheduled_lr"] = number("lr", group["lr"]) * warmed
        return None

    @never_compiled
    def train(self) -> None:
        """Switches to train mode: the model gets back the training weights y, bit for bit.

        A weight that you edited since `eval()` becomes the new average x. Under ZeRO, all ranks
        must call it.
        """

        def to_y(x: Tensor, z: Tensor, kept: Tensor | None, beta: float) -> Tensor:
            y = _between(x, z, 1 - beta)
            return y if kept is None else torch.where(_between(kept, z, 1 - 1 / beta) == x, kept, y)

        self._switch(True, to_y)

    @never_compiled
    def eval(self) -> None:
        """Switches to eval mode: the model gets the average x, and `step()` raises `StepError`.

        Until `train()`, the optimizer keeps y in 4 more bytes per parameter. Under ZeRO, all ranks
        must call it.
        """
        self._switch(False, lambda y, z, _, beta: _between(y, z, 1 - 1 / beta))

    @torch.no_grad()
    def _switch(
        self, training: bool, move: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    ) -> None:
        if all(group["train_mode"] == training for group in self.param_groups):
            return
        self._follow_device()
        engine = self._engine
        with raise_on_all_ranks(self._world() if self._distribution.zero else _native.Alone()):
            self.wait()
            native = self._sync()
            fsdp.reshard(engine.params, engine.names.modules())
            if not training:
                _keep_room(engine, self.state, True)
        with Uninterrupted():
            for group in self.param_groups:
                moves = self._is_own(group) and group["train_mode"] != training
                for param in group["params"] if moves else ():
                    index = native.index_of(param)
                    assert index is not None
                    engine.bind_weight(index, self.param_groups, self.state)
                    if not (whole := native.whole_state(index)) or not whole["step"]:
                        continue
                    master, weight = native.master(index), local_tensors.weight_of(param)
                    z, kept = (_like(master, whole.get(key)) for key in ("z", _KEPT))
                    moved = move(master, z, kept, number("beta", group["betas"][0]))
                    live, shard = native.state(index), native.shard(index)
                    if not training:
                        copy_array(live[_KEPT], master, shard)
                    pairs = torch.view_as_real(weight) if weight.is_complex() else weight
                    set_master(pairs, live, moved, shard)
                group["train_mode"] = training
            if training:
                _keep_room(engine, self.state, False)
        torch.clear_autocast_cache()


def _keep_room(engine: Engine, state: State, keep: bool) -> None:
    indices = range(len(engine.params))
    own = [index for index in indices if _KEPT in engine.rule_at(index).moments]
    engine.native.keep_spare_moments(own, keep)
    engine.show_changes(state)


def _like(master: Tensor, array: Any) -> Any:
    """An array of the state on the master's device, and as pairs if it is complex."""
    if array is None:
        return None
    return (torch.view_as_real(array) if array.is_complex() else array).to(master.device)


def _between(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """Unlike `lerp`, it rounds alike on all devices."""
    return start + (end - start) * weight

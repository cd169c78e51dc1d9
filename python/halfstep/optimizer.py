"""The torch.optim.Optimizer around the C++ step, whatever the update rule."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from halfstep import _cuda, _groups, _native, _state
from halfstep._groups import Group, Models, Params
from halfstep._names import Names
from halfstep._values import fields, integer, number, optional
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.loss_scale import DynamicLossScale
from halfstep.report import Report, make_report

Loss = TypeVar("Loss")

_log = logging.getLogger("halfstep")


class Optimizer(torch.optim.Optimizer):
    """`param_groups` and `state` are the truth, as in torch.

    Schedulers and trainers edit both freely, so each call first brings the engine in line.
    """

    def __init__(
        self,
        params: Params,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None,
        norm_type: float | str,
        clip_per_group: bool,
        loss_scale: float | str | DynamicLossScale | None,
        max_skipped_steps: int | None,
        offload: bool,
        model: Models | None,
    ) -> None:
        self._hyperparameters(defaults)
        self._options: dict[str, Any] = {
            "max_grad_norm": optional(number, "max_grad_norm", max_grad_norm),
            "norm_type": torch.inf if norm_type == "inf" else number("norm_type", norm_type),
            "clip_per_group": bool(clip_per_group),
            "max_skipped_steps": optional(integer, "max_skipped_steps", max_skipped_steps),
            "offload": bool(offload),
        }
        self._scale = _choose_scale(loss_scale)
        groups, modules = _groups.split(params)
        self._names = Names(_groups.as_modules(model) or modules)
        # torch's constructor hands each group to add_param_group.
        super().__init__([{"params": []}], defaults)
        for group in groups:
            self.param_groups.append(_groups.complete(group, defaults, self.param_groups))
        self._start_engine()
        # As in torch, the caller's dicts are the groups, so later edits through them count.
        for given, group in zip(groups, self.param_groups, strict=True):
            given.update(group)
        self.param_groups = groups

    def _hyperparameters(self, group: Mapping[str, Any]) -> _native.Hyperparameters:
        """The rule's settings in `group`, checked."""
        raise NotImplementedError

    # The step.

    def scale_loss(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, in float32 or wider."""
        if not isinstance(loss, Tensor):
            raise ArgumentTypeError(f"The loss must be a tensor, not {type(loss).__name__}.")
        if self._scale is None and not self.state:
            # "auto" must see a model.half() that came after the constructor.
            self._rebuild()
        scale = self._on_stream().begin_backward()
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        # A copy, since the graph keeps it and the next step changes the scale in place.
        return wide if scale is None else wide * scale.to(wide.device, wide.dtype, copy=True)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Backward of the scaled loss. Takes `retain_graph`, `create_graph` and the like."""
        self.scale_loss(loss).backward(**kwargs)

    @overload
    def step(self, closure: None = None, *, grad_multiplier: float = 1.0) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss], *, grad_multiplier: float = 1.0) -> Loss: ...
    def step(
        self, closure: Callable[[], Loss] | None = None, *, grad_multiplier: float = 1.0
    ) -> Loss | None:
        """Unscales, checks, clips and updates, or skips. `report` tells which.

        `grad_multiplier` acts on the gradients before the norm is taken.
        """
        multiplier = number("grad_multiplier", grad_multiplier)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        engine = self._sync()
        while (bound := engine.bind()) is None:
            self._rebuild()
        self._send_hyperparameters()
        threads = torch.get_num_threads()
        if fresh := engine.prepare(multiplier, threads):
            params = engine.params()
            self.state.update({params[index]: engine.state(index) for index in fresh})
        # All bookkeeping comes first, so that Ctrl-C finds a whole step or none.
        torch.autograd.graph.increment_version(bound[0])
        try:
            engine.step(multiplier, threads)
        finally:
            self._write_log()
        return loss

    @property
    def report(self) -> Report | None:
        """What the last step found and did. None before the first. Waits for a GPU."""
        try:
            values = self._on_stream().report()
        finally:
            self._write_log()
        return None if values is None else make_report(values)

    # Settings.

    @property
    def loss_scale(self) -> float:
        """The scale that the next step's gradients carry; 1.0 with none."""
        return self._on_stream().loss_scale()

    def override_loss_scale(self, scale: float | None) -> None:
        """Pins the scale until given None. After `backward`, it waits for that step to end."""
        self._engine.override_loss_scale(optional(number, "The loss scale", scale))

    def get_lr(self) -> float:
        """The first group's learning rate."""
        return number("lr", self.param_groups[0]["lr"])

    def set_lr(self, lr: float) -> None:
        """Sets every group's learning rate. One that is a tensor is changed in place."""
        value = number("lr", lr)
        self._hyperparameters({**self.defaults, "lr": value})
        for group in self.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].detach().fill_(value)
            else:
                group["lr"] = value
        self._sync()
        self._send_hyperparameters()  # For replays of a CUDA graph, which do not come by `step`.

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. The first argument's forms of listing parameters work here too."""
        if not hasattr(self, "_engine"):
            return
        group = _groups.complete(param_group, self.defaults, ())
        self._regroup([*self.param_groups, group], self.state)
        param_group.update(group)
        self.param_groups.append(param_group)

    # Masters and memory.

    def master(self, param: Tensor) -> Tensor:
        """A copy of the master weight: float32, or float64 for a float64 parameter."""
        index = self._sync().index_of(param)
        if index is None:
            raise ArgumentError("master() got something that is not a parameter of this optimizer.")
        self._bind_weight(index)
        return self._engine.master(index)

    def refresh_masters(self) -> None:
        """Sets every master to its weight, dropping the bits that the weight lacks."""
        for index, param in enumerate(self._sync().params()):
            if self.state.get(param):
                self._bind_weight(index)
        self._engine.refresh_masters()

    def memory(self) -> dict[str, int]:
        """Bytes of `weights`, `gradients`, `masters`, `moments` and `buffers`."""
        params = self._sync().params()
        use = self._engine.memory()
        grads = [grad for p in params if (grad := p.grad) is not None]
        return {
            "weights": sum(p.nbytes for p in params),
            "gradients": sum(g.nbytes for g in grads if g.layout == torch.strided),
            "masters": use.masters,
            "moments": use.moments,
            "buffers": use.buffers,
        }

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """As in torch, with masters and the loss scale. Its tensors view the live state."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        engine = self._sync()
        groups = [
            {**group, "params": [engine.index_of(param) for param in group["params"]]}
            for group in self.param_groups
        ]
        groups[0][_state.RUN_KEY] = _state.save_run(engine.run_state())
        entries = enumerate(map(self.state.get, engine.params()))
        state = {index: dict(entry) for index, entry in entries if entry}
        saved = {"state": state, "param_groups": groups}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads all or nothing, from halfstep or from torch. Nothing is cast to 16 bits."""
        fields("The state dict", state_dict)
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        saved_groups, saved_state = fields("The state dict", state_dict, "param_groups", "state")
        state = _state.match_saved(self.param_groups, saved_groups, saved_state)
        groups = []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            own = {key: group[key] for key in ("params", "param_names") if key in group}
            name = {"name": group["name"]} if "name" in group else {}
            loaded = {key: value for key, value in saved.items() if key != "param_names"}
            groups.append({**self.defaults, **name, **copy.deepcopy(loaded), **own})
        runs = [group.pop(_state.RUN_KEY) for group in groups if _state.RUN_KEY in group]
        run = _state.load_run(runs[0]) if runs else None

        self._regroup(groups, state)
        # The load takes effect here, whole. Should the copying be interrupted, the next call
        # does it. New memory costs nothing until written, so the old state is gone by then.
        self.param_groups, self.state = groups, defaultdict(dict, state)
        if run is not None:
            self._engine.set_run_state(run)
        self._sync()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        run = _state.save_run(self._sync().run_state())
        own = {"_options": self._options, "_scale": self._scale, "_names": self._names}
        return {**super().__getstate__(), **own, "_run": run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        run = state.pop("_run", None)
        super().__setstate__(state)
        if run is not None:
            self._start_engine()
            self._engine.set_run_state(_state.load_run(run))

    # Keeping the engine in line.

    def _start_engine(self) -> None:
        scale = self._scale._native if isinstance(self._scale, DynamicLossScale) else self._scale
        specs = self._specs(self.param_groups)
        self._engine = _native.Engine(specs, loss_scale=scale, **self._options)
        if isinstance(self._scale, DynamicLossScale):
            self._scale._attach(self)
        self._sync()

    def _group_hyperparameters(self, index: int, group: Group) -> _native.Hyperparameters:
        try:
            return self._hyperparameters(group)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"In parameter group {index}: {error}") from None

    def _specs(
        self, groups: list[Group]
    ) -> list[tuple[str, _native.Hyperparameters, list[tuple[str, Tensor]]]]:
        named = self._names.of(groups)
        _groups.check(pair for pairs in named for pair in pairs)
        return [
            (str(group.get("name") or ""), self._group_hyperparameters(index, group), named[index])
            for index, group in enumerate(groups)
        ]

    def _send_hyperparameters(self) -> None:
        cuda = self._engine.cuda_index()
        device = torch.device("cpu") if cuda is None else torch.device("cuda", cuda)
        for index, group in enumerate(self.param_groups):
            # A rate on the parameters' device is read there, so that the host need not wait.
            lr = group.get("lr")
            in_place = isinstance(lr, Tensor) and lr.device == device and lr.is_floating_point()
            values = self._group_hyperparameters(index, {**group, "lr": 0.0} if in_place else group)
            self._engine.set_hyperparameters(index, values)
            self._engine.set_lr_source(index, lr if in_place else None)

    def _write_log(self) -> None:
        for warning, text in self._engine.take_log():
            _log.log(logging.WARNING if warning else logging.INFO, "%s", text)

    def _on_stream(self) -> _native.Engine:
        if (index := self._engine.cuda_index()) is not None:
            self._engine.set_stream(_cuda.current_stream(index))
        return self._engine

    def _sync(self) -> _native.Engine:
        if not self._on_stream().matches(self.param_groups, self.state):
            self._rebuild()
        return self._engine

    def _bind_weight(self, index: int) -> None:
        while not self._engine.bind_weight(index):
            self._rebuild()

    def _rebuild(self) -> None:
        """Makes the engine step `param_groups`, and `state` view the engine's memory."""
        to_copy = self._regroup(self.param_groups, self.state)
        self._on_stream().make_state(to_copy)
        params = self._engine.params()
        for index in to_copy:
            param = params[index]
            self.state[param] = _state.fill_entry(self._engine.state(index), self.state[param])

    def _regroup(self, groups: list[Group], state: Mapping[Tensor, Any]) -> list[int]:
        """Checks both and hands the engine `groups`. Returns the parameters whose state it lacks."""
        engine = self._on_stream()
        specs = self._specs(groups)
        previous: list[int | None] = []
        to_copy = []
        for index, (name, param) in enumerate(pair for _, _, pairs in specs for pair in pairs):
            entry, old = state.get(param), engine.index_of(param)
            owned = old is not None and engine.owns(old, entry)
            previous.append(old if owned else None)
            if entry and not owned:
                _state.check_entry(name, param, entry)
                to_copy.append(index)
        engine.regroup(specs, previous)
        return to_copy


def _choose_scale(choice: float | str | DynamicLossScale | None) -> float | DynamicLossScale | None:
    """None stands for "auto" here."""
    if isinstance(choice, DynamicLossScale):
        return choice
    if not isinstance(choice, str):
        return 1.0 if choice is None else number("loss_scale", choice)
    if choice not in ("auto", "dynamic"):
        raise ArgumentError(
            "loss_scale must be 'auto', 'dynamic', None, a number or a DynamicLossScale, "
            f"not {choice!r}."
        )
    return DynamicLossScale() if choice == "dynamic" else None

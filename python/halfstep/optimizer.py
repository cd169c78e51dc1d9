"""The torch.optim.Optimizer around the C++ step, whatever the update rule."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from halfstep import _backward_hooks, _dcp, _groups, _local, _native, _shards, _state, _torch_comm
from halfstep._groups import Group, Models, Params
from halfstep._link import Link
from halfstep._names import Names
from halfstep._values import fields, integer, norm_order, number, optional
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError, StepError
from halfstep.loss_scale import DynamicLossScale
from halfstep.parallel import Choice, Parallel, choose, together, warn_if_in_doubt
from halfstep.report import Report, make_report
from halfstep.zero import Zero, check_stages, choose_zero

Loss = TypeVar("Loss")


class Optimizer(torch.optim.Optimizer):
    _zero: _shards.Shards | None = None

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
        parallel: Choice,
        zero: int | Zero,
        model: Models | None,
    ) -> None:
        groups, modules = _groups.split(params)
        if parallel is None and (zero.stage if isinstance(zero, Zero) else zero):
            parallel = Parallel()
        self._choice = parallel
        self._parallel: Parallel | None = choose(parallel, _groups.listed(groups), groups)
        with together(self._world()):
            self._hyperparameters(defaults)
            self._options: dict[str, Any] = {
                "max_grad_norm": optional(number, "max_grad_norm", max_grad_norm),
                "norm_type": norm_order(norm_type),
                "clip_per_group": bool(clip_per_group),
                "max_skipped_steps": optional(integer, "max_skipped_steps", max_skipped_steps),
                "offload": bool(offload),
            }
            self._scale = _choose_scale(loss_scale)
            modules = _groups.as_modules(model) or modules
            sharding = choose_zero(zero, modules)
            if sharding is not None and self._parallel is None:
                raise ArgumentError("zero needs the other ranks, and parallel=False forbids that.")
            # torch's constructor hands each group to add_param_group.
            super().__init__([{"params": []}], defaults)
            for group in groups:
                self.param_groups.append(_groups.complete(group, defaults, self.param_groups))
            if self._parallel is None and len(groups) == 1 and not self.param_groups[0]["params"]:
                raise ArgumentError("The optimizer got an empty parameter list.")
            self._start_engine(Names(modules))
        check_stages(self._world(), sharding)
        if sharding is not None:
            self._zero = _shards.Shards(sharding, self._link)
            # Only so does a GradScaler show itself to `step`, and on every rank.
            self._step_supports_amp_scaling = True
        self._place()
        local_matters = max_grad_norm is not None or self.loss_scale != 1
        if parallel is None and self._parallel is None and local_matters:
            warn_if_in_doubt(modules, stacklevel=3)
        # As in torch, the caller's dicts are the groups, so later edits through them count.
        for given, group in zip(groups, self.param_groups, strict=True):
            given.update(group)
        self.param_groups = groups
        if any(map(_local.is_dtensor, _groups.listed(groups))):
            _dcp.reserve_run_key(groups)

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        """The rule's settings in `group`, checked."""
        raise NotImplementedError

    # The step.

    def scale_loss(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, in float32 or wider."""
        if not isinstance(loss, Tensor):
            raise ArgumentTypeError(f"The loss must be a tensor, not {type(loss).__name__}.")
        if self._scale is None and self._parallel is None and not self.state:
            # "auto" must see a model.half() that came after the constructor.
            self._link.rebuild(self.param_groups, self.state)
        scale = self._link.on_stream().begin_backward()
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
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        link, threads = self._link, torch.get_num_threads()
        if not self.state and _dcp.is_priming():
            self._make_state()
            return loss
        self._settle()
        try:
            if self._zero is not None:
                self._refuse_grad_scaler()
            multiplier = number("grad_multiplier", grad_multiplier)
            weights, _gradients = link.bind(self.param_groups, self.state)
            link.send_hyperparameters(self.param_groups)
            link.expose(link.engine.prepare(multiplier, threads), self.state)
        except Exception as error:
            if self._parallel is None:
                raise
            # The other ranks are waiting. On a GPU, all raise it together two steps on.
            try:
                link.engine.abort_step(str(error), isinstance(error, ValueError | TypeError))
            finally:
                link.engine.release_sent()
            return loss
        # All bookkeeping comes first, so that Ctrl-C finds a whole step or none.
        torch.autograd.graph.increment_version(weights)
        try:
            if self._zero is None:
                link.engine.step(multiplier, threads)
            else:
                self._zero.step(weights, multiplier, threads)
        finally:
            link.expose(link.engine.take_fresh(), self.state)
            link.write_log()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. A `main_grad` is zeroed in place."""
        super().zero_grad(set_to_none)
        for param in _groups.listed(self.param_groups):
            _local.zero_other_gradients(param, set_to_none)
        if self._zero is not None:
            self._link.on_stream().forget_announced()
            self._link.engine.discard_gradients()

    def grad_norms(self) -> dict[str, float]:
        """The unscaled norm of each parameter's present gradient in the unsplit model."""
        self._settle()
        with together(self._world()):
            _bound = self._link.bind(self.param_groups, self.state)
        engine = self._link.engine
        try:
            norms = enumerate(engine.grad_norms(torch.get_num_threads()))
        finally:
            engine.release_sent()
        return {engine.name(index): norm for index, norm in norms if norm is not None}

    @property
    def report(self) -> Report | None:
        """What the last step found and did. None before the first. Waits for a GPU."""
        try:
            values = self._link.on_stream().report()
        finally:
            self._link.write_log()
        return None if values is None else make_report(values)

    # ZeRO.

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As in DDP: a backward inside only accumulates, and a later one, or the step, sends."""
        if self._zero is None:
            yield
            return
        hooks = self._zero.backward
        before, hooks.syncing = hooks.syncing, False
        try:
            yield
        finally:
            hooks.syncing = before

    def wait(self) -> None:
        """With `overlap_gather`, waits for the weights that are still on their way. It is local."""
        if self._zero is not None:
            self._zero.wait()

    def owners(self, param: Tensor) -> dict[int, range]:
        """The ranks of `param`'s data group that have a part of its state, and which elements.

        Ranks count in the parallel group, and elements in the weight's order in memory.
        """
        engine, index = self._link.engine, self._index_of("owners", param)
        if engine.shard(index) is None:
            return {self._world().rank: range(_local.weight_of(param).numel())}
        return {rank: range(begin, end) for rank, begin, end in sorted(engine.owners(index))}

    def _refuse_grad_scaler(self) -> None:
        if "found_inf" in vars(self):
            del vars(self)["found_inf"]
            vars(self).pop("grad_scale", None)
            raise StepError(
                "A GradScaler cannot unscale gradients that ZeRO has already sent. Drop it, give "
                "the optimizer loss_scale='dynamic', and call opt.backward(loss)."
            )

    # Settings.

    @property
    def loss_scale(self) -> float:
        """The scale that the next step's gradients carry; 1.0 with none."""
        return self._link.on_stream().loss_scale()

    def override_loss_scale(self, scale: float | None) -> None:
        """Pins the scale until given None. After `backward`, it waits for that step to end."""
        self._link.on_stream().override_loss_scale(optional(number, "The loss scale", scale))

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
        # For replays of a CUDA graph, which do not come by `step`.
        self._link.send_hyperparameters(self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. The first argument's forms of listing parameters work here too."""
        if not hasattr(self, "_link"):
            return
        if self._zero is not None:
            with together(self._world()):
                if self._link.engine.holds_gradients():
                    raise ArgumentError(
                        "At ZeRO stage 2, add a group before backward or after the step."
                    )
        try:
            with together(self._world()):
                group = _groups.complete(param_group, self.defaults, ())
                self._link.regroup([*self.param_groups, group], self.state)
            self._place([*self.param_groups, group])
        except CommunicationError:
            raise
        except Exception:
            # All ranks are here, and some may have gone further than others.
            self._sync()
            self._place()
            raise
        param_group.update(group)
        self.param_groups.append(param_group)

    # Masters and memory.

    def master(self, param: Tensor) -> Tensor:
        """A copy of the master weight: float32, or float64 for a float64 parameter.

        Under ZeRO it is collective over the parameter's data group.
        """
        index = self._index_of("master", param)
        self._link.bind_weight(index, self.param_groups, self.state)
        return _local.like(param, self._link.engine.master(index))

    def refresh_masters(self) -> None:
        """Sets every master to its weight, dropping the bits that the weight lacks."""
        for index, param in enumerate(self._sync().params()):
            if self.state.get(param):
                self._link.bind_weight(index, self.param_groups, self.state)
        self._link.engine.refresh_masters()

    def memory(self) -> dict[str, int]:
        """Bytes of `weights`, `gradients`, `masters`, `moments` and `buffers`."""
        params = self._sync().params()
        use = self._link.engine.memory()
        grads = [grad for p in params if (grad := _local.gradient_of(p)) is not None]
        return {
            "weights": sum(_local.weight_of(p).nbytes for p in params),
            "gradients": sum(g.nbytes for g in grads if g.layout == torch.strided)
            + use.mean_gradients,
            "masters": use.masters,
            "moments": use.moments,
            "buffers": use.buffers,
        }

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """As in torch, with masters and the loss scale. Its tensors view the live state.

        It never communicates. Under ZeRO it is this rank's shard, which loads on this rank alone.
        """
        return self._state_dict(lambda _, entry: entry, marked=True)

    def consolidated_state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """Collective. The state dict that this optimizer would have without ZeRO.

        What was sharded is copied to the host. Given a `rank` of the parallel group, only that one
        keeps the state, and the others' dicts have none.
        """
        world = self._world()
        with together(world):
            self._sync()
            if optional(integer, "rank", rank) not in (None, *range(world.size)):
                raise ArgumentError(f"There is no rank {rank} among {world.size}.")

        def whole(index: int, entry: dict[str, Any]) -> dict[str, Any]:
            if self._link.engine.shard(index) is not None:
                parts = self._link.engine.whole_state(index)
                entry = parts and entry | {
                    k: v.to("cpu", copy=k == "step") for k, v in parts.items()
                }
            return entry if rank in (None, world.rank) else {}

        return self._state_dict(whole, marked=False)

    def _state_dict(
        self, entry_of: Callable[[int, dict[str, Any]], dict[str, Any]], marked: bool
    ) -> dict[str, Any]:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        self.wait()
        engine = self._sync()
        groups = [
            {**group, "params": [engine.index_of(param) for param in group["params"]]}
            for group in self.param_groups
        ]
        for group in groups:
            group.pop("data_group", None)
        groups[0][_state.RUN_KEY] = _state.save_run(engine.run_state())
        if marked and (mark := self._mark()):
            _dcp.refuse_zero_shards()
            groups[0][_state.RUN_KEY][_shards.MARK] = mark
        entries = (
            _dcp.as_sharded(p, entry_of(i, dict(self.state.get(p) or {})))
            for i, p in enumerate(engine.params())
        )
        state = {index: entry for index, entry in enumerate(entries) if entry}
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
        matched = _state.match_saved(self.param_groups, saved_groups, saved_state)
        state = {param: _dcp.as_local(param, entry) for param, entry in matched.items()}
        groups = []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            own = {key: group[key] for key in _groups.OWN_KEYS if key in group}
            name = {"name": group["name"]} if "name" in group else {}
            loaded = {key: value for key, value in saved.items() if key not in _groups.OWN_KEYS}
            groups.append({**self.defaults, **name, **copy.deepcopy(loaded), **own})
        popped = [group.pop(_state.RUN_KEY, None) for group in groups]
        runs = [run for run in popped if run is not None]
        if _state.RUN_KEY in self.param_groups[0]:
            _dcp.reserve_run_key(groups)
        run = _state.load_run(runs[0]) if runs else None
        if runs:
            _shards.check_mark(runs[0], self._mark())

        self._link.regroup(groups, state)
        # The load takes effect here, whole. Should the copying be interrupted, the next call
        # does it. New memory costs nothing until written, so the old state is gone by then.
        self.param_groups, self.state = groups, defaultdict(dict, state)
        if run is not None:
            self._link.engine.set_run_state(run)
        self._sync()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        if self._mark():
            raise ArgumentTypeError(
                "An optimizer under ZeRO is tied to its ranks, and cannot be copied or pickled. "
                "Use state_dict() or consolidated_state_dict()."
            )
        run = _state.save_run(self._sync().run_state())
        own = {key: vars(self)[key] for key in ("_options", "_scale", "_choice", "_parallel")}
        return {**super().__getstate__(), **own, "_names": self._link.names, "_run": run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        run, names = state.pop("_run", None), state.pop("_names", None)
        super().__setstate__(state)
        if run is not None:
            self._start_engine(names)
            self._link.engine.set_run_state(_state.load_run(run))

    # The engine and the ranks.

    def _start_engine(self, names: Names) -> None:
        scale = self._scale._native if isinstance(self._scale, DynamicLossScale) else self._scale
        link = Link(names, self._hyperparameters)
        link.start(self.param_groups, loss_scale=scale, **self._options)
        self._link = link
        if isinstance(self._scale, DynamicLossScale):
            self._scale._attach(self)
        self._sync()

    def _sync(self) -> _native.Engine:
        return self._link.sync(self.param_groups, self.state)

    def _make_state(self) -> None:
        """For the parameters that have a gradient, with no step."""
        self._link.rebuild(self.param_groups, self.state)
        engine = self._link.engine
        wanted = [index for index, param in enumerate(engine.params()) if param.grad is not None]
        engine.make_state(wanted)
        self._link.expose(wanted, self.state)
        _dcp.reserve_run_key(self.param_groups)

    def _index_of(self, caller: str, param: Tensor) -> int:
        index = self._sync().index_of(param)
        if index is None:
            raise ArgumentError(
                f"{caller}() got something that is not a parameter of this optimizer."
            )
        return index

    def _mark(self) -> dict[str, Any] | None:
        return None if self._zero is None else self._zero.mark()

    def _world(self) -> _native.Communicator:
        parallel = self._parallel
        return _native.Alone() if parallel is None else _torch_comm.connect(parallel.group)

    def _place(self, groups: list[Group] | None = None) -> None:
        """Collective. Has the ranks compare the parameters, which the engine holds already."""
        groups = groups or self.param_groups
        self._parallel = self._parallel or choose(self._choice, _groups.listed(groups), groups)
        if self._parallel is not None:
            (self._zero or self._link).distribute(self._parallel, groups)
        if self._zero is None:
            _backward_hooks.unhook(_groups.listed(groups))
        self._link.placed = True

    def _settle(self) -> None:
        """Collective. Follows parameters that were swapped, and sums Partial gradients."""
        link = self._link
        if not (link.placed and link.engine.same_params(self.param_groups)):
            with together(self._world()):
                self._sync()
            self._place()
        _local.settle_gradients(link.engine.indirect_params())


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

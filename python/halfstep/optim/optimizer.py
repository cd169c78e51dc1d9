"""The torch.optim.Optimizer around the C++ step, whatever the update rule."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from functools import partial
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from halfstep import _native, _params
from halfstep._params import Group, Params
from halfstep._torch import compiler, dcp_calls, local_tensors, optimizer_internals
from halfstep._torch.compiler import never_compiled
from halfstep._values import fields, integer, number, optional
from halfstep.distributed import communicator, torch_sharding
from halfstep.distributed.interrupts import Uninterrupted
from halfstep.distributed.names import Names
from halfstep.distributed.parallel import (
    Parallel,
    check_same,
    choose,
    find_ddp,
    raise_on_all_ranks,
    ranks_for_sums,
)
from halfstep.distributed.replicas import compare_replicas
from halfstep.distributed.zero.settings import Zero, choose_zero
from halfstep.distributed.zero.shards import Shards
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError
from halfstep.loss_scale import DynamicLossScale
from halfstep.optim import dcp, dcp_parts, masters, matrices, run_log, state_entries
from halfstep.optim.averages import Averages
from halfstep.optim.distribution import Distribution
from halfstep.optim.engine import Engine, State, read_settings
from halfstep.optim.formats import Format, rule_of, with_own_defaults
from halfstep.optim.gradients.gradients import Gradients
from halfstep.optim.groups import complete_group, complete_groups, split_groups
from halfstep.optim.keywords import (
    Keywords,
    check_group_keys,
    check_keywords,
    scratch_folder,
    with_keywords,
)
from halfstep.optim.model_watch import ModelWatch
from halfstep.optim.options import Options
from halfstep.optim.ranks import Ranks
from halfstep.optim.run_state import BUFFERS_KEY, RUN_KEY, load_run, save_run, saved_buffers
from halfstep.optim.state_dict import own_dict, pack, unpack
from halfstep.optim.state_view import StateView
from halfstep.optim.step import Step, answering_scaler
from halfstep.optim.update import Update
from halfstep.report import Mismatch, Report, make_report

Loss = TypeVar("Loss")


@with_keywords
class Optimizer(torch.optim.Optimizer):
    """The base class of halfstep's optimizers. Build a subclass such as `AdamW`, or use `wrap`.

    It is a `torch.optim.Optimizer`, so schedulers, closures, hooks and `maximize` work as in torch.
    A setting such as `lr` may be a one-element tensor, and may change between steps. A moment that
    a change turns on starts then, and one that it turns off is kept. `repr(opt)` shows the main
    keywords in use.

    A parameter group may set "rule" to "adamw", "sgd", "lion", "ademamix" or "muon". It then takes
    `lr`, `weight_decay` and `maximize` from the optimizer, and its other defaults from that rule.
    All groups share one norm, one loss scale and one decision to skip. On several ranks, a group's
    rule cannot change. A group's key is refused if it is a keyword that only the optimizer takes,
    or looks like a misspelled setting.

    A "collective" method must be called on all ranks that step together. A "local" one may be
    called on any rank alone.

    Args:
        params: a module, a list of modules, or parameters, named parameters or parameter groups.
            They may mix float16, bfloat16, float32 and float64.
        defaults: the rule's default settings, which the subclass passes.

    Attributes:
        state: each parameter's step count, moments and master weight. You may edit or replace the
            step count and the moments. To change a master weight, edit the weight.
        join_device: the device that torch's `Join` asks for.
    """

    _RULE: str
    # With this flag a GradScaler always calls `step`, and leaves the unscaling to it.
    _step_supports_amp_scaling = True

    def __init__(
        self, params: Params, defaults: dict[str, Any], **keywords: Unpack[Keywords]
    ) -> None:
        groups, modules = split_groups(params)
        model, zero = keywords.get("model"), keywords.get("zero", 0)
        choice = keywords.get("parallel")
        torch_sharding.follow_fsdp(
            groups, modules or ([model] if isinstance(model, nn.Module) else [])
        )
        if choice is None and (zero.stage if isinstance(zero, Zero) else zero):
            choice = Parallel()
        communicator.note_device(_params.listed(groups))
        self._update = self._make_update()
        self._distribution = Distribution(choose(choice, _params.listed(groups), groups))
        if keywords.get("accumulate_in_fp32"):
            ddp = find_ddp(_params.as_modules(model) or modules)
            self._distribution.use_ranks(ranks_for_sums(choice, self._distribution.parallel, ddp))
        with raise_on_all_ranks(self._world()):
            check_keywords(keywords, defaults)
            self._check_group(defaults)
            stored_as = Format(
                keywords.get("moments", "fp32"), keywords.get("master_weights", True)
            )
            stored_as.native()
            self._options = Options(keywords, choice, self._distribution.parallel)
            modules = _params.as_modules(model) or modules
            sharding = choose_zero(zero, modules)
            if sharding is not None and self._distribution.parallel is None:
                raise ArgumentError("zero needs the other ranks, and parallel=False forbids that.")
            if self._options.offload and self._options.offload.overlap and not modules:
                raise ArgumentError("overlap needs the modules that use the weights. Pass model=.")
            cautious = {"cautious_decay": True} if keywords.get("cautious_decay") else {}
            self._averages = Averages(self._options.ema is not None)
            # torch's constructor hands each group to add_param_group.
            super().__init__([{"params": []}], defaults | stored_as.as_keys() | cautious)
            self._complete(groups)
            if (
                self._distribution.parallel is None
                and len(groups) == 1
                and not self.param_groups[0]["params"]
            ):
                raise ArgumentError("The optimizer got an empty parameter list.")
            self._start_engine(Names(modules), zero)
        # Compared first, since set-up makes other collectives with ZeRO than without.
        stage, every = sharding.stage if sharding else 0, self._options.check_replicas_every
        check_same(self._world(), [f"zero {stage}", f"check_replicas_every {every}"])
        if sharding is not None:
            self._distribution.zero = Shards(sharding, self._engine.native)
        self._place()
        run_log.open_log(self._engine)
        # As in torch, the caller's dicts are the groups, so later edits through them count.
        for given, group in zip(groups, self.param_groups, strict=True):
            given.update(group)
        self.param_groups = groups
        if any(map(local_tensors.is_dtensor, _params.listed(groups))):
            dcp.reserve_run_key(groups)

    def _make_update(self) -> Update:
        return Update()

    def _complete(self, groups: list[Group]) -> None:
        given = (with_own_defaults(group, self._RULE) for group in groups)
        self.param_groups = complete_groups(given, self.defaults)
        for group in self.param_groups:
            self._check_new_group(group)

    def _check_new_group(self, group: Group) -> None:
        rule = rule_of(group, self._RULE)
        check_group_keys(
            group, {*self.defaults, *rule.defaults, *(matrices.KEYS if rule.has_matrices else ())}
        )
        if group.get("cautious_decay") and not rule.may_be_cautious:
            raise ArgumentError(
                f"cautious_decay is for rules with decoupled decay, and {rule.name!r} has none. "
                "Give it to the other groups alone."
            )
        if rule.name == "schedule_free" != self._RULE:
            raise ArgumentError(
                "The rule 'schedule_free' needs ScheduleFreeAdamW's train() and eval()."
            )
        self._check_kind(group)

    def _check_group(self, group: Group) -> None:
        self._check_kind(group)
        read_settings(group, self._RULE)

    def _check_kind(self, group: Group) -> None:
        """Raises for settings that the rule takes, and that belong to another class."""

    def _start_engine(self, names: Names, zero: int | Zero = 0) -> None:
        compiler.load()
        options = self._options
        engine = Engine(self.param_groups, names, self._RULE, **options.for_engine())
        under_ddp = options.sums_in_fp32 and find_ddp(names.modules()) is not None
        self._gradients = Gradients(engine, options.sums_in_fp32, under_ddp, bool(options.guard))
        self._engine = engine
        self._model_watch = ModelWatch(engine)
        self._ranks = Ranks(
            engine, options, self._distribution, self._gradients, self._model_watch, zero
        )
        self._steps_since_check = 0
        if isinstance(options.scale, DynamicLossScale):
            options.scale._attach(self)
        self._sync()
        self._gradients.refresh()

    # Keeping the engine and the ranks in line with the groups.

    @property
    def _held(self) -> State:
        return self._update.engine_state(self.state)

    def _sync(self) -> _native.Engine:
        return self._engine.sync(self.param_groups, self._held)

    def _world(self) -> _native.Communicator:
        return self._distribution.world()

    def _place(self, groups: list[Group] | None = None) -> None:
        """Collective. Has the ranks compare the parameters, which the engine holds already."""
        groups, engine, zero = groups or self.param_groups, self._engine, self._distribution.zero
        self._distribution.wait_for_weights()
        self._update.check_layout(
            self._distribution.parallel, zero is not None and self._world().size > 1
        )
        if self._distribution.parallel is None:
            self._distribution.use_ranks(
                choose(self._options.parallel, _params.listed(groups), groups)
            )
        if (parallel := self._distribution.parallel) is None:
            self._gradients.place(False, None, ())
        else:
            modules = engine.names.modules()
            engine.distribute(parallel, groups, zero.plan(parallel, modules) if zero else None)
            self._ranks.place(parallel, groups)
            self._gradients.place(
                True, zero.overlap(parallel) if zero else None, zero.tied if zero else ()
            )
        self._distribution.prepare_overlap(engine)
        engine.placed = True
        self._update.follow_layout(engine)

    def _follow_groups(self) -> None:
        """Collective if `param_groups` has other parameters than the ranks have compared."""
        if not (self._engine.placed and self._engine.has_params(self.param_groups)):
            with raise_on_all_ranks(self._world()):
                self._sync()
            self._place()

    def _follow_device(self, on_all_ranks: bool = False) -> None:
        """Follows groups and a moved model: under ZeRO, or if the call is made `on_all_ranks`."""
        if self._distribution.zero is None and not (
            on_all_ranks and self._distribution.parallel is not None
        ):
            return
        if any(_native.gather(self._world(), b"moved" if self._engine.has_moved() else b"")):
            communicator.note_device(self._engine.params)
            with raise_on_all_ranks(self._world()):
                # The state is copied in afterwards, since only then does it have its shards.
                self._engine.regroup(self.param_groups, {})
            self._place()
        self._follow_groups()

    def _follow_shards(self) -> None:
        """`_follow_groups` under ZeRO only, so that the call is otherwise local."""
        if self._distribution.zero is not None:
            self._follow_groups()

    def _view(self) -> StateView:
        """Collective under ZeRO, where it first follows a model that has moved."""
        self._follow_device()
        return StateView(
            self._engine, self.param_groups, self._held, self._distribution, self._averages
        )

    def _finalize_gradients(self) -> None:
        """Collective. Follows parameters that were swapped, and sums Partial gradients."""
        self._follow_groups()
        local_tensors.sum_partial_gradients(self._engine.indirect_params)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a parameter group, as in torch. It is collective.

        At ZeRO stage 2, call it before backward or after the step.
        """
        if not hasattr(self, "_engine"):
            return
        with self._adding_group():
            with raise_on_all_ranks(self._world()):
                group = complete_group(with_own_defaults(param_group, self._RULE), self.defaults)
                self._check_new_group(group)
                waits = self._distribution.parallel is None and self._engine.put_off(
                    group, self._take_groups
                )
                if not waits:
                    self._engine.regroup([*self.param_groups, group], self._held)
            if not waits:
                self._place([*self.param_groups, group])
        param_group.update(group)
        self.param_groups.append(param_group)

    @contextmanager
    def _adding_group(self) -> Iterator[None]:
        """If the block fails, the engine and the ranks go back to `param_groups`."""
        if self._distribution.zero is not None:
            with raise_on_all_ranks(self._world()):
                if self._engine.native.holds_gradients():
                    raise ArgumentError(
                        "At ZeRO stage 2, add a group before backward or after the step."
                    )
        try:
            yield
        except CommunicationError:
            raise
        except Exception:
            # All ranks are here, and some may have gone further than others.
            self._sync()
            self._place()
            raise

    def _take_groups(self) -> None:
        self._engine.regroup(self.param_groups, self._held)
        self._place()

    # The step.

    @never_compiled
    def scale_loss(self, loss: Tensor) -> Tensor:
        """Returns `loss` times the loss scale, in float32 or wider.

        Use it when other code calls backward, or with `torch.autograd.grad`. With a loss scale,
        `step` raises unless every loss went through this method, `backward` or a `GradScaler`.
        """
        if not isinstance(loss, Tensor):
            raise ArgumentTypeError(f"The loss must be a tensor, not {type(loss).__name__}.")
        if self._options.scale is None and self._distribution.parallel is None and not self._held:
            # "auto" must see a model.half() that came after the constructor.
            self._engine.rebuild(self.param_groups, self._held)
        return self._gradients.scale_loss(loss)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Runs `scale_loss(loss).backward(**kwargs)`. Call it in place of `loss.backward()`.

        Args:
            loss: the unscaled loss.
            kwargs: arguments of `Tensor.backward`, such as `retain_graph` and `create_graph`.
        """
        self._gradients.backward(self.scale_loss(loss), kwargs)

    @overload
    def step(self, closure: None = None, *, grad_multiplier: float = 1.0) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss], *, grad_multiplier: float = 1.0) -> Loss: ...
    def step(
        self, closure: Callable[[], Loss] | None = None, *, grad_multiplier: float = 1.0
    ) -> Loss | None:
        """Unscales, checks and clips the gradients, and then updates the weights or skips the step.

        `report` says which happened. A parameter without a gradient is left alone, and a step with
        no gradient at all leaves the loss scale alone too. It is collective.

        Args:
            closure: a function that runs forward and backward and returns the loss, as in torch.
            grad_multiplier: a factor for all gradients, such as 1 / tokens. It applies before the
                norm, costs no extra pass over memory, and must be the same on all ranks.

        Returns:
            The closure's loss, or None without a closure.

        Raises:
            StepError: if the step cannot be taken correctly, as when a loss missed the loss scale.
            NonFiniteError: if gradients stay non-finite for `max_skipped_steps` steps.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(grad_multiplier)
        return loss

    @never_compiled
    def _step(self, grad_multiplier: float) -> None:
        if not self.state and dcp_calls.is_priming():
            self._update.prime(self._engine, self.param_groups, self._held)
            return
        is_local, hooks = self._distribution.parallel is None, self._distribution.forward_hooks
        # Python may run between a step's messages or Muon's products, and to guard weights.
        is_one_call = is_local and self._engine.native and not self._engine.has_matrices
        with nullcontext() if is_one_call and hooks is None else Uninterrupted():
            with answering_scaler(self) as outer_scale:
                self._ranks.before_step(self.param_groups, self._held)
                self._finalize_gradients()
                parts = self._engine, self._gradients, self._update, self._model_watch
                Step(*parts, self._distribution, self._held).take(
                    self.param_groups, grad_multiplier, outer_scale
                )
            self._averages.follow_step(self._engine)
            self._ranks.after_step()
        self._steps_since_check += 1
        if self._steps_since_check == self._options.check_replicas_every:
            self._steps_since_check = 0
            ddp = None if self._distribution.parallel else next(iter(self._ranks.ddp()), None)
            found = self._check_replicas(None if ddp is None else Parallel(ddp.process_group))
            self._engine.native.log_replicas([astuple(mismatch) for mismatch in found])
            self._engine.write_log()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, as in torch, together with float32 sums and ZeRO's shards.

        A `main_grad` that you fill yourself is zeroed in place.
        """
        self._clear_other_gradients(set_to_none)
        super().zero_grad(set_to_none)

    @never_compiled
    def _clear_other_gradients(self, set_to_none: bool) -> None:
        self._gradients.clear(list(_params.listed(self.param_groups)), set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context manager in which backward only accumulates, like DDP's `no_sync`.

        ZeRO sends the gradients in the next backward pass outside the block, or in the step.
        Without ZeRO it does nothing. Under DDP, use the DDP module's own `no_sync`.
        """
        before, self._gradients.syncing = self._gradients.syncing, False
        try:
            yield
        finally:
            self._gradients.syncing = before

    def wait(self) -> None:
        """Waits until all weights and state from the last step are in place. It is local.

        It matters only with `Zero(overlap_gather=True)` or `Offload(overlap=True)`, and only before
        code that bypasses `__torch_function__`, such as a C++ extension, reads a weight.
        """
        self._distribution.wait_for_weights()

    def sleep(self, path: str | os.PathLike[str] | None = None) -> None:
        """Moves the optimizer state off the GPU, so that another engine can use the memory.

        It also frees ZeRO's and Muon's buffers, and empties torch's CUDA cache. Saving and loading
        work while the optimizer sleeps, and `wake` or the next step brings the state back. Tensors
        that you took from `state` earlier keep their old memory. It is local.

        Args:
            path: a folder. The state then goes to a scratch file there instead of host memory.
                This also works for a model on the CPU.
        """
        self.wait()
        self._engine.sleep(self.param_groups, self._held, scratch_folder(path))
        if self._engine.cuda_index is not None:
            torch.cuda.empty_cache()

    def wake(self) -> None:
        """Brings back the state that `sleep` moved. It is local."""
        self._engine.wake(self.param_groups, self._held)

    # The members that torch's Join requires.

    def join_hook(self, **kwargs: Any) -> Any:
        """Returns the hook that torch's `Join([ddp, optimizer])` asks for.

        When the `Join` block ends, all ranks have the same optimizer state.
        """
        return self._ranks.join_hook(self)

    @property
    def join_process_group(self) -> Any:
        """The process group that torch's `Join` asks for."""
        return self._ranks.join_group() if torch.distributed.is_initialized() else None

    join_device = torch.device("cpu")  # Join uses only its first member's device, DDP's.
    _join_config = property(
        lambda _: None, lambda opt, config: opt._ranks.enter_join(opt.param_groups, config)
    )

    # Settings.

    @property
    def max_grad_norm(self) -> float | None:
        """The norm to clip to, or None. You may set it between steps, to one value on all ranks."""
        return self._options.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        limit = optional(number, "max_grad_norm", norm)
        self._engine.native.set_max_grad_norm(limit)
        self._options.max_grad_norm = limit

    @property
    def loss_scale(self) -> float:
        """The current loss scale, or 1.0 if there is none. On a GPU, reading it waits."""
        return self._engine.loss_scale()

    def override_loss_scale(self, scale: float | None) -> None:
        """Fixes the loss scale at `scale`, until you call this again with None.

        A call between `backward` and `step` takes effect after that step.
        """
        self._engine.native.override_loss_scale(optional(number, "The loss scale", scale))
        self._engine.note_scale()
        self._gradients.refresh()

    def get_lr(self) -> float:
        """Returns the first parameter group's learning rate."""
        return number("lr", self.param_groups[0]["lr"])

    def set_lr(self, lr: float) -> None:
        """Sets every group's learning rate. A learning rate that is a tensor changes in place."""
        value = number("lr", lr)
        self._check_group({**self.defaults, "lr": value})
        for group in self.param_groups:
            if isinstance(group.get("lr"), Tensor):
                group["lr"].detach().fill_(value)
            else:
                group["lr"] = value
        # Replays of a CUDA graph do not call `step`, so the engine must be told now.
        self._sync().read_settings(self.param_groups)

    # Reports and logs.

    @property
    def report(self) -> Report | None:
        """The `Report` of the last step, or None before the first. On a GPU, reading it waits."""
        try:
            values = self._engine.native.report()
        finally:
            self._engine.write_log()
        return None if values is None else make_report(values)

    def grad_norms(self) -> dict[str, float]:
        """Returns the unscaled norm of each current gradient, by parameter name. It is collective.

        The norm is that of the whole parameter, for each one that this rank has a part of. Experts
        with one name count together. A tied copy that a parameter attribute describes is left out
        if its original has another name. Under a `GradScaler`, the norms carry the scaler's scale.
        """
        self._finalize_gradients()
        # In a pipeline, only some ranks see the loss.
        is_scaled = any(_native.gather(self._world(), b"1" * self._gradients.carry_loss_scale()))
        hand_over = partial(self._gradients.hand_over, by_scaler=not is_scaled)
        with raise_on_all_ranks(self._world()):
            _alive = self._engine.bind(self.param_groups, self._held, hand_over)
        native = self._engine.native
        try:
            norms = enumerate(native.grad_norms(torch.get_num_threads()))
        finally:
            self._gradients.take_back_unused()
        undo = 1.0 if is_scaled else self.loss_scale  # The engine divides by it in any case.
        return {native.name(index): norm * undo for index, norm in norms if norm is not None}

    @never_compiled
    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Adds your own values to the last step in the run log, as in `opt.log(loss=loss)`.

        It is local, and does not wait for a tensor that is on the parameters' GPU.

        Args:
            values: numbers or one-element tensors, by name.
            named: more such values, as keywords.
        """
        if values is not None and not isinstance(values, Mapping):
            raise ArgumentTypeError(f"log() takes a dict or keywords, not {values!r}.")
        run_log.log_values(self._engine, {**(values or {}), **named})

    def flush_log(self) -> None:
        """Writes the rest of the run log, which is two steps behind on a GPU.

        It waits for the GPU. halfstep also calls it when the process exits.
        """
        self._engine.flush_log()

    def _log_stragglers(self, found: _native.StragglerReport) -> None:
        self._engine.native.log_stragglers(found)
        self._engine.write_log()

    def _check_replicas(self, parallel: Parallel | None) -> list[Mismatch]:
        parallel = parallel or self._distribution.parallel or Parallel()
        with raise_on_all_ranks(communicator.connect(parallel.group)):
            self.wait()
            native = self._sync()
        other_state = self._update.other_state if self._distribution.zero is None else None
        return compare_replicas(
            parallel, self.param_groups, self._engine.names, native, other_state
        )

    # Masters, moments and memory.

    def master(self, param: Tensor) -> Tensor:
        """Returns a copy of the master weight of `param`, in float32 or wider.

        Under ZeRO it gathers the whole tensor, and is collective over the parameter's data group.
        """
        index = self._index_of("master", param)
        self.wait()
        self._engine.bind_weight(index, self.param_groups, self._held)
        master = self._engine.native.master(index)
        return local_tensors.like(
            param, torch.view_as_complex(master) if param.is_complex() else master
        )

    def master_state_dict(self, ema: bool = False, rank: int | None = None) -> dict[str, Any]:
        """Returns the whole model's state dict, with master weights in place of 16-bit weights.

        It works in every parallel layout and is collective. The result is on the host, and only one
        tensor at a time is gathered on the device. Frozen weights keep their dtype. If the
        optimizer was not given the model, the dict has only the optimizer's parameters.

        Args:
            ema: return the moving averages instead of the master weights.
            rank: give the result to this rank only. The others get an empty dict.
        """
        return masters.gather(self._view(), bool(ema), rank)

    def load_master_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Sets weights, master weights and buffers from the whole model's state dict.

        The master weights keep the bits that 16-bit weights lose. The rest of the optimizer state,
        including a moving average, stays as it is. It works in every parallel layout and is
        collective.

        Args:
            state_dict: an unsharded state dict of the model, such as `master_state_dict` returns.
            strict: require the same names as the model's. With False, only the matching tensors
                are loaded, and a warning names the others.

        Raises:
            ArgumentError: if the dict does not fit the model. Nothing has changed.
        """
        masters.load(self._view(), state_dict, strict)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """A context manager that puts the moving average into the model, for evaluation.

        The model's own values wait in host memory, and come back bit for bit when the block ends.
        Inside the block, the optimizer refuses to step, save or load. It needs `ema=`, and under
        ZeRO it is collective.
        """
        self._follow_device()
        self._averages.check_is_on()
        self.wait()
        self._sync()
        with (
            self._ranks.keeping_buffer_sync(),
            self._averages.lent(self._engine, self.param_groups, self._held),
        ):
            yield

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Returns copies of the moments of `param` by name, in float32 or wider.

        It decodes low-precision moments. Under ZeRO the tensors are this rank's flat shard.
        """
        index, native = self._index_of("moments", param), self._engine.native
        self.wait()
        rule = self._engine.rule_at(index)
        found = {
            key: value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
            for key, value in state_entries.decoded(native.state(index), rule).items()
            if key in rule.moments
        }
        if param.is_complex() and native.shard(index) is None:
            # Low-precision state has no complex type, and holds pairs.
            return {k: v if v.is_complex() else torch.view_as_complex(v) for k, v in found.items()}
        return found

    def refresh_masters(self) -> None:
        """Sets every master weight to its 16-bit weight, and so drops the extra precision.

        The next step keeps your edits to weights anyway, to within half a unit in the last place.
        Call this to make them exact.
        """
        self._sync()
        for index, param in enumerate(self._engine.params):
            if self._held.get(param):
                self._engine.bind_weight(index, self.param_groups, self._held)
        self._engine.native.refresh_masters()

    def memory(self) -> dict[str, int]:
        """Returns the bytes in use on this rank, by kind.

        The keys are "weights", "gradients", "masters", "moments", "buffers" (halfstep's working
        memory) and, with a moving average, "ema".
        """
        use = self._sync().memory()
        return {
            "weights": sum(local_tensors.weight_of(p).nbytes for p in self._engine.params),
            "gradients": self._gradients.nbytes() + use.mean_gradients,
            "masters": use.masters,
            "moments": use.moments,
            "buffers": use.buffers,
        } | ({"ema": use.averages} if self._options.ema else {})

    def owners(self, param: Tensor) -> dict[int, range]:
        """Returns the range of elements of `param` whose state each rank holds under ZeRO.

        The keys are the ranks of the parameter's data group that hold a shard, numbered within the
        `Parallel` group. Elements count in the weight's memory order, and a complex number counts
        as two.
        """
        native, index = self._engine.native, self._index_of("owners", param)
        if native.shard(index) is None:
            count = local_tensors.weight_of(param).numel() * (2 if param.is_complex() else 1)
            return {self._world().rank: range(count)}
        return {rank: range(begin, end) for rank, begin, end in sorted(native.owners(index))}

    def _index_of(self, caller: str, param: Tensor) -> int:
        if (index := self._sync().index_of(param)) is None:
            raise ArgumentError(
                f"{caller}() got something that is not a parameter of this optimizer."
            )
        return index

    # State dicts.

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in torch's layout, with master weights, the loss scale and counters.

        Its tensors are views of the live state. The call is local. Under ZeRO the dict is this
        rank's shard, and loads only on the same rank of the same partition.
        `torch.distributed.checkpoint` gets a form that it can reshard, and must ask on all ranks.
        """
        self._sync()
        if dcp_calls.is_calling():
            world = self._world() if self._distribution.shard_tag() else None
            dcp_parts.prepare(*self._dict_parts(), self._distribution.parallel, world)
            if world is not None and dcp_calls.wants_whole_state():
                return self.consolidated_state_dict()
        if dcp_parts.is_asking(self._engine):
            return self._with_hooks(lambda: dcp_parts.own_dict(*self._dict_parts()))
        return self._with_hooks(
            lambda: own_dict(*self._dict_parts(), self._distribution.shard_tag())
        )

    def _dict_parts(self) -> tuple[Engine, Update, list[Group], State]:
        self._sync()
        return self._engine, self._update, self.param_groups, self._held

    def consolidated_state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """Returns the state dict that this optimizer would have without ZeRO. It is collective.

        The shards are gathered on the host. The result loads on any number of ranks, with or
        without ZeRO.

        Args:
            rank: give the state to this rank of the `Parallel` group only. The other ranks get a
                dict without per-parameter state.
        """
        self._follow_device()
        world = self._world()

        def whole_dict() -> dict[str, Any]:
            with raise_on_all_ranks(world):
                if optional(integer, "rank", rank) not in (None, *range(world.size)):
                    raise ArgumentError(f"There is no rank {rank} among {world.size}.")
                self._sync()
                entries, further = self._update.entries(self._engine, self._held)
            whole: Iterable[dict[str, Any]] = entries
            if self._distribution.zero:
                whole = self._update.consolidate(self._engine, world, entries, rank)
            kept = (entry if rank in (None, world.rank) else {} for entry in whole)
            if dcp_calls.is_calling():
                return dcp_parts.whole_dict(self._engine, self.param_groups, kept, further)
            return pack(self._engine, self.param_groups, kept, further, None)

        return self._with_hooks(whole_dict)

    def _with_hooks(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for pre_hook in optimizer_internals.state_dict_pre_hooks(self).values():
            pre_hook(self)
        self.wait()
        self._engine.native.check_intact()
        saved = make()
        if buffers := self._averages.saved(self._engine, dcp_calls.is_calling()):
            saved["param_groups"][0][RUN_KEY][BUFFERS_KEY] = buffers
        for post_hook in optimizer_internals.state_dict_post_hooks(self).values():
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in a state dict from halfstep, or from torch's optimizer of the same name.

        Unlike torch's method, it does not cast the state to a 16-bit parameter's dtype. Under ZeRO
        it takes this rank's shard or a consolidated dict, and is collective if you have assigned to
        `param_groups` since the last step.

        Raises:
            ArgumentError: if the dict does not fit. Nothing has changed.
        """
        fields("The state dict", state_dict)
        saved = dict(state_dict)
        for pre_hook in optimizer_internals.load_pre_hooks(self).values():
            saved = pre_hook(self, saved) or saved
        engine, update = self._engine, self._update
        engine.check_usable(self._held)
        dcp.check_load(saved, self.param_groups, self._held, update.without_state)
        self._follow_shards()
        saved = update.start_load(saved)
        groups, state, run = unpack(
            saved, engine, self.param_groups, self.defaults, self._distribution.shard_tag()
        )
        state, buffers = dcp_parts.as_flat(engine, state), saved_buffers(saved["param_groups"])
        for group in groups:
            self._check_kind(group)
        # The load takes effect here, whole. Should the copying be interrupted, the next call
        # does it. New memory costs nothing until written, so the old state is gone by then.
        vars(self).update(update.load(engine, groups, state, saved))
        self._averages.load(buffers)
        if not any(map(engine.native.state, range(len(engine.params)))):
            engine.native.mark_restored()  # Nothing is left of an update that failed half-way.
        if run is not None:
            engine.native.set_run_state(run)
            engine.note_scale()
            engine.write_log()
        self._sync()
        for post_hook in optimizer_internals.load_post_hooks(self).values():
            post_hook(self)

    def __repr__(self) -> str:
        if not hasattr(self, "_ranks"):  # A traceback may show one that is half built.
            return f"{type(self).__name__} ()"
        head, _, groups = super().__repr__().partition("\n")
        lines = (f"{key}: {value}" for key, value in self._describe().items())
        return "\n".join([head, *lines, groups])

    def _describe(self) -> dict[str, object]:
        stage = self._distribution.zero_stage
        return self._options.describe() | self._update.describe(self.param_groups) | {"zero": stage}

    def __getstate__(self) -> dict[str, Any]:
        if self._distribution.shard_tag():
            raise ArgumentTypeError(
                "An optimizer under ZeRO is tied to its ranks, and cannot be copied or pickled. "
                "Use state_dict() or consolidated_state_dict()."
            )
        self.wait()
        self._engine.native.check_intact()
        run, engine = save_run(self._sync().run_state()), self._engine
        parts = self._options.for_copy(), self._distribution.parallel, self._update, engine.names
        return {
            **super().__getstate__(),
            "_averages": self._averages,
            "_parts": (*parts, engine.frozen_subclasses, run),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (parts := state.pop("_parts", None)) is not None:
            self._options, parallel, self._update, names, frozen, run = parts
        super().__setstate__(state)
        if parts is not None:
            self._distribution = Distribution(parallel)
            self._start_engine(names)
            self._engine.frozen_subclasses = frozen
            self._engine.native.set_run_state(load_run(run))
            self._engine.note_scale()

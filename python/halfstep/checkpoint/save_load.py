"""`save` and `load`."""

import atexit
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, Literal, TypeAlias, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _native, _params
from halfstep._params import Group, Models, innermost
from halfstep._values import PathLike, printable
from halfstep.checkpoint import extra_values, group_notes, module_states, wrapped_state
from halfstep.checkpoint.storage import Place, place_of
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.placement import Part
from halfstep.errors import ArgumentError, ArgumentTypeError, CheckpointError, Error
from halfstep.optim.contents import contents_of, typed
from halfstep.optim.formats import STATE_KEYS, rule_of
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.state_view import StateView
from halfstep.optim.wrap.wrapped import Wrapped

Ranks: TypeAlias = "dist.ProcessGroup | Parallel | None"

# In a group's notes, the class of the optimizer that was wrapped.
_INNER = "wrapped_optimizer"

# A buffer's average is named after it. With notes, replicas are compared in full.
_AVERAGE, _WHOLE = f"/{_native.AVERAGE}", '{"type": "tensor"}'

_log = logging.getLogger("halfstep")


class BackgroundSave:
    """A save that a thread is still writing. `save(..., wait=False)` returns one.

    The checkpoint takes effect as soon as all ranks have written. If you never call `wait`, the
    next `save` or `load` calls it. A failure that shows only when the process exits is logged,
    and makes the exit status 1.
    """

    def __init__(self, native: _native.BackgroundSave, place: Place, ranks: object) -> None:
        self._native = native
        self._place = place
        self._ranks = ranks
        self._once_saved: list[Callable[[], None]] = []
        _unfinished.append(self)
        if place.store is not None:
            _finish_before_thread_pools()

    def done(self) -> bool:
        """Whether this rank has finished writing, or failed. Rank 0 answers for the whole save.

        It neither waits nor communicates, and only `wait` reports a failure. Ranks may get
        different answers, so do not let the answer decide which of them call `wait`.
        """
        return self._native.done()

    def wait(self) -> None:
        """Returns once the checkpoint is stored. All ranks must call it.

        Raises:
            CheckpointError: on all ranks, if the save failed on any.
        """
        with suppress(ValueError):
            _unfinished.remove(self)
        with self._place.interruptible():
            self._native.wait()
        self._conclude()

    def _conclude(self) -> None:
        while self._once_saved:
            self._once_saved.pop()()


_unfinished: list[BackgroundSave] = []


@atexit.register
def _finish_before_exit() -> None:
    while _unfinished:
        try:
            (oldest := _unfinished.pop(0))._native.finish()
            oldest._conclude()
        except Error as error:
            _log.error("A background save failed: %s", error)
            _native.fail_at_exit()


@cache
def _finish_before_thread_pools() -> None:
    """A store's client needs thread pools, which Python shuts down before it runs `atexit`."""
    import_module("concurrent.futures.thread")  # The hook that is registered last runs first.
    threading._register_atexit(_finish_before_exit)  # type: ignore[attr-defined]


@overload
def save(
    path: "PathLike | Place",
    opt: Optimizer | None,
    model: Models | None = None,
    extra: Any = None,
    wait: Literal[True] = True,
    group: Ranks = None,
    *,
    moments: bool = True,
    frozen: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> None: ...
@overload
def save(
    path: "PathLike | Place",
    opt: Optimizer | None,
    model: Models | None = None,
    extra: Any = None,
    *,
    wait: Literal[False],
    group: Ranks = None,
    moments: bool = True,
    frozen: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> BackgroundSave: ...
def save(
    path: "PathLike | Place",
    opt: Optimizer | None,
    model: Models | None = None,
    extra: Any = None,
    wait: bool = True,
    group: Ranks = None,
    *,
    moments: bool = True,
    frozen: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> BackgroundSave | None:
    """Saves a checkpoint, completely or not at all. All ranks must call it.

    Args:
        path: a folder that all ranks share, or an fsspec URL. A leading `~` is the home folder.
            An earlier checkpoint there is replaced, and other files are left alone.
        opt: a halfstep optimizer, or None. Its master weights, moments, step counts, group
            settings, loss scale and `seed` are saved.
        model: a module or a list of modules. It gives the parameters' names, and adds its
            buffers, the weights that `opt` lacks, and what `get_extra_state` returns.
        extra: your own values: None, numbers, strings, bytes, dtypes, tensors and NumPy arrays,
            in lists, tuples, sets and dicts. Rank 0's are saved, except for those in a `PerRank`.
        wait: with False, the call copies the state to host memory and returns while a thread
            writes it.
        group: the process group that makes this call, by default the world. Pass a `Parallel` to
            name the tensor group of a model that has tensor-parallel attributes and no `opt`.
        moments: False leaves the moments out.
        frozen: False leaves out weights that need no gradient and have no state in `opt`, such
            as the base model under LoRA. `load` then checks their names and shapes and leaves
            their values alone, so load the base model yourself.
        storage_options: passed on to fsspec, if `path` is a URL.

    Returns:
        A `BackgroundSave` with `wait=False`, and otherwise None.

    Raises:
        CheckpointError: if the checkpoint cannot be written.
    """
    opt = _unwrapped(opt)
    place, modules, parallel, ranks = _prepare(path, storage_options, opt, model, group)
    view = None if opt is None else opt._view()
    contents = contents_of(view, modules, parallel)
    world = communicator.connect(ranks)
    # A rank that waits would meet the others' training in its next collective.
    if len(set(_native.gather(world, b"1" if wait else b""))) > 1:
        raise ArgumentError("The ranks differ in `wait`.")
    stored = module_states.pack(world, modules or ())
    with raise_on_all_ranks(world):
        if opt is None and model is None and extra is None:
            raise ArgumentError("There is nothing to save: opt, model and extra are all None.")
        # Without the text of `extra`, a reader would hand back the modules' tensors in its place.
        if extra is not None or stored:
            stored += extra_values.pack(extra)
        for name, tensor, per_rank in stored:
            contents.add(name, tensor, "extra", per_rank=per_rank)
        notes = [] if opt is None else [*map(group_notes.encode, _described(opt))]
        if isinstance(opt, Wrapped) and moments:
            wrapped_state.add_for_save(opt, contents)
        for name, average in view.averages.of_buffers.items() if view else ():
            contents.add(name + _AVERAGE, average, "state", notes=_WHOLE)
    with place.interruptible():
        started = contents.native.save(
            place.folder, place.store, bool(moments), bool(frozen), notes, bool(wait)
        )
    return None if wait else BackgroundSave(started, place, ranks)


def load(
    path: "PathLike | Place",
    opt: Optimizer | None,
    model: Models | None = None,
    group: Ranks = None,
    *,
    moments: bool = True,
    strict: bool = True,
    per_rank: Literal["own", "all"] = "own",
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Verifies a checkpoint and loads it, in any parallel layout. All ranks must call it.

    Tensors are matched by name, and weights are set from their master weights, in whichever
    dtype the model now has. If the call raises, the model and the optimizer are unchanged. The
    exception is an error in a module's own `set_extra_state`, which is called last.

    Args:
        path: the checkpoint's folder or fsspec URL.
        opt: a halfstep optimizer, or None to load only the model. Its groups take their saved
            settings, such as `lr`. Keywords such as `max_grad_norm` and `moments` stay as they
            were given to the constructor.
        model: a module or a list of modules. It gives the parameters' names, and receives its
            buffers, its extra state and the weights that `opt` lacks.
        group: the process group that makes this call, by default the world.
        moments: False loads only the master weights and the loss scale into `opt`. Use it to
            change to another update rule, which is otherwise refused. `Adam` can load `AdamW`'s
            state without it.
        strict: False loads what matches, and logs the rest. Otherwise one error lists every
            tensor that is missing, unexpected or of another shape.
        per_rank: "all" gives each `PerRank` value as a list of all the saving ranks' values.
        storage_options: passed on to fsspec, if `path` is a URL.

    Returns:
        The `extra` that was saved, with its tensors on the CPU.

    Raises:
        CheckpointError: if the checkpoint is missing, is damaged or does not fit.
    """
    opt = _unwrapped(opt)
    place, modules, parallel, ranks = _prepare(path, storage_options, opt, model, group)
    view = None if opt is None else opt._view()
    contents = contents_of(view, modules, parallel)
    world = communicator.connect(ranks)
    states = module_states.ModuleStates(world, modules)
    accepted: dict[str, Any] = {}
    arrivals = None
    with raise_on_all_ranks(world):
        if per_rank not in ("own", "all"):
            raise ArgumentError(f"per_rank must be 'own' or 'all', not {per_rank!r}.")
        if isinstance(opt, Wrapped) and moments:
            arrivals = wrapped_state.Arrivals(opt, contents)

    def add_state(version: int, listed: list[tuple[str, int | None, str, str]]) -> None:
        averages = {name for name, *_ in listed if name.endswith(_AVERAGE)}
        for name in view.averages.buffers(view.engine) if view else ():
            if name + _AVERAGE in averages:
                contents.native.ask_for_state(Part().native(name + _AVERAGE))
        if arrivals is not None:
            arrivals.expect(version, [state for state in listed if state[0] not in averages])

    def accept(
        saved_ranks: int, groups: list[Any], extra: list[Any], state: list[Any], unmatched: str
    ) -> None:
        by_saver: defaultdict[int | None, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor, code, saver in extra:
            by_saver[saver][name] = typed(tensor, code)
        shared, own = by_saver[None], by_saver[world.rank] if saved_ranks == world.size else {}
        users = {name: t for name, t in shared.items() if not module_states.is_module_state(name)}
        wanted = [by_saver[rank] for rank in range(saved_ranks)] if per_rank == "all" else own
        accepted["extra"], accepted["lacks_own"] = extra_values.unpack(users, wanted)
        if (unfit := states.read(shared, own)) and strict:
            raise CheckpointError(
                f"The checkpoint '{printable(os.fsdecode(place.folder))}' does not fit. {unfit} To "
                "load what matches, turn `strict` off."
            )
        accepted["groups"] = [] if opt is None else _settings_of(opt, groups)
        accepted["averages"] = {
            name.removesuffix(_AVERAGE): t for name, _, t, *_ in state if name.endswith(_AVERAGE)
        }
        if arrivals is not None:
            arrivals.accept(saved_ranks, state)
        accepted.update(unmatched=f"{unmatched} {unfit}".strip(), ranks=saved_ranks)

    def follow() -> None:
        torch.autograd.graph.increment_version(contents.tensors)
        if view is not None:
            _follow(view, accepted["groups"], accepted["averages"])
        if arrivals is not None:
            arrivals.install(accepted["unmatched"])

    try:
        options = bool(moments), bool(strict), per_rank == "all"
        with place.interruptible():
            has_more = arrivals or (view and moments and view.engine.keeps_averages)
            asker = add_state if has_more else None
            contents.native.load(place.folder, place.store, *options, asker, accept)
    except KeyboardInterrupt:
        # Ctrl-C is raised only in Python: before the load changes anything, or after all of it.
        if contents.native.has_loaded:
            follow()
            states.install()
        raise
    follow()
    with raise_on_all_ranks(world):
        states.install()
    if accepted["unmatched"]:
        _log.warning("Loaded only what matches. %s", printable(accepted["unmatched"]))
    if accepted["lacks_own"]:
        _log.warning(
            "The checkpoint is from %d ranks, and has nothing of this rank's own: each PerRank "
            "value is None. per_rank='all' gives those of all ranks.",
            accepted["ranks"],
        )
    return accepted["extra"]


def meet(opt: Optimizer | None, group: Ranks) -> tuple[Parallel, "dist.ProcessGroup | None"]:
    """Collective. The layout and the ranks of a save or load, once their earlier saves are over."""
    opt = _unwrapped(opt)
    own = opt._distribution.parallel if isinstance(opt, Optimizer) else None
    parallel = group if isinstance(group, Parallel) else replace(own or Parallel(), group=group)
    ranks = communicator.as_group(parallel.group) if communicator.is_running() else parallel.group
    # An earlier save must not land after this call, and its failure must not go unheard.
    for earlier in [save for save in _unfinished if save._ranks is ranks]:
        earlier.wait()
    return parallel, ranks


def _unwrapped(opt: Any) -> Any:
    return innermost(opt) if isinstance(opt, torch.optim.Optimizer) else opt


def _prepare(
    path: "PathLike | Place",
    storage_options: Mapping[str, Any] | None,
    opt: Optimizer | None,
    model: Models | None,
    group: Ranks,
) -> tuple[Place, list[nn.Module] | None, Parallel, "dist.ProcessGroup | None"]:
    parallel, ranks = meet(opt, group)
    with raise_on_all_ranks(communicator.connect(ranks)):
        place = place_of(path, storage_options)
        if opt is not None and not isinstance(opt, Optimizer):
            raise ArgumentTypeError(
                f"opt must be a halfstep optimizer or None, not a {torch.typename(opt)}."
            )
        modules = None if model is None else _params.as_modules(model)
    return place, modules, parallel, ranks


def _described(opt: Optimizer) -> list[Group]:
    """The optimizer's groups, without the keys that the manifest has fields for."""
    if isinstance(opt, Wrapped):
        inners = opt.optimizers
        return [g | {_INNER: type(inner).__name__} for inner in inners for g in inner.param_groups]
    stored = ((*rule_of(group, opt._RULE).defaults, *STATE_KEYS) for group in opt.param_groups)
    pairs = zip(opt.param_groups, stored, strict=True)
    return [{k: v for k, v in group.items() if k not in keys} for group, keys in pairs]


def _settings_of(opt: Optimizer, groups: list[tuple[Group, str] | None]) -> list[Group | None]:
    """The validated settings that each of the optimizer's groups takes from the checkpoint."""
    found: list[Group | None] = []
    device = next((p.device for p in _params.listed(opt.param_groups)), torch.device("cpu"))
    for current, described, saved in zip(opt.param_groups, _described(opt), groups, strict=True):
        settings = None
        if saved:
            settings = group_notes.decode(saved[1], device) | saved[0]
            if not isinstance(opt, Wrapped):
                settings.pop("rule", None)  # In an older file, it is a key of the user's own.
        if settings:
            if (theirs := settings.pop(_INNER, None)) != described.get(_INNER):
                raise CheckpointError(
                    f"The checkpoint has the state of a {theirs}, and this optimizer wraps a "
                    f"{described.get(_INNER)}. To load only the weights and the loss scale, turn "
                    "`moments` off."
                )
            opt._check_group(current | settings)
        found.append(settings)
    return found


def _follow(view: StateView, settings: list[Group | None], averages: dict[str, Tensor]) -> None:
    """Updates the optimizer's `state`, groups and buffer averages to match the core's load."""
    view.show_changes()
    view.engine.note_scale()
    view.engine.write_log()
    pairs = zip(view.groups, settings, strict=True)
    group_notes.install((group, saved) for group, saved in pairs if saved)
    view.averages.load(averages)

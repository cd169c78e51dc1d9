"""Checkpoints that survive a crash and load in any layout."""

import atexit
import json
import logging
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, TypeAlias, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _extra, _formats, _groups, _inner_state, _native, _torch_comm
from halfstep._contents import STORED_AS, Contents, contents_of
from halfstep._groups import Group, Models
from halfstep._run_state import RUN_KEY
from halfstep.errors import ArgumentError, ArgumentTypeError, CheckpointError, Error
from halfstep.optimizer import Optimizer
from halfstep.parallel import Parallel, together
from halfstep.wrapper import Wrapped

Path: TypeAlias = "str | bytes | os.PathLike[str]"
Ranks: TypeAlias = "dist.ProcessGroup | Parallel | None"

# In a group's notes, the class of the optimizer that was wrapped.
_INNER = "wrapped_optimizer"

_log = logging.getLogger("halfstep")
_warned_of: set[type[nn.Module]] = set()


class BackgroundSave:
    """A save that is under way. It takes effect as soon as all ranks have written."""

    def __init__(self, native: _native.BackgroundSave, ranks: object) -> None:
        self._native = native
        self._ranks = ranks
        _unfinished.append(self)

    def wait(self) -> None:
        """Collective. Returns once the checkpoint is on disk, or raises on all ranks."""
        with suppress(ValueError):
            _unfinished.remove(self)
        self._native.wait()


_unfinished: list[BackgroundSave] = []


@atexit.register
def _finish_before_exit() -> None:
    while _unfinished:
        try:
            _unfinished.pop(0)._native.finish()
        except Error as error:
            _log.error("A background save failed: %s", error)


@overload
def save(
    path: Path,
    opt: Optimizer | None,
    model: Models | None = None,
    extra: Any = None,
    wait: Literal[True] = True,
    group: Ranks = None,
    *,
    moments: bool = True,
) -> None: ...
@overload
def save(
    path: Path,
    opt: Optimizer | None,
    model: Models | None = None,
    extra: Any = None,
    *,
    wait: Literal[False],
    group: Ranks = None,
    moments: bool = True,
) -> BackgroundSave: ...
def save(
    path: Path,
    opt: Optimizer | None,
    model: Models | None = None,
    extra: Any = None,
    wait: bool = True,
    group: Ranks = None,
    *,
    moments: bool = True,
) -> BackgroundSave | None:
    """Saves to the folder `path`, whole or not at all, also over an earlier checkpoint.

    Args:
        opt: its masters, moments, step counts, settings and loss scale are saved.
        model: gives the parameters' names, and adds its buffers and other weights.
        extra: nested plain values and tensors. Rank 0's are kept, unless wrapped in `PerRank`.
        wait: False returns once the state is copied, with a handle that has `wait()`.
        group: the ranks that make this call together. None is the world.
        moments: False leaves them out.
    """
    folder, contents, ranks = _prepare(path, opt, model, group)
    world = _torch_comm.connect(ranks)
    # A rank that waits would meet the others' training in its next collective.
    if len(set(_native.gather(world, b"1" if wait else b""))) > 1:
        raise ArgumentError("The ranks differ in `wait`.")
    with together(world):
        if opt is None and model is None and extra is None:
            raise ArgumentError("There is nothing to save: opt, model and extra are all None.")
        for name, tensor, per_rank in () if extra is None else _extra.pack(extra):
            contents.add(name, tensor, "extra", per_rank=per_rank)
        notes = [] if opt is None else [*map(_notes_of, _described(opt))]
        if isinstance(opt, Wrapped) and moments:
            _inner_state.add_for_save(opt, contents)
    if model is not None:
        _warn_of_extra_state(_groups.as_modules(model))
    started = contents.native.save(folder, bool(moments), notes, bool(wait))
    return None if started is None else BackgroundSave(started, ranks)


def load(
    path: Path,
    opt: Optimizer | None,
    model: Models | None = None,
    group: Ranks = None,
    *,
    moments: bool = True,
    strict: bool = True,
) -> Any:
    """Loads a checkpoint from any layout, and returns its `extra`, with tensors on the host.

    Tensors are matched by name, and weights are set from their masters. If it raises, nothing has
    changed.

    Args:
        model: gives the parameters' names, and gets its buffers and other weights.
        group: the ranks that make this call together. None is the world.
        moments: False loads only masters and the loss scale, and leaves the rest of `opt` alone.
        strict: False loads what matches, and logs what does not.
    """
    folder, contents, ranks = _prepare(path, opt, model, group)
    accepted: dict[str, Any] = {}
    arrivals = None
    with together(_torch_comm.connect(ranks)):
        if isinstance(opt, Wrapped) and moments:
            arrivals = _inner_state.Arrivals(opt, contents, folder)

    def accept(loaded: dict[str, Any]) -> None:
        stored = [(name, _typed(t, code), own) for name, t, code, own in loaded["extra"]]
        accepted["extra"], accepted["lacks_own"] = _extra.unpack(stored)
        accepted["groups"] = [] if opt is None else _settings_of(opt, loaded["groups"])
        if arrivals is not None:
            arrivals.check(loaded["ranks"])
        accepted.update(unmatched=loaded["unmatched"], ranks=loaded["ranks"])

    def follow() -> None:
        _follow(opt, contents, accepted["groups"])
        if arrivals is not None:
            arrivals.install(accepted["unmatched"])

    try:
        contents.native.load(folder, bool(moments), bool(strict), accept)
    except KeyboardInterrupt:
        # It is heard only in Python: before the load has changed anything, or after all of it.
        if contents.native.has_loaded:
            follow()
        raise
    follow()
    if accepted["unmatched"]:
        _log.warning("Loaded only what matches. %s", accepted["unmatched"])
    if accepted["lacks_own"]:
        _log.warning(
            "The checkpoint is from %d ranks, and has nothing of this rank's own: each PerRank "
            "value is None.",
            accepted["ranks"],
        )
    return accepted["extra"]


def _prepare(
    path: Path, opt: Optimizer | None, model: Models | None, group: Ranks
) -> tuple[bytes, Contents, "dist.ProcessGroup | None"]:
    own = opt._parallel if isinstance(opt, Optimizer) else None
    parallel = group if isinstance(group, Parallel) else replace(own or Parallel(), group=group)
    ranks = _torch_comm.as_group(parallel.group) if _torch_comm.is_running() else parallel.group
    # An earlier save must not land after this call, and its failure must not go unheard.
    for earlier in [save for save in _unfinished if save._ranks is ranks]:
        earlier.wait()
    with together(_torch_comm.connect(ranks)):
        if not isinstance(path, str | bytes | os.PathLike):
            raise ArgumentTypeError(
                f"The first argument is the path, not a {torch.typename(path)}."
            )
        if not (folder := os.fsencode(path)) or b"\0" in folder:
            raise ArgumentError(f"{path!r} is not a path.")
        if opt is not None and not isinstance(opt, Optimizer):
            raise ArgumentTypeError(
                f"opt must be a halfstep optimizer or None, not a {torch.typename(opt)}."
            )
        modules = None if model is None else _groups.as_modules(model)
    return folder, contents_of(opt, modules, parallel), ranks


def _warn_of_extra_state(modules: list[nn.Module]) -> None:
    """It may be any object, with no placement, so only its owner can say how to keep it."""
    kinds = {type(inner) for module in modules for inner in module.modules()}
    with_state = {kind for kind in kinds if kind.get_extra_state is not nn.Module.get_extra_state}
    if fresh := with_state - _warned_of:
        _warned_of.update(fresh)
        _log.warning(
            "A checkpoint leaves out what get_extra_state() gives in %s. To keep it, put it into "
            "`extra`.",
            ", ".join(sorted(kind.__name__ for kind in fresh)),
        )


def _described(opt: Optimizer) -> list[Group]:
    """Its groups, less what the manifest has fields for."""
    if isinstance(opt, Wrapped):
        inners = opt.optimizers
        return [g | {_INNER: type(inner).__name__} for inner in inners for g in inner.param_groups]
    own = (*opt._SETTINGS, *_formats.Format._fields)
    return [{k: v for k, v in g.items() if k not in own} for g in opt.param_groups]


def _notes_of(group: Group) -> str:
    """What schedulers and users keep in a group, as far as it is plain."""
    notes = []
    for key, value in group.items():
        if key in (*_groups.OWN_KEYS, RUN_KEY, "name"):
            continue
        encoder = _extra.Encoder()
        plain = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        with suppress(ArgumentTypeError):
            pair = [encoder.encode(key, "A key"), encoder.encode(plain, f"The group's {key!r}")]
            notes += [] if encoder.tensors else [pair]
    return json.dumps(["dict", *notes])


def _settings_of(opt: Optimizer, groups: list[dict[str, Any] | None]) -> list[Group | None]:
    """What each of its groups is to take over, checked."""
    found: list[Group | None] = []
    for current, described, saved in zip(opt.param_groups, _described(opt), groups, strict=True):
        settings = saved and _notes_in(saved) | {key: saved[key] for key in opt._SETTINGS}
        if settings:
            if (theirs := settings.pop(_INNER, None)) != described.get(_INNER):
                raise CheckpointError(
                    f"The checkpoint has the state of a {theirs}, and this optimizer wraps a "
                    f"{described.get(_INNER)}. To load only the weights and the loss scale, turn "
                    "`moments` off."
                )
            opt._hyperparameters(current | settings)
        found.append(settings)
    return found


def _notes_in(saved: dict[str, Any]) -> Group:
    notes = _extra.decode(saved["notes"], {}, {}) if saved["notes"].startswith('["dict"') else {}
    if not isinstance(notes, dict) or any(key in notes for key in _groups.OWN_KEYS):
        raise CheckpointError("The checkpoint's notes on a parameter group cannot be read.")
    return notes


def _typed(carrier: Tensor, stored_as: str) -> Tensor:
    return next((carrier.view(t) for t, name in STORED_AS.items() if name == stored_as), carrier)


def _follow(opt: Optimizer | None, contents: Contents, settings: list[Group | None]) -> None:
    """Brings what Python holds in line with what the core has loaded."""
    torch.autograd.graph.increment_version(contents.tensors)
    if opt is None:
        return
    engine = opt._link.engine
    unseen = (i for i, p in enumerate(engine.params()) if not engine.owns(i, opt._held.get(p)))
    opt._link.expose([index for index in unseen if engine.state(index)], opt._held)
    for group, saved in zip(opt.param_groups, settings, strict=True):
        for key, value in (saved or {}).items():
            # A CUDA graph or a scheduler may hold the tensor.
            if isinstance(group.get(key), Tensor) and isinstance(value, int | float):
                group[key].detach().fill_(value)
            else:
                group[key] = value

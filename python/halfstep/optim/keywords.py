"""The keywords that all optimizers share: their types, defaults and help, and misspellings."""

import difflib
import inspect
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from halfstep import _native
from halfstep._params import Models
from halfstep._values import integer, local_path, number
from halfstep.distributed.parallel import Choice
from halfstep.distributed.zero.settings import Zero
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.loss_scale import DynamicLossScale

Documented = TypeVar("Documented")


@dataclass(frozen=True)
class SpikeGuard:
    """Skips a step whose gradient norm is far above those of the last steps that were taken.

    Args:
        sigmas: a spike is more than this many standard deviations over their mean,
        min_ratio: and more than this many times the mean.
        window: how many norms count. At most 1024.
        armed_after: no step is skipped until this many are known.
        patience: after this many skips in a row, the new level is accepted.
    """

    sigmas: float = 6.0
    min_ratio: float = 2.5
    window: int = 128
    armed_after: int = 64
    patience: int = 3

    def native(self) -> _native.SpikeGuard:
        return _native.SpikeGuard(
            number("sigmas", self.sigmas),
            number("min_ratio", self.min_ratio),
            integer("window", self.window),
            integer("armed_after", self.armed_after),
            integer("patience", self.patience),
        )


@dataclass(frozen=True)
class EMA:
    """An exponential moving average of the masters: e += (1 - decay) * (master - e).

    Args:
        decay: at least 0, and under 1.
        warmup: update number t has a decay of at most (1 + t) / (10 + t).
        every: the average is updated in every so many steps that are not skipped.
    """

    decay: float
    warmup: bool = False
    every: int = 1

    def native(self) -> _native.Ema:
        decay, every = number("The EMA's decay", self.decay), integer("every", self.every)
        return _native.Ema(decay, bool(self.warmup), every)


@dataclass(frozen=True)
class Offload:
    """Keeps the state of GPU parameters on the host, where the CPU updates it.

    For parameters on the CPU, only `path` has an effect.

    Args:
        gradients: move each gradient to the host as soon as backward has made it. Micro-batches
            add up there in float32.
        overlap: `step` returns after its decision, and the CPU updates during the next forward.
            Whatever reads a weight or the state waits for it. The optimizer needs the model.
        path: a folder. The state lives in a scratch file there, and not in memory.
        window_bytes: the most state from `path` that is in memory, and the most gradients that
            wait on the GPU. At least 8 MiB.
    """

    gradients: bool = False
    overlap: bool = False
    path: str | os.PathLike[str] | None = None
    window_bytes: int = 256 * 2**20

    def native(self) -> _native.Offload:
        for name in ("gradients", "overlap"):
            if (value := getattr(self, name)) not in (True, False):
                raise ArgumentTypeError(f"Offload's {name} must be True or False, not {value!r}.")
        window = integer("window_bytes", self.window_bytes)
        return _native.Offload(
            bool(self.gradients), bool(self.overlap), scratch_folder(self.path), window
        )


def scratch_folder(path: str | os.PathLike[str] | None) -> bytes:
    """The folder for a file of state, or empty for none."""
    if not isinstance(path, str | bytes | os.PathLike | None):
        raise ArgumentTypeError(f"path must be a folder or None, not {path!r}.")
    return b"" if path is None else os.path.abspath(local_path(path))


class Keywords(TypedDict, total=False):
    """Keywords of every halfstep optimizer:
    max_grad_norm: clip the gradients to this norm.
    norm_type: any p >= 1, or inf.
    clip_per_group: clip each group by its own norm.
    loss_scale: "auto" is dynamic if any parameter is float16 or the loss comes from float16
        autocast, and else none. Or "dynamic", None, a number, or a DynamicLossScale.
    max_skipped_steps: raise NonFiniteError after this many skips in a row that a lower loss
        scale cannot cure. None never raises.
    accumulate_in_fp32: sum the 16-bit gradients of micro-batches in float32, as each
        parameter's `main_grad`. A step uses the sums up.
    moments: "fp32", or "bf16" or "8bit". A group may have its own.
    master_weights: False updates bfloat16 weights directly. A group may have its own.
    cautious_decay: decay a weight only where the update too moves it toward zero. For rules with
        decoupled decay. A group may have its own.
    ema: keep a float32 moving average of the masters. Its decay, or an EMA.
    seed: of stochastic rounding, which low-precision state uses.
    offload: keep the state of GPU parameters on the host, and update it there. True, or an
        Offload.
    parallel: the ranks that step together. None finds out from the parameters, and False
        keeps the step local.
    zero: in place of DDP, 1 shards the state and 2 the gradients too. Or a Zero.
    model: gives the parameters' names when `params` does not.
    skip_spikes: skip a step whose norm is far above recent ones. True, or a SpikeGuard.
    log_path: append each step to this file as JSON Lines, from one rank.
    log_tensors_every: how often the log gets figures for each tensor. 0 is never.
    check_replicas_every: run `check_replicas` after so many steps, and report what it finds.
    """

    max_grad_norm: float | None
    norm_type: float | str
    clip_per_group: bool
    loss_scale: float | str | DynamicLossScale | None
    max_skipped_steps: int | None
    accumulate_in_fp32: bool
    moments: str
    master_weights: bool
    cautious_decay: bool
    ema: float | EMA | None
    seed: int
    offload: bool | Offload
    parallel: Choice
    zero: int | Zero
    model: Models | None
    skip_spikes: bool | SpikeGuard
    log_path: str | os.PathLike[str] | None
    log_tensors_every: int
    check_replicas_every: int | None


DEFAULTS: Keywords = {
    "max_grad_norm": None,
    "norm_type": 2.0,
    "clip_per_group": False,
    "loss_scale": "auto",
    "max_skipped_steps": 100,
    "accumulate_in_fp32": False,
    "moments": "fp32",
    "master_weights": True,
    "cautious_decay": False,
    "ema": None,
    "seed": 0,
    "offload": False,
    "parallel": None,
    "zero": 0,
    "model": None,
    "skip_spikes": False,
    "log_path": None,
    "log_tensors_every": 100,
    "check_replicas_every": None,
}

_GROUP_KEYS = ("rule", "data_group", "moments", "master_weights", "cautious_decay")
# Other libraries' names.
_SYNONYMS = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "ema_decay": "ema",
    "wd": "weight_decay",
    "clip": "max_grad_norm",
    "clip_grad": "max_grad_norm",
    "grad_clip": "max_grad_norm",
    "clip_norm": "max_grad_norm",
}


def with_keywords(target: Documented) -> Documented:
    """Spells `**keywords` out in the signature and the help of a class or a function."""
    function: Any = vars(target)["__init__"] if isinstance(target, type) else target
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    shared = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in DEFAULTS.items()
    )
    function.__signature__ = signature.replace(parameters=[*own, *shared])
    title, _, lines = (Keywords.__doc__ or "").partition("\n")
    listed = "".join(f"\n    {line}" for line in inspect.cleandoc("\n" + lines).splitlines())
    target.__doc__ = f"{inspect.cleandoc(target.__doc__ or '')}\n\n{title}{listed}"
    return target


def check_keywords(given: Iterable[str], arguments: Collection[str]) -> None:
    """Refuses an unknown keyword. `arguments` are the optimizer's own."""
    known = [*arguments, *DEFAULTS]
    for key in sorted({*given} - DEFAULTS.keys()):
        synonym = [_SYNONYMS[key]] if _SYNONYMS.get(key) in known else []
        nearest = synonym or difflib.get_close_matches(key.lower(), known, 1, 0.5)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        if key in _GROUP_KEYS:
            hint = " It is a key of a parameter group."
        raise ArgumentTypeError(f"The optimizer got an unexpected keyword argument {key!r}.{hint}")


def check_group_keys(group: Mapping[Any, Any], settings: Collection[str]) -> None:
    """Refuses keys that the optimizer would seem to follow, and would not.

    Any other key is the user's own, as in torch. `settings` are the keys that the group may set.
    """
    known = (*settings, *_GROUP_KEYS)
    for key in group:
        if key in known or key in ("params", "model") or not isinstance(key, str):
            continue
        if key in DEFAULTS:
            each = ", and with clip_per_group=True each group is clipped by its own norm"
            raise ArgumentError(
                f"A parameter group cannot have its own {key!r}. Give it to the optimizer"
                f"{each if key == 'max_grad_norm' else ''}."
            )
        if meant := next(
            (k for k in DEFAULTS if k not in known and _is_slip(key, k) and "_" in k), ""
        ):
            raise ArgumentError(
                f"A parameter group has the key {key!r}. If you meant {meant!r}, give that to the "
                "optimizer. If it is your own, give it another name."
            )
        meant = "lr" if key == "learning_rate" else next((k for k in known if _is_slip(key, k)), "")
        if meant:
            raise ArgumentError(
                f"A parameter group has the key {key!r}, which would be ignored. Did you mean "
                f"{meant!r}? If it is your own, give it another name."
            )


def _is_slip(typed: str, name: str) -> bool:
    """Whether the two differ only in case, or a long name in one letter or one swap."""
    typed = typed.lower()
    if typed == name or len(name) < 5:
        return typed == name
    start = next(i for i in range(len(name) + 1) if typed[i : i + 1] != name[i : i + 1])
    a, b = typed[start:], name[start:]
    return a[1:] in (b[1:], b) or a == b[1:] or a[1::-1] + a[2:] == b

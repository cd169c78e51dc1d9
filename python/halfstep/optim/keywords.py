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
    """Settings for `skip_spikes`, which skips a step whose gradient norm is far above recent ones.

    A norm is a spike if it passes both `sigmas` and `min_ratio`. All ranks skip together, and the
    loss scale stays as it is.

    Args:
        sigmas: a spike is more than this many standard deviations above the recent norms' mean.
        min_ratio: a spike is also more than this many times that mean. Gradient norms have heavy
            tails, so `sigmas` alone would skip sound steps.
        window: the number of recent norms that count, at most 1024. They are saved with the
            optimizer. Norms of skipped steps, and norms of zero, do not count.
        armed_after: no step is skipped until this many norms are known.
        patience: after this many skips in a row, the new level is accepted. If the norm falls
            back, the limit follows it within one window.
    """

    sigmas: float = 6.0
    min_ratio: float = 2.5
    window: int = 128
    armed_after: int = 64
    patience: int = 3

    def native(self) -> _native.SpikeGuard:
        """Converts the settings for the C++ extension. It is for halfstep's own use."""
        return _native.SpikeGuard(
            number("sigmas", self.sigmas),
            number("min_ratio", self.min_ratio),
            integer("window", self.window),
            integer("armed_after", self.armed_after),
            integer("patience", self.patience),
        )


@dataclass(frozen=True)
class EMA:
    """Settings for `ema`, an exponential moving average of the master weights.

    The average starts from the master weights, and each update is::

        average += (1 - decay) * (master - average)

    Args:
        decay: at least 0 and below 1.
        warmup: limit the decay of update number t to (1 + t) / (10 + t).
        every: update the average once in this many steps. Skipped steps do not count.
    """

    decay: float
    warmup: bool = False
    every: int = 1

    def native(self) -> _native.Ema:
        """Converts the settings for the C++ extension. It is for halfstep's own use."""
        decay, every = number("The EMA's decay", self.decay), integer("every", self.every)
        return _native.Ema(decay, bool(self.warmup), every)


@dataclass(frozen=True)
class Offload:
    """Settings for `offload`, which keeps the optimizer state of GPU parameters in host memory.

    The GPU computes the norm and decides whether to skip, and the CPU runs the update.
    `offload=True` is `Offload()`. For parameters on the CPU, only `path` and its `window_bytes`
    have an effect.

    Args:
        gradients: move each gradient to the host as soon as backward has computed it. Micro-batches
            are summed there in float32.
        overlap: return from `step` before the update, which the CPU then runs during the next
            forward pass. Each layer waits only for its own weights. The optimizer needs the model,
            as `params` or `model=`.
        path: a folder. The state lives in a scratch file there instead of in memory.
        window_bytes: the most state from `path` that is in memory at once, and the most gradient
            bytes that wait on the GPU beside the newest gradient. It must be at least 8 MiB.
    """

    gradients: bool = False
    overlap: bool = False
    path: str | os.PathLike[str] | None = None
    window_bytes: int = 256 * 2**20

    def native(self) -> _native.Offload:
        """Converts the settings for the C++ extension. It is for halfstep's own use."""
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
    max_grad_norm: clip the gradients to this global norm. The norm is reported either way.
    norm_type: the order of that norm: any p >= 1, or inf.
    clip_per_group: clip each parameter group by its own norm.
    loss_scale: "auto", "dynamic", None, a fixed number or a `DynamicLossScale`. "auto" is dynamic
        if any parameter is float16, or once `backward` gets a loss from float16 autocast, and is
        off otherwise.
    max_skipped_steps: raise `NonFiniteError` after this many non-finite steps in a row that a lower
        loss scale cannot cure. None never raises.
    accumulate_in_fp32: sum the 16-bit gradients of micro-batches in float32, in `p.main_grad`. The
        sums take 4 bytes per parameter until the step.
    moments: how the moments are stored: "fp32", "bf16" or "8bit". A group may set its own.
    master_weights: False keeps no master weights, and updates bfloat16 weights directly with
        stochastic rounding. A group may set its own.
    cautious_decay: decay a weight only where the update also moves it toward zero. It is for rules
        with decoupled weight decay: AdamW, Lion, AdEMAMix and Muon. A group may set its own.
    ema: keep a float32 moving average of the master weights. Pass its decay, or an `EMA`.
    seed: the seed of the stochastic rounding that low-precision state uses. It is any 64-bit
        integer, the same on all ranks. Loading saved state replaces it.
    offload: keep the state of GPU parameters on the host, and update it there. Pass True, or an
        `Offload`.
    parallel: a `Parallel` that names the ranks that step together. None infers them from the
        parameters, and False keeps the step local to this rank.
    zero: the ZeRO stage, or a `Zero`. ZeRO replaces DDP. Stage 1 shards the optimizer state, and
        stage 2 also shards the gradients.
    model: the module or modules, if `params` is not the model itself. It gives the parameters
        their names, and gives ZeRO, `ema` and `offload` the modules and buffers.
    skip_spikes: skip a step whose gradient norm is far above recent ones. Pass True, or a
        `SpikeGuard`.
    log_path: append each step to this file as JSON Lines. Give each optimizer its own file. Under a
        `Parallel`, the lowest rank that has a path writes it. Otherwise rank 0 does, or every rank
        if the path contains "{rank}".
    log_tensors_every: the number of steps between per-tensor statistics in that log. The first step
        has them too, and 0 turns them off.
    check_replicas_every: run `check_replicas` once in this many steps, the same on all ranks. A
        mismatch is logged as a warning, and appears in `report.mismatches` and the run log.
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

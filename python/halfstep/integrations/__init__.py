"""Adapters for Hugging Face's Trainer, Accelerate, Lightning, torchtitan and timm.

`register` adds halfstep's optimizers to those that transformers and timm know by name. `Trainer`,
`Accelerator`, `LightningCallback` and `TitanOptimizers` each import their library on first use, and
raise `UnavailableError` if it is missing. halfstep does not install these libraries.
"""

import importlib
from typing import TYPE_CHECKING, Any

from halfstep.errors import UnavailableError
from halfstep.integrations import _import_hooks

if TYPE_CHECKING:
    from halfstep.integrations._accelerate import Accelerator as Accelerator
    from halfstep.integrations._lightning import LightningCallback as LightningCallback
    from halfstep.integrations._torchtitan import TitanOptimizers as TitanOptimizers
    from halfstep.integrations._transformers import Trainer as Trainer

_ADAPTERS = {
    "Accelerator": ("_accelerate", ["accelerate"]),
    "LightningCallback": ("_lightning", ["lightning"]),
    "TitanOptimizers": ("_torchtitan", ["torchtitan"]),
    "Trainer": ("_transformers", ["transformers", "accelerate"]),
}


class MissingPackageError(UnavailableError):
    """The library that an adapter needs is not installed, or its version is not supported."""


def register() -> None:
    """Makes halfstep's optimizers available by name in transformers and timm.

    The names are `halfstep_adamw`, `halfstep_adam`, `halfstep_sgd`, `halfstep_lion`,
    `halfstep_ademamix`, `halfstep_muon` and `halfstep_schedulefreeadamw`. They work as `optim` in
    `transformers.Trainer` and its subclasses, and in timm's `create_optimizer_v2`.

    Call this before you create or parse the training arguments. It imports neither library. It
    affects only a run that names a halfstep optimizer, or is given one or its class.
    `python -m halfstep.run COMMAND...` does the same for a program that you cannot edit.
    """
    _import_hooks.install()


def __getattr__(name: str) -> Any:
    if name not in _ADAPTERS:
        raise AttributeError(
            f"halfstep.integrations has no {name!r}. It has register, {', '.join(_ADAPTERS)}."
        )
    module, packages = _ADAPTERS[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        if (missing := (error.name or "").partition(".")[0]) not in packages:
            raise
        raise MissingPackageError(
            f"halfstep.integrations.{name} needs the package {missing}: "
            f"pip install {' '.join(packages)}",
            name=missing,
        ) from error

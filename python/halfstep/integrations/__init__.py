"""Adapters for trainers. Each imports its trainer's package at first use.

They are `Trainer` for Hugging Face's, `Accelerator`, `LightningCallback` and `TitanOptimizers`.
`register` adds halfstep's optimizers to those that transformers and timm know by name.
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
    """An adapter's trainer is not installed, or is a release that it cannot work with."""


def register() -> None:
    """Makes `optim="halfstep_adamw"`, and each other rule, work in transformers' own Trainer.

    Call it before the training arguments are made or parsed. It also adds the rules to timm's
    registry. It imports neither package, and changes no run that does not ask for halfstep.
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

"""Adapters for trainers. Each imports its trainer's package at first use.

They are `Trainer` for Hugging Face's, `Accelerator` and `LightningCallback`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from halfstep.errors import UnavailableError

if TYPE_CHECKING:
    from halfstep.integrations._accelerate import Accelerator as Accelerator
    from halfstep.integrations._lightning import LightningCallback as LightningCallback
    from halfstep.integrations._transformers import Trainer as Trainer

_ADAPTERS = {
    "Accelerator": ("_accelerate", ["accelerate"]),
    "LightningCallback": ("_lightning", ["lightning"]),
    "Trainer": ("_transformers", ["transformers", "accelerate"]),
}


class MissingPackageError(UnavailableError):
    """An adapter's trainer is not installed, or is a release that it cannot work with."""


def __getattr__(name: str) -> Any:
    if name not in _ADAPTERS:
        raise AttributeError(
            f"halfstep.integrations has no {name!r}. It has {', '.join(_ADAPTERS)}."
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

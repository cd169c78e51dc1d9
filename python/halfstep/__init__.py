"""The mixed-precision optimizer step in two passes over memory."""

from typing import Any

# First, so that the extension finds PyTorch's OpenMP runtime loaded and shares its threads.
import torch  # noqa: F401

from halfstep import _native, convert, integrations, nn, ops, utils
from halfstep._extra import PerRank
from halfstep.checkpoint import BackgroundSave, load, save
from halfstep.clip import clip_grad_norm_
from halfstep.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    CommunicationError,
    Error,
    NonFiniteError,
    StepError,
    UnavailableError,
)
from halfstep.health import SpikeGuard
from halfstep.loss_scale import DynamicLossScale
from halfstep.optimizer import Optimizer
from halfstep.parallel import Parallel
from halfstep.patching import patch, unpatch
from halfstep.placement import place
from halfstep.replicas import check_replicas
from halfstep.report import Growth, Mismatch, NonFinite, Report
from halfstep.rules import SGD, Adam, AdamW, Lion
from halfstep.stragglers import StragglerReport, Stragglers
from halfstep.wrapper import Wrapped, wrap
from halfstep.zero import Zero

__version__ = _native.version()

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "ArgumentError",
    "ArgumentTypeError",
    "BackgroundSave",
    "CheckpointError",
    "CommunicationError",
    "DynamicLossScale",
    "Error",
    "Growth",
    "Lion",
    "Mismatch",
    "NonFinite",
    "NonFiniteError",
    "Optimizer",
    "Parallel",
    "PerRank",
    "Report",
    "SpikeGuard",
    "StepError",
    "StragglerReport",
    "Stragglers",
    "UnavailableError",
    "Wrapped",
    "Zero",
    "backends",
    "check_replicas",
    "clip_grad_norm_",
    "convert",
    "integrations",
    "load",
    "nn",
    "ops",
    "patch",
    "place",
    "save",
    "unpatch",
    "utils",
    "wrap",
]


def backends() -> dict[str, Any]:
    """What this build can run here.

    `cpu` is the instruction set in use and `cpu_available` lists those that the variable
    HALFSTEP_ISA may name. `cuda` says whether GPU tensors can be stepped here, and `cuda_built`,
    `mpi` and `nccl` whether each is built in.
    """
    return _native.backends()

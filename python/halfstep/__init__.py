"""The mixed-precision optimizer step in two passes over memory."""

from typing import Any

# First, so that the extension finds PyTorch's OpenMP runtime loaded and shares its threads.
import torch  # noqa: F401

from halfstep import _native, convert, integrations, nn, ops, utils
from halfstep.casting import cast
from halfstep.checkpoint import BackgroundSave, Checkpoints, PerRank, load, save
from halfstep.clip import clip_grad_norm_
from halfstep.distributed.parallel import Parallel
from halfstep.distributed.placement import place
from halfstep.distributed.stragglers import StragglerReport, Stragglers
from halfstep.distributed.zero.settings import Zero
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
from halfstep.loss_scale import DynamicLossScale
from halfstep.optim.keywords import EMA, Offload, SpikeGuard
from halfstep.optim.muon import Muon
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.replicas import check_replicas
from halfstep.optim.rules import SGD, Adam, AdamW, AdEMAMix, Lion
from halfstep.optim.schedule_free import ScheduleFreeAdamW
from halfstep.optim.wrap.wrapped import Wrapped, wrap
from halfstep.patching import patch, unpatch
from halfstep.report import Growth, Mismatch, NonFinite, Report

__version__ = _native.version()

__all__ = [
    "EMA",
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "ArgumentError",
    "ArgumentTypeError",
    "BackgroundSave",
    "CheckpointError",
    "Checkpoints",
    "CommunicationError",
    "DynamicLossScale",
    "Error",
    "Growth",
    "Lion",
    "Mismatch",
    "Muon",
    "NonFinite",
    "NonFiniteError",
    "Offload",
    "Optimizer",
    "Parallel",
    "PerRank",
    "Report",
    "ScheduleFreeAdamW",
    "SpikeGuard",
    "StepError",
    "StragglerReport",
    "Stragglers",
    "UnavailableError",
    "Wrapped",
    "Zero",
    "backends",
    "cast",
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
    """Returns a dict that says what this build can run on this machine.

    The environment variable `HALFSTEP_ISA` forces an instruction set (`avx512`, `avx2`, `neon` or
    `baseline`) on the optimizers that are built after it is set.

    The dict has these keys:

    - "cpu": the instruction set in use.
    - "cpu_available": the instruction sets that this processor runs.
    - "cuda": whether halfstep can step GPU tensors here.
    - "cuda_built": whether the CUDA kernels are built in.
    - "mpi", "nccl": whether that transport is built in. Only the C++ API uses them.
    """
    return _native.backends()

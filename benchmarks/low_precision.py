"""The low-precision formats beside the exact step, and any low-bit AdamWs that are installed."""

import importlib
from typing import Any

import torch
from torch import Tensor

from .compare import Row, print_table
from .contenders import ADAMW, Halfstep
from .timing import time_interleaved
from .workloads import Workload, copy_parameters, random_parameters

FORMATS: dict[str, dict[str, Any]] = {
    "halfstep": {},
    "bf16 moments": {"moments": "bf16"},
    "8-bit moments": {"moments": "8bit"},
    "bf16 moments, no master": {"moments": "bf16", "master_weights": False},
    "8-bit moments, no master": {"moments": "8bit", "master_weights": False},
}
# They only update: they take no norm, and neither clip nor check for overflow.
OTHER_LIBRARIES = {"torchao": {"bf16_stochastic_round": True}, "bitsandbytes": {}}


def library_row(package: str, parameters: list[Tensor]) -> Row:
    kind = importlib.import_module(f"{package}.optim").AdamW8bit
    optimizer = kind(copy_parameters(parameters), **ADAMW, **OTHER_LIBRARIES[package])
    optimizer.step()  # torchao compiles a kernel for each shape.
    return Row(optimizer.step)


def compare_formats(workload: Workload, device: str, rounds: int) -> None:
    print(f"\n{workload.title} in bf16, in each format", flush=True)
    parameters = random_parameters(workload.shapes, torch.bfloat16, device)
    ours = {name: Halfstep(copy_parameters(parameters), **keys) for name, keys in FORMATS.items()}
    rows = {name: Row(each.step, each.state_bytes) for name, each in ours.items()}
    for package in OTHER_LIBRARIES:
        try:
            rows[f"{package}'s bare AdamW8bit"] = library_row(package, parameters)
        except Exception as error:  # Absent, or without a kernel or a compiler for this device.
            print(f"  {package} is left out: {str(error).splitlines()[0]:.100}")
    seconds = time_interleaved({name: row.step for name, row in rows.items()}, rounds, device)
    print_table(rows, seconds, workload.size)
    for each in ours.values():
        each.checked_report()

"""Time halfstep's checkpoints beside torch.save and torch.distributed.checkpoint.

All save the same optimizer and model, and sync to disk. All load into them, from the page cache.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import filesystem, state_dict_loader, state_dict_saver

import halfstep

from . import machine
from .timing import ratios_to
from .workloads import WORKLOADS

BYTES_PER_PARAMETER = 45  # Weights, gradients, state, a copy of it, and the page cache.


class Run:
    def __init__(self, workload: str) -> None:
        shapes = WORKLOADS[workload].shapes
        self.model = nn.ParameterList(torch.randn(shape).mul_(0.02).bfloat16() for shape in shapes)
        self.optimizer = halfstep.AdamW(self.model)
        for param in self.model:
            param.grad = torch.randn_like(param)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def tensors(self) -> Iterator[Tensor]:
        for param in self.model:
            yield param.detach()
            yield from self.optimizer.state[param].values()

    def save_torch(self, folder: Path) -> None:
        folder.mkdir()
        with (folder / "state.pt").open("wb") as file:
            torch.save(self.state(), file)
            file.flush()
            os.fsync(file.fileno())
        _sync(folder)

    def load_torch(self, folder: Path) -> None:
        """Mapped, and copied into place: faster than reading and `load_state_dict`."""
        saved = torch.load(folder / "state.pt", mmap=True)
        self.model.load_state_dict(saved["model"])
        for index, entry in self.optimizer.state_dict()["state"].items():
            for key, tensor in entry.items():
                tensor.copy_(saved["optimizer"]["state"][index][key])

    def load_torch_as_usual(self, folder: Path) -> None:
        saved = torch.load(folder / "state.pt")
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])

    def save_dcp(self, folder: Path) -> None:
        writer = filesystem.FileSystemWriter(
            folder, sync_files=True, thread_count=torch.get_num_threads()
        )
        state_dict_saver.save(self.state(), storage_writer=writer)
        _sync(folder)

    def load_dcp(self, folder: Path) -> None:
        state_dict_loader.load(self.state(), checkpoint_id=folder)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def measure(run: Run, root: Path, rounds: int) -> dict[str, dict[str, list[float]]]:
    tables: dict[str, dict[str, list[float]]] = {"Save": {}, "Load": {}, "Pause": {}}

    def timed(table: str, row: str, call: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments, **more)
        tables[table].setdefault(row, []).append(time.perf_counter() - start)
        return result

    def clear() -> None:
        shutil.rmtree(folder)
        _sync(root)

    folder, ours = root / "checkpoint", (run.optimizer, run.model)
    for _ in range(rounds + 1):
        timed("Save", "halfstep.save", halfstep.save, folder, *ours)
        timed("Load", "halfstep.load", halfstep.load, folder, *ours)
        clear()
        timed("Save", "torch.save", run.save_torch, folder)
        timed("Load", "torch.load", run.load_torch_as_usual, folder)
        timed("Load", "torch.load, mapped and in place", run.load_torch, folder)
        clear()
        timed("Save", "torch.distributed.checkpoint", run.save_dcp, folder)
        timed("Load", "torch.distributed.checkpoint", run.load_dcp, folder)
        clear()
        timed("Pause", "halfstep.save(wait=False)", halfstep.save, folder, *ours, wait=False).wait()
        clear()
        timed("Pause", "a clone of each tensor", lambda: [t.clone() for t in run.tensors()])
    return {title: {row: t[1:] for row, t in rows.items()} for title, rows in tables.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to be timed")
    args = parser.parse_args()
    if args.rounds < 1 or not args.folder.is_dir():
        parser.error("--rounds must be at least 1, and --folder must exist")
    workload = WORKLOADS[args.workload]
    if workload.size * BYTES_PER_PARAMETER > machine.available_bytes("cpu"):
        print(f"There is too little memory for {workload.title}. Try --workload small.")
        return 1

    print(machine.describe("cpu"))
    print(f"{workload.title} in bf16: {workload.size:,} parameters, {args.rounds} rounds")
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        tables = measure(Run(args.workload), Path(root), args.rounds)
    for title, rows in tables.items():
        print(f"\n{title:<36}{'median ms':>10}{'range, ms':>18}{'/ first row':>14}")
        ratios = ratios_to(next(iter(rows)), rows)
        for row, times in rows.items():
            median, span = (
                statistics.median(times),
                f"{1e3 * min(times):.0f} to {1e3 * max(times):.0f}",
            )
            print(f"  {row:<34}{1e3 * median:>10.0f}{span:>18}{ratios[row]:>13.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())

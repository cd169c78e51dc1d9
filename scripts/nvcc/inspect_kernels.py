"""Fail unless the machine code of every kernel is fit to run at memory speed."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from machine_code import PACK, Loop, kernels_of, wide_loops

ARCHITECTURES = (75, 80, 90, 100, 120)
ADAMW = "Adam<false, false>"


@dataclass(frozen=True)
class Demands:
    """What is asked of the kernels whose names match a pattern. No kernel may spill."""

    pattern: str
    loops: int  # The least number of loops with 16-byte loads: one for each case of dtypes.
    stores: bool = True  # Whether it has as many with 16-byte stores.
    narrow: int = 0  # The most narrower accesses in such a loop.
    registers: int | None = None
    instructions: int | None = None  # The most for an element, on a loop's longest usual path.
    one_fp64: bool = False  # Whether an element may cost only one float64 operation.


# The first match counts. An 8-bit moment has four narrow accesses: a load and a store each of a
# pack's codes, which are 8 bytes, and of their scale.
DEMANDS = (
    Demands("update_kernel<false, .*", loops=0),  # For strides and float64.
    Demands("update_kernel<true, External>", loops=0),  # It only counts faults.
    Demands(f"update_kernel<true, {ADAMW}>", loops=5, registers=64),
    Demands("update_kernel<true, .*", loops=5),
    Demands(f"low_precision_kernel<{ADAMW}, 0>", loops=4, narrow=8, registers=64, instructions=90),
    Demands(f"low_precision_kernel<{ADAMW}, 1>", loops=1),
    Demands("low_precision_kernel<.*", loops=1, narrow=12),
    Demands("measure_kernel<., true>", loops=3, stores=False, one_fp64=True),
    Demands("measure_kernel<., false>", loops=4, stores=False),
    Demands("move_kernel", loops=1),
    Demands("copy_kernel", loops=11),
    Demands("mean_kernel|wide_mean_kernel", loops=3),
    Demands("average_kernel|read_master_kernel|stats_weights_kernel", loops=4),
    Demands("fingerprint_kernel|stats_gradients_kernel", loops=3, stores=False),
    Demands("decide_kernel|write_kernel|normal_kernel", loops=0),  # These read no tensor.
)


@dataclass(frozen=True)
class Kernel:
    name: str
    architecture: int
    registers: int
    spilled: int
    loops: list[Loop]

    @property
    def demands(self) -> Demands | None:
        return next((d for d in DEMANDS if re.fullmatch(d.pattern, self.name)), None)

    @property
    def instructions(self) -> float:
        return max((loop.longest_path() / PACK for loop in self.loops), default=0)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_cubin(cubin: Path) -> list[Kernel]:
    listing = output_of(os.environ.get("NVDISASM", "nvdisasm"), "--print-code", cubin)
    (architecture,) = re.findall(r"^\s*\.target\s+sm_(\d+)", listing, re.MULTILINE)
    report = (cubin.parent / "report.txt").read_text()
    listings = kernels_of(listing)
    names = output_of("c++filt", "--no-params", *listings).splitlines() if listings else []
    kernels = []
    for name, (symbol, code) in zip(names, listings.items(), strict=True):
        entry = report.split(f"'{symbol}' for 'sm_{architecture}'")[1].split("Compiling entry")[0]
        (registers,) = re.findall(r"Used (\d+) registers", entry)
        spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", entry)))
        # Without namespaces, and with an enumerator as its number.
        short = re.sub(r"\(\w+\)", "", re.sub(r"(\w+|\(anonymous namespace\))::", "", name))
        short = short.replace(" >", ">")
        loops = list(wide_loops(code))
        kernels.append(Kernel(short, int(architecture), int(registers), spilled, loops))
    return kernels


def loop_complaints(loop: Loop, demands: Demands) -> Iterator[str]:
    if late := loop.late_loads():
        yield f"issues {late} loads of an iteration after the first use of one"
    if (narrow := sum(len(block.narrow) for block in loop.blocks)) > demands.narrow:
        yield f"has {narrow} accesses under 16 bytes in a loop, and may have {demands.narrow}"
    if any(i.name in ("LDL", "STL") for i in loop.code):
        yield "uses local memory in a loop"


def fp64_per_element(loops: list[Loop]) -> float:
    """The most among the loops for float32, float16 and bfloat16. Their code does not name the
    type, so the loop with the fewest operations for its bytes is taken for float32's."""
    per_byte = sorted(
        sum(i.is_fp64 for i in loop.code)
        / sum(i.size for i in loop.code if i.is_load and i.is_wide)
        for loop in loops
    )
    return max((rate * (2 if n else 4) for n, rate in enumerate(per_byte)), default=0)


def complaints(kernel: Kernel) -> Iterator[str]:
    demands = kernel.demands
    if demands is None:
        yield f"is unknown: say in {Path(__file__).name} what is demanded of it"
        return
    if kernel.spilled:
        yield f"spills {kernel.spilled} bytes"
    if demands.registers and kernel.registers > demands.registers:
        yield f"uses {kernel.registers} registers, and may use {demands.registers}"
    for kind in ("load", "store") if demands.stores else ("load",):
        count = sum(
            any(i.is_wide and i.is_load == (kind == "load") for i in loop.code)
            for loop in kernel.loops
        )
        if count < demands.loops:
            yield f"has {count} loops with 16-byte {kind}s, and needs {demands.loops}"
    for loop in kernel.loops if demands.loops else ():
        yield from loop_complaints(loop, demands)
    if (most := demands.instructions) and kernel.instructions > most:
        yield f"has {kernel.instructions:.1f} instructions an element, and may have {most}"
    if demands.one_fp64 and (operations := fp64_per_element(kernel.loops)) > 1:
        yield f"has {operations:g} float64 operations an element, and may have 1"


def errors_of(kernels: list[Kernel], architecture: int) -> Iterator[str]:
    own = [kernel for kernel in kernels if kernel.architecture == architecture]
    for kernel in own:
        yield from (f"{kernel.name} {complaint}" for complaint in dict.fromkeys(complaints(kernel)))
    for demands in DEMANDS:
        if not any(kernel.demands is demands for kernel in own):
            yield f"no kernel matches {demands.pattern}"


def print_table(kernels: list[Kernel], architectures: list[int]) -> None:
    rows: dict[str, dict[int, str]] = {}
    for kernel in sorted(kernels, key=lambda kernel: kernel.name):
        rows.setdefault(kernel.name, {})[kernel.architecture] = str(kernel.registers)
        if kernel.demands and kernel.demands.instructions:
            row = rows.setdefault(
                f"  its instructions an element (at most {kernel.demands.instructions})", {}
            )
            row[kernel.architecture] = f"{kernel.instructions:.1f}"
    print(f"{'registers':<44}", *(f"{f'sm_{a}':>7}" for a in architectures))
    for title, row in rows.items():
        print(f"{title:<44}", *(f"{row.get(a, '-'):>7}" for a in architectures))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as keep_report.sh filled it")
    parser.add_argument("--architectures", type=int, nargs="+", default=ARCHITECTURES)
    arguments = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(read_cubin, sorted(arguments.folder.glob("*/*.cubin")))
        kernels = [kernel for of_cubin in found for kernel in of_cubin]

    print_table(kernels, arguments.architectures)
    errors = [
        f"error: on sm_{architecture}, {error}"
        for architecture in arguments.architectures
        for error in errors_of(kernels, architecture)
    ]
    print(
        "\n".join(errors) or "No spills. Accesses are 16 bytes wide, and loads precede their uses."
    )
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())

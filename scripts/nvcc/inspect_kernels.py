"""Fail unless ptxas's report and the PTX show kernels that are fit to run at memory speed."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURES = (80, 90, 100, 120)
ADAMW = "4AdamILb0ELb0EE"  # math::Adam<false, false>, mangled.
MOST_REGISTERS = 64
WIDE = r"(?:\.[\w:]+)*\.(?:v4\.[bfsu]32|v2\.[bfsu]64|b128)\b"


@dataclass(frozen=True)
class Kernel:
    title: str
    source: str
    symbol: str  # A part of its mangled name.
    most_registers: int | None = None
    wide: tuple[str, ...] = ()  # Instructions that must appear 16 bytes wide.


MEASURE = [
    *(
        Kernel(f"plain measure {kind}", "measure", f"NormKindE{kind}ELb1E", wide=("ld",))
        for kind in range(3)
    ),
    *(Kernel(f"general measure {kind}", "measure", f"NormKindE{kind}ELb0E") for kind in range(4)),
]


def title_of(formula: str) -> str:
    name = re.sub(r"^\d+|I(Lb\dE)+E$", "", formula)
    return " ".join([name, *re.findall(r"Lb(\d)E", formula)])


def update_kernels(folder: Path) -> Iterator[Kernel]:
    """Both kernels of AdamW, and of every other formula that was compiled."""
    report = (folder / "update" / "report.txt").read_text()
    found = re.findall(r"update_kernelILb[01]ENS_4math(\w+?)EEEvNS", report)
    for formula in dict.fromkeys([ADAMW, *sorted(found)]):
        title = title_of(formula)
        registers = MOST_REGISTERS if formula == ADAMW else None
        wide = () if title == "External" else ("ld", "st")  # It only counts faults.
        symbol = f"ENS_4math{formula}EEEvNS"
        yield Kernel(f"plain {title}", "update", f"update_kernelILb1{symbol}", registers, wide)
        yield Kernel(f"general {title}", "update", f"update_kernelILb0{symbol}", registers)


def low_precision_kernels(folder: Path) -> Iterator[Kernel]:
    report = (folder / "low_precision" / "report.txt").read_text()
    found = re.findall(r"low_precision_kernelINS_4math(\w+?)EEEvNS", report)
    for formula in dict.fromkeys([ADAMW, *sorted(found)]):
        symbol = f"low_precision_kernelINS_4math{formula}EEEvNS"
        yield Kernel(
            f"low-precision {title_of(formula)}", "low_precision", symbol, wide=("ld", "st")
        )


def section(text: str, divider: str, *marks: str) -> str:
    """The part of `text` that starts at a divider, and has all marks in its first line."""
    parts = text.split(divider)[1:]
    return next((p for p in parts if all(mark in p.partition("\n")[0] for mark in marks)), "")


def resources(folder: Path, kernel: Kernel, architecture: int) -> tuple[int, int] | None:
    """Registers, and bytes spilled."""
    report = (folder / kernel.source / "report.txt").read_text()
    entry = section(report, "Compiling entry function", kernel.symbol, f"'sm_{architecture}'")
    registers = re.search(r"Used (\d+) registers", entry)
    spills = re.findall(r"(\d+) bytes spill", entry)
    return (int(registers[1]), sum(map(int, spills))) if registers and spills else None


def complaints(folder: Path, kernel: Kernel, architecture: int) -> Iterator[str]:
    used = resources(folder, kernel, architecture)
    if used is None:
        yield "is not in the compiler's report"
        return
    registers, spilled = used
    if spilled:
        yield f"spills {spilled} bytes"
    if kernel.most_registers and registers > kernel.most_registers:
        yield f"uses {registers} registers, and may use {kernel.most_registers}"

    # nvcc puts the architecture into the file's name only if there are several.
    texts = (path.read_text() for path in (folder / kernel.source).glob("*.ptx"))
    (ptx,) = (text for text in texts if f"\n.target sm_{architecture}\n" in text)
    body = section(ptx, ".entry ", kernel.symbol)
    if kernel.source == "low_precision" and "__local_depot" in body:
        yield "keeps an array in local memory"
    # At least one for each plain dtype. A single one might be the load of a table entry.
    for instruction in kernel.wide:
        if (count := len(re.findall(rf"\b{instruction}\.global{WIDE}", body))) < 3:
            yield f"has {count} 16-byte {instruction}.global instructions, and needs 3"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as keep_report.sh filled it")
    parser.add_argument("--architectures", type=int, nargs="+", default=ARCHITECTURES)
    arguments = parser.parse_args()
    folder, architectures = arguments.folder, arguments.architectures
    kernels = [*update_kernels(folder), *low_precision_kernels(folder), *MEASURE]

    print(f"{'registers':<28}", *(f"{f'sm_{a}':>7}" for a in architectures))
    for kernel in kernels:
        used = (resources(folder, kernel, a) for a in architectures)
        print(f"{kernel.title:<28}", *(f"{u[0] if u else '-':>7}" for u in used))
    errors = [
        f"error: on sm_{architecture}, {kernel.title} {complaint}"
        for kernel in kernels
        for architecture in architectures
        for complaint in complaints(folder, kernel, architecture)
    ]
    print("\n".join(errors) or "No spills, and the loads and stores are 16 bytes wide.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())

"""The parts that need Nsight Compute or compute-sanitizer, which a machine may lack or forbid."""

import csv
import json
import math
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from .commands import Command, read_log
from .cpp_tests import CppTests
from .parts import Job, Outcome, Status

# Each metric's heading in the summary, and its factor from ncu's base unit.
METRICS = {
    "gpu__time_duration.sum": ("us", 1e-3),
    "dram__bytes_read.sum": ("read MB", 1e-6),
    "dram__bytes_write.sum": ("written MB", 1e-6),
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": ("DRAM %", 1),
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": ("SM %", 1),
    "sm__warps_active.avg.pct_of_peak_sustained_active": ("occupancy %", 1),
    "launch__registers_per_thread": ("registers", 1),
    "smsp__inst_executed.sum": ("M warp instr.", 1e-6),
    "smsp__average_warps_issue_stalled_long_scoreboard_per_issue_active.ratio": ("load stalls", 1),
    "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct": ("store sector %", 1),
}
# What the tools print where the machine, and not halfstep, is at fault.
REFUSALS = re.compile(
    r".*(ERR_NVGPUCTRPERM|Failed to initialize the profiler|failed to connect to the CUDA driver"
    r"|driver resource was unavailable|Profiling is not supported|Device not supported).*"
)
SANITIZED_TESTS = "*Kernels.UnalignedAndStrided*:*Kernels.TensorsThatEndAround*"
Launch = tuple[str, dict[str, float | None]]


def find_tool(name: str) -> str | None:
    nvcc = os.environ.get("CUDACXX")
    return (shutil.which(name, path=Path(nvcc).parent) if nvcc else None) or shutil.which(name)


def profile(job: Job, program: Command) -> Outcome:
    """Profiles the kernels that `program` launches between cudaProfilerStart and its end."""
    if (ncu := find_tool("ncu")) is None:
        return Outcome(Status.SKIPPED, "ncu is missing")
    report, table, metrics = job.file(".ncu-rep"), job.file(".csv"), ",".join(METRICS)
    # By default ncu locks the card's clocks, which other users of the machine would feel.
    record = ["--clock-control", "none", "--profile-from-start", "off", "--metrics", metrics]
    show = ["--csv", "--page", "raw", "--print-units", "base", "--metrics", metrics]
    outcome = job.run(
        [ncu, *record, "--export", report, *program],
        [ncu, "--import", report, *show, "--log-file", table],
    )
    if outcome.status is not Status.PASSED:
        return _unless_refused(outcome, job.file(".log"))
    launches = launches_in(read_log(table))
    if not launches:
        return Outcome(Status.FAILED, "ncu saw no kernel")
    figures = [{"kernel": kernel, **values} for kernel, values in launches]
    job.file(".json").write_text(json.dumps(figures, indent=1))
    summary = summarize(launches)
    job.file(".txt").write_text(summary + "\n")
    return Outcome(Status.PASSED, f"{len(launches)} kernel launches", summary)


def launches_in(text: str) -> list[Launch]:
    """Reads ncu's raw page as CSV: a row of names, a row of units, then a row for each launch."""
    rows = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))
    return [
        (row["Kernel Name"], {metric: _number(row.get(metric, "")) for metric in METRICS})
        for row in rows
        if row["ID"]
    ]


def summarize(launches: Sequence[Launch]) -> str:
    lines = ["  ".join([*(f"{heading:>7}" for heading, _ in METRICS.values()), "kernel"])]
    for kernel, values in launches:
        cells = []
        for metric, (heading, factor) in METRICS.items():
            value = values[metric]
            cells.append(
                ("-" if value is None else f"{value * factor:.1f}").rjust(max(len(heading), 7))
            )
        short = re.sub(r"^void |(\w+|<unnamed>|unnamed>)::|\([^()]*\)$", "", kernel)
        lines.append("  ".join([*cells, short]))
    return "\n".join(lines)


def sanitize(job: Job, tool: str, program: Path) -> Outcome:
    if (sanitizer := find_tool("compute-sanitizer")) is None:
        return Outcome(Status.SKIPPED, "compute-sanitizer is missing")
    wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
    # A process for each test, since the exit status is all that tells of a finding.
    tests = CppTests(
        {program: SANITIZED_TESTS}, workers=1, batch_size=1, batch_seconds=math.inf, wrapper=wrapper
    )
    return _unless_refused(tests(job), job.file("-1.log"))


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", ""))
    except ValueError:  # ncu writes "n/a" for what a card cannot count.
        return None


def _unless_refused(outcome: Outcome, log: Path) -> Outcome:
    if refusal := REFUSALS.search(read_log(log)):
        return Outcome(Status.SKIPPED, re.sub(r"^=+(ERROR=+)? *", "", refusal[0])[:200])
    return outcome

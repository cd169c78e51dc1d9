"""Builds halfstep for the GPU at hand, times and tests it there, and leaves one archive."""

import argparse
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from .build import Build
from .commands import ROOT, Deadline
from .parts import Part, run_parts, select
from .plan import Plan
from .report import Report

CLOSING_SECONDS = 15  # For stopping what still runs, and for the archive.


def check(parts: Sequence[Part], logs: Path, archive: Path, deadline: Deadline) -> int:
    """Returns the exit status."""
    shutil.rmtree(logs, ignore_errors=True)  # No earlier run's results may pass for this one's.
    logs.mkdir(parents=True)
    report = Report([part.name for part in parts], logs)
    try:
        run_parts(parts, logs, deadline, report.record)
    finally:
        report.write_archive(archive)
    print(f"\n{report.text()}\nThe logs and figures are in {archive}")
    return int(report.failed() or deadline.cancelled.is_set())


def prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def main() -> int:
    folder = Path(os.environ.get("BUILD") or ROOT / "build" / "gpu-check").resolve()
    build = Build(folder, int(os.environ.get("JOBS") or len(os.sched_getaffinity(0))))
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    listed = ", ".join(part.name for part in Plan(build).parts())
    parser.add_argument("parts", nargs="*", help=f"run only these and what they need: {listed}")
    parser.add_argument("--no-gpu", action="store_true", help="rehearse on the CPU")
    parser.add_argument("--installed", action="store_true", help="check the installed package")
    parser.add_argument("--seconds", type=float, default=480, help="the time limit. Default: 480")
    parser.add_argument("--workload", help="what is timed. Default: 1b, or gpt2 below 64 GB")
    parser.add_argument("--archive", type=Path, default=folder / "gpu-check.tgz")
    args = parser.parse_intermixed_args()
    if not args.seconds > CLOSING_SECONDS:
        parser.error(f"--seconds must be more than {CLOSING_SECONDS}")
    if args.archive.is_dir():
        parser.error(f"--archive must name a file, and {args.archive} is a folder")

    plan = Plan(build, rehearsal=args.no_gpu, installed=args.installed, workload=args.workload)
    parts = plan.parts()
    names = [part.name for part in parts]
    if unknown := [name for name in args.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]}. The parts are {', '.join(names)}")
    if args.no_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not args.installed:
        prepend("PYTHONPATH", build.site)
        prepend("PATH", build.folder / "cli")

    deadline = Deadline(time.monotonic() + args.seconds - CLOSING_SECONDS)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: deadline.cancelled.set())
    return check(select(parts, args.parts or names), folder / "logs", args.archive, deadline)


if __name__ == "__main__":
    sys.exit(main())

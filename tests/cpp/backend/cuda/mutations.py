"""Checks that tests notice the loss of any barrier or wait in the CUDA back end, offload or ZeRO.

mutations.py run PROGRAM [JOBS]   drops each in turn, and fails if the tests still pass
mutations.py copy SOURCE TARGET   copies host code, making its waits droppable
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[4] / "src"
FOLDERS = (SOURCES / "backend" / "cuda", SOURCES / "offload", SOURCES / "zero")
BARRIER = re.compile(r"\b__sync(threads|warp)\(")
WAIT = re.compile(
    r"(\.|->)(wait_(on|on_host|idle)|follow_caller|make_caller_wait)\("
    r"|\bcuda(\w+Synchronize|StreamWaitEvent)\("
    r"|\bwait_for_weights\(\);|\blanded_\.wait\(|\bended_\.get\("
)
# These only wrap a wait. Each of their callers is a site.
WRAPPER = re.compile(r"\bvoid (Event::wait_on|Event::wait_on_host|Queue::wait_idle|wait_idle)\(")
GUARD = "if (!emulator::dropped(std::source_location::current()))"


def sites(path: Path) -> dict[int, str]:
    """The lines that hold a barrier or a wait, by their numbers."""
    found = {}
    in_wrapper = False
    for number, line in enumerate(path.read_text().splitlines(), 1):
        code = line.partition("//")[0].strip()
        in_wrapper = in_wrapper or bool(WRAPPER.search(code))
        if in_wrapper:
            in_wrapper = not (code.endswith("}") or (WRAPPER.search(code) and code.endswith(";")))
        elif BARRIER.search(code) or WAIT.search(code):
            found[number] = code
    return found


def copy(source: Path, target: Path) -> None:
    lines = source.read_text().splitlines()
    for number, code in sites(source).items():
        if not code.endswith(";") or code.count(";") != 1:
            sys.exit(f"{source}:{number}: put this wait on a line of its own")
        lines[number - 1] = f"{GUARD} {{ {code} }}"
    target.write_text(
        "\n".join(["#include <emulator/control.h>", f'#line 1 "{source}"', *lines, ""])
    )


def first_failure(program: str, site: str | None) -> str | None:
    """The test that fails or crashes once `site` is dropped."""
    result = subprocess.run(
        [program, "--gtest_fail_fast", "--gtest_filter=-Emulator*"],
        env=os.environ | ({"HALFSTEP_EMULATOR_DROP": f"/{site}"} if site else {}),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        check=False,
    )
    started = re.findall(r"\[ RUN +\] (\S+)", result.stdout)
    failed = re.findall(r"\[ +FAILED +\] ([\w./]+)", result.stdout)
    return None if result.returncode == 0 else str([*failed, *started[-1:], "start-up"][0])


def run(program: str, jobs: int) -> None:
    codes = {
        f"{path.name}:{number}": code
        for folder in FOLDERS
        for path in sorted(folder.iterdir())
        if path.suffix != ".h"
        for number, code in sites(path).items()
    }
    if not codes:
        sys.exit(f"Found no barrier or wait under {SOURCES}.")
    with ThreadPoolExecutor(jobs) as pool:
        intact, *failures = pool.map(lambda site: first_failure(program, site), [None, *codes])
    if intact:
        sys.exit(f"{intact} fails with nothing dropped.")
    for (site, code), failure in zip(codes.items(), failures, strict=True):
        print(f"{site:20} {failure or 'NO TEST FAILS without ' + code}")
    if None in failures:
        sys.exit("Either that barrier or wait is needless, or a test is missing.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["copy", source, target]:
            copy(Path(source), Path(target))
        case ["run", program, *jobs]:
            run(program, int(jobs[0]) if jobs else 1)
        case _:
            sys.exit(__doc__)

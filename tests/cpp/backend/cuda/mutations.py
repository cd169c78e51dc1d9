"""Checks that tests notice the loss of any barrier or wait in the CUDA back end, offload or ZeRO.

mutations.py run PROGRAM [JOBS]   drops each in turn, and fails if the tests still pass
mutations.py copy SOURCE TARGET   copies host code, making its waits droppable
"""

import os
import re
import subprocess
import sys
import threading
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
# Running these first only saves time.
LIKELY_TESTS = {"offload": "*Offload*:*Sleep*"}
SILENT_SECONDS = 120  # A test that takes longer has hung.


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


def first_failure(program: str, site: str | None, tests: str = "*") -> str | None:
    """The test that fails, crashes or hangs once `site` is dropped."""
    with subprocess.Popen(
        [program, "--gtest_fail_fast", f"--gtest_filter={tests}-Emulator*"],
        env=os.environ | ({"HALFSTEP_EMULATOR_DROP": f"/{site}"} if site else {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        errors="replace",
    ) as process:
        output = ""
        while True:
            hung = threading.Timer(SILENT_SECONDS, process.kill)
            hung.start()
            line = process.stdout.readline()
            hung.cancel()
            if not line:
                break
            output += line
    started = re.findall(r"\[ RUN +\] (\S+)", output)
    failed = re.findall(r"\[ +FAILED +\] ([\w./]+)", output)
    return None if process.returncode == 0 else str([*failed, *started[-1:], "start-up"][0])


def run(program: str, jobs: int) -> None:
    found = [
        (f"{path.name}:{number}", code, LIKELY_TESTS.get(folder.name))
        for folder in FOLDERS
        for path in sorted(folder.iterdir())
        if path.suffix != ".h"
        for number, code in sites(path).items()
    ]
    if not found:
        sys.exit(f"Found no barrier or wait under {SOURCES}.")

    def is_noticed(site: str, code: str, likely: str | None) -> bool:
        failure = (likely and first_failure(program, site, likely)) or first_failure(program, site)
        print(f"{site:28} {failure or 'NO TEST FAILS without ' + code}", flush=True)
        return failure is not None

    with ThreadPoolExecutor(jobs) as pool:
        intact = pool.submit(first_failure, program, None)
        noticed = [pool.submit(is_noticed, *each) for each in found]
    if intact.result():
        sys.exit(f"{intact.result()} fails with nothing dropped.")
    if not all(each.result() for each in noticed):
        sys.exit("Either that barrier or wait is needless, or a test is missing.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["copy", source, target]:
            copy(Path(source), Path(target))
        case ["run", program, *jobs]:
            run(program, int(jobs[0]) if jobs else 1)
        case _:
            sys.exit(__doc__)

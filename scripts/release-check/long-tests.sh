#!/usr/bin/env bash
# The Python tests that are marked slow: long runs, more seeds, and the benchmarks' print-outs.
source "$(dirname "$0")/../common.sh"

OMP_WAIT_POLICY=passive pytest --numprocesses "$JOBS" --dist worksteal -m slow tests/python

#!/usr/bin/env bash
# The Python tests, on the installed package.
source "$(dirname "$0")/../common.sh"

# OpenMP's threads would otherwise spin on the cores that the other workers need. One more worker
# than cores fills the time in which ranks wait for each other.
OMP_WAIT_POLICY=passive pytest --numprocesses $((JOBS + 1)) --dist worksteal tests/python

#!/usr/bin/env bash
# The Python tests, on the installed package.
source "$(dirname "$0")/../common.sh"

# OpenMP's threads would otherwise spin on the cores that the other workers need.
OMP_WAIT_POLICY=passive pytest --numprocesses "$JOBS" --dist worksteal tests/python

#!/usr/bin/env bash
# The tests that are written for a GPU, on the simulated one. `make release-check` runs all that use one.
source "$(dirname "$0")/../common.sh"

OMP_WAIT_POLICY=passive scripts/simulate_gpu.sh \
  pytest --numprocesses "$JOBS" --dist worksteal tests/python/gpu

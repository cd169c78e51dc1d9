#!/usr/bin/env bash
# Every Python test that uses a GPU, on the simulated one: alone, on NCCL ranks, and under the trainers.
source "$(dirname "$0")/../common.sh"

install_requirements requirements-trainers.txt --shared ||
  skip "requirements-trainers.txt could not be installed"
status=0
for tests in tests/python tests/slow/trainers; do
  OMP_WAIT_POLICY=passive scripts/simulate_gpu.sh \
    pytest --numprocesses "$JOBS" --dist worksteal -m "gpu and not slow" "$tests" || status=$?
done
exit "$status"

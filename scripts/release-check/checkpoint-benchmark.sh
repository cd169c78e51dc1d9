#!/usr/bin/env bash
# The benchmark of checkpoints runs.
source "$(dirname "$0")/../common.sh"

python -m benchmarks.checkpoint --workload tiny --rounds 1 --folder "${TMPDIR:-/tmp}"

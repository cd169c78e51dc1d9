#!/usr/bin/env bash
# The benchmark of `patch` runs.
source "$(dirname "$0")/../common.sh"

need_peers
python -m benchmarks.patch --workload tiny --rounds 2

#!/usr/bin/env bash
# bench_zero.sh [OPTIONS]: installs the peers, and runs the benchmark of ZeRO.
source "$(dirname "$0")/common.sh"

need_peers
python -m benchmarks.zero "$@"

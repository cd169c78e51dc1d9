#!/usr/bin/env bash
# bench_patch.sh [OPTIONS]: installs the peers, and times their steps patched and unpatched.
source "$(dirname "$0")/common.sh"

need_peers
python -m benchmarks.patch "$@"

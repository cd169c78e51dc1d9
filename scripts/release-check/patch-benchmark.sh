#!/usr/bin/env bash
# The benchmark of `patch` runs, and the step that benchmarks time for DeepSpeed equals halfstep's.
source "$(dirname "$0")/../common.sh"

need_peers
python -m benchmarks.patch --workload tiny --rounds 2
pytest tests/slow/peers/test_benchmark_peer.py

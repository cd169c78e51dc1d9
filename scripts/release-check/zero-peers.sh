#!/usr/bin/env bash
# DeepSpeed's ZeRO and PyTorch's reach halfstep's weights, and all of the benchmark runs.
source "$(dirname "$0")/../common.sh"

need_peers
python -m benchmarks.zero --workload tiny --rounds 4 --bucket-bytes 16384 \
  --gigabits 0.01 --block-ms 5

#!/usr/bin/env bash
# bench.sh [OPTIONS]: installs the peers, and runs the benchmark of the step.
source "$(dirname "$0")/common.sh"

(need_peers) || echo "DeepSpeed could not be installed, and is left out."

# Apart from .venv's packages, since transformers imports them wherever it finds them.
peers="$VENV/low-bit-peers"
[[ -d "$peers" ]] ||
  python -m pip install --quiet --no-deps --target "$peers" torchao bitsandbytes ||
  echo "The low-bit peers could not be installed, and are left out."
# bitsandbytes would look for kernels on a model hub.
HF_HUB_OFFLINE=1 PYTHONPATH="$peers${PYTHONPATH:+:$PYTHONPATH}" \
  python -m benchmarks --deepspeed --chart build/benchmark.svg "$@"

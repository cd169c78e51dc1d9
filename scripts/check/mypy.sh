#!/usr/bin/env bash
# The Python types are right.
source "$(dirname "$0")/../common.sh"

need_linters
mypy python/halfstep examples benchmarks scripts/nvcc

#!/usr/bin/env bash
# Taking any one barrier or wait out of the CUDA back end makes a test fail on the emulator.
source "$(dirname "$0")/../common.sh"

need_googletest
build_preset dev --target halfstep_cuda_mutants
ulimit -c 0 # Many mutants crash.
python tests/cpp/backend/cuda/mutations.py run build/dev/tests/cpp/backend/cuda/halfstep_cuda_mutants "$JOBS"

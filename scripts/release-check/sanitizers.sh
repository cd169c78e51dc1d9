#!/usr/bin/env bash
# The C++ tests, on the CPU and the emulated GPU, under AddressSanitizer and UndefinedBehaviorSanitizer.
source "$(dirname "$0")/../common.sh"

need_googletest
cmake --preset sanitize --log-level=WARNING -DHALFSTEP_CUDA=EMULATED
cmake --build --preset sanitize
ctest --preset sanitize --output-on-failure --no-tests=error

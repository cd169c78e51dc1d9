#!/usr/bin/env bash
# As scripts/check/sanitizers.sh, and on the emulated GPU too, which takes several times as long.
source "$(dirname "$0")/../common.sh"

need_googletest
cmake --preset sanitize --log-level=WARNING -DHALFSTEP_CUDA=EMULATED
cmake --build --preset sanitize
ctest --preset sanitize --output-on-failure --no-tests=error

#!/usr/bin/env bash
# A wheel from the sdist, and the CMake package, each give something that trains.
source "$(dirname "$0")/../common.sh"
source scripts/nvcc/provide.sh

need_nvcc
# Each of the others compiles the library once more, so scripts/release-check/ runs them.
pytest tests/slow/install -k 'not (from_git or with_cuda)'

#!/usr/bin/env bash
# The installs that scripts/check/install.sh leaves out: from git, and those with CUDA.
source "$(dirname "$0")/../common.sh"
source scripts/nvcc/provide.sh

need_program git git
need_nvcc
pytest tests/slow/install -k 'not (sdist_holds or without_cuda)'

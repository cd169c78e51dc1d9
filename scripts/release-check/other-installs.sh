#!/usr/bin/env bash
# The installs that scripts/check/install.sh leaves out: from git, and those with CUDA.
# And a source build picks the right cards.
source "$(dirname "$0")/../common.sh"
source scripts/nvcc/provide.sh

need_program git git
need_nvcc
pytest --capture=no tests/slow/install/test_{cards,install}.py -k 'not (sdist_holds or without_cuda)'

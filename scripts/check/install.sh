#!/usr/bin/env bash
# The sdist is whole, and the CMake package gives something that trains. Each other install compiles
# the library once more, so scripts/release-check/other-installs.sh has them.
source "$(dirname "$0")/../common.sh"

pytest tests/slow/install/test_install.py -k 'sdist_holds or without_cuda'

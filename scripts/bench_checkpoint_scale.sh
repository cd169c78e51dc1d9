#!/usr/bin/env bash
# Builds and runs benchmarks/checkpoint_scale.cpp.
source "$(dirname "$0")/common.sh"

need_googletest # The preset also describes the tests.
build_preset dev --target checkpoint_scale
build/dev/benchmarks/checkpoint_scale "$@"

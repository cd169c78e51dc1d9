#!/usr/bin/env bash
# The C++ tests.
source "$(dirname "$0")/../common.sh"

need_googletest
test_preset dev

#!/usr/bin/env bash
# The C++ tests of the CPU under AddressSanitizer and UndefinedBehaviorSanitizer.
source "$(dirname "$0")/../common.sh"

need_googletest
test_preset sanitize

#!/usr/bin/env bash
# The C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer.
source "$(dirname "$0")/../common.sh"

need_googletest
test_preset sanitize

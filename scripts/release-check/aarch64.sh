#!/usr/bin/env bash
# The C++ tests with the NEON kernels, cross-compiled and emulated.
source "$(dirname "$0")/../common.sh"

need_program aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
need_program qemu-aarch64 qemu-user
[[ -d /usr/src/googletest ]] || apt_install libgtest-dev ||
  skip "GoogleTest's sources are missing (Debian package libgtest-dev)"

GTEST_FILTER='-*Large*' test_preset aarch64

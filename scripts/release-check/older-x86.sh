#!/usr/bin/env bash
# What was built here runs on emulated processors that lack AVX-512, or all of AVX.
source "$(dirname "$0")/../common.sh"

[[ "$(uname -m)" == x86_64 ]] || exit "$NOT_APPLICABLE"
need_program qemu-x86_64 qemu-user
need_googletest
build_preset dev --target halfstep_tests

# check=off silences the list of system features, such as TSX, that qemu does not emulate.
for cpu in Nehalem Haswell; do
  echo "C++ tests on $cpu"
  qemu-x86_64 -cpu "$cpu,check=off" build/dev/tests/cpp/halfstep_tests \
    --gtest_filter='-*Large*:*cuda*' --gtest_brief=1
done

echo "The installed package on Nehalem"
qemu-x86_64 -cpu Nehalem "$VENV/bin/python" tests/slow/install/train_briefly.py --expect-isa baseline

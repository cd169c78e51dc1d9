#!/usr/bin/env bash
# The C++ code is formatted.
source "$(dirname "$0")/../common.sh"

need_linters
cpp_files | xargs clang-format --dry-run --Werror

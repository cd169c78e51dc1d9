#!/usr/bin/env bash
# Formats the C++ and Python code in place.
source "$(dirname "$0")/common.sh"

need_linters
cpp_files | xargs clang-format -i
ruff check --select I --fix --quiet .
ruff format .

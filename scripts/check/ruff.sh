#!/usr/bin/env bash
# The Python code is formatted and free of lint.
source "$(dirname "$0")/../common.sh"

need_linters
ruff check .
ruff format --check .

#!/usr/bin/env bash
# The Python tests, on the installed package.
source "$(dirname "$0")/../common.sh"

pytest tests/python

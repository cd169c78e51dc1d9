#!/usr/bin/env bash
# docs/reference/python.md matches the docstrings, and the manual's site builds with no broken link.
source "$(dirname "$0")/../common.sh"

scripts/docs.sh --check

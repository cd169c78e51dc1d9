#!/usr/bin/env bash
# clang-tidy with its analysis of paths, which takes four times as long as all its other checks.
exec "$(dirname "$0")/../check/clang-tidy.sh" --analyzer

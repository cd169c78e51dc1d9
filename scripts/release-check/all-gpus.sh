#!/usr/bin/env bash
# nvcc's check of the kernels, on every architecture.
exec "$(dirname "$0")/../check/nvcc.sh" --all

#!/usr/bin/env bash
# Each way to install halfstep gives something that trains.
source "$(dirname "$0")/../common.sh"
source scripts/nvcc/provide.sh

need_program git git
need_nvcc
pytest tests/install

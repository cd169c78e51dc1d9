#!/usr/bin/env bash
# Each way to install halfstep gives something that trains.
source "$(dirname "$0")/../common.sh"

need_program git git
pytest tests/install

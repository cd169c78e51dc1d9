#!/usr/bin/env bash
# gpu_check.sh [OPTIONS] [PARTS]: starts scripts/gpu_check/ with the machine's own Python and nvcc.
# It uses no network and no .venv. --help lists the options and parts.
source "$(dirname "$0")/common.sh"
source scripts/nvcc/provide.sh
export PATH="$OUTER_PATH"

python="$(command -v "${PYTHON:-python3}")" || die "there is no ${PYTHON:-python3}"
if nvcc="$(find_nvcc)"; then export CUDACXX="$nvcc"; fi
export PYTHONPATH="$PWD/scripts:$PWD/build/gpu-stage/python${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1
export HALFSTEP_WERROR="" # Another compiler's warning must not cost the run.
exec "$python" -m gpu_check "$@"

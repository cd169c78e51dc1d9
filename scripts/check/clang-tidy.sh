#!/usr/bin/env bash
# Lints the library, the bindings, the tests and the examples. With --analyzer, also follows paths.
source "$(dirname "$0")/../common.sh"

need_linters
need_googletest
need_mpi

# A folder of its own, so that the dev preset's builds do not gain the bindings.
cmake --preset dev -B build/tidy --log-level=WARNING -DCMAKE_CXX_SCAN_FOR_MODULES=OFF \
  -DHALFSTEP_BATCHES=ON -DHALFSTEP_CLI=ON -DHALFSTEP_PYTHON=ON -DPython_EXECUTABLE="$VENV/bin/python"

# The batches, and the sources that are in none.
compiled_project_files() {
  local compiled
  compiled="$(sed -n 's/^ *"file": "\(.*\)".*/\1/p' build/tidy/compile_commands.json)"
  grep UnifiedSource <<<"$compiled"
  cpp_files | sed "s|^|$PWD/|" | grep -Fx -f <(echo "$compiled")
}

# clang-tidy comes without omp.h, so it borrows the compiler's.
compiler_headers="$("$CXX" -print-file-name=include)"
# The analyzer spends its whole budget of paths on every long function. The default is 225,000.
budget=(--extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=30000})
[[ "${1:-}" == --analyzer ]] || budget=('--checks=-clang-analyzer-*')
compiled_project_files | xargs -d '\n' -n 1 -P "$JOBS" \
  clang-tidy -p build/tidy --config-file=.clang-tidy --quiet --warnings-as-errors='*' \
  --extra-arg="-idirafter$compiler_headers" --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-error \
  "${budget[@]}"

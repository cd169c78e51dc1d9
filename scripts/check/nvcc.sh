#!/usr/bin/env bash
# The CUDA back end compiles and links with nvcc, and its machine code passes inspection.
# That is for one architecture, or with --all for all that the wheel has.
source "$(dirname "$0")/../common.sh"
source scripts/nvcc/provide.sh

need_googletest
need_nvcc
need_nvdisasm
need_nccl

build="${BUILD:-$PWD/build/nvcc}"
unset CUDAARCHS
built=(-DCMAKE_CUDA_ARCHITECTURES=90) inspected=(--architectures 90)
[[ "${1:-}" != --all ]] || built=(-DHALFSTEP_CUDA=ALL) inspected=() build+=-all
# Only the kernels need to be optimised.
cmake --preset cuda -B "$build" --log-level=WARNING -DHALFSTEP_NCCL=ON -DCMAKE_CXX_FLAGS_RELEASE=-O0 \
  "${built[@]}" -DCMAKE_CUDA_COMPILER_LAUNCHER="$PWD/scripts/nvcc/keep_report.sh;$build/reports"
cmake --build "$build" --target fit
"$build/examples/cpp/fit" >/dev/null # It must run with no driver.
# A source that has been removed or renamed leaves its report behind.
for report in "$build"/reports/*; do
  [[ -f "src/backend/cuda/${report##*/}.cu" ]] || rm -r "$report"
done
python scripts/nvcc/inspect_kernels.py "$build/reports" "${inspected[@]}"

# Compiled only: they are what `make gpu-check` runs on a card.
cmake --build "$build" --target halfstep_cuda_tests halfstep_nccl_tests

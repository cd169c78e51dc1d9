#!/usr/bin/env bash
# simulate_gpu.sh COMMAND...: runs a Python command with a simulated cuda:0 and NCCL.
# It needs `make install` first, and a PyTorch that was built for CUDA 13.
caller="$PWD"
source "$(dirname "$0")/common.sh"
source scripts/nvcc/provide.sh

(($# > 0)) || die "give a command, as in: scripts/simulate_gpu.sh pytest tests/python/optim"
build="$PWD/build/simulator"
need_nvcc # Only for its headers.
mkdir -p "$build"
{
  flock 9
  cmake --preset simulator -DPython_EXECUTABLE="$(command -v python)" &&
    cmake --build --preset simulator --target _native
} 9>"$build/lock" >"$build/build.log" 2>&1 || die "the build failed: $(tail -n 30 "$build/build.log")"

python -c 'import importlib.metadata as m; m.version("nvidia-nccl-cu13")' 2>/dev/null ||
  skip "the simulated GPU needs a PyTorch that was built for CUDA 13"

folder="$(mktemp -d)"
trap 'rm -rf "$folder"' EXIT
cp -r python/halfstep "$folder"
ln -sf "$build"/python/bindings/_native.*.so "$folder/halfstep"

export HALFSTEP_SIMULATOR_FOLDER="$folder"
export PYTHONPATH="$folder:$PWD/tests/simulator/site${PYTHONPATH:+:$PYTHONPATH}"
cd "$caller"
LD_PRELOAD="$build/tests/simulator/libcuda.so.1" "$@"

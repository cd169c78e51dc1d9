# shellcheck shell=bash
# Sourced after common.sh.

# Prints the nvcc that cmake/cuda.cmake would take.
find_nvcc() {
  local nvcc
  for nvcc in "${CUDACXX:-}" "${CUDA_HOME:-/nowhere}/bin/nvcc" "${CUDA_PATH:-/nowhere}/bin/nvcc" \
    nvcc /usr/local/cuda/bin/nvcc; do
    command -v "$nvcc" && return
  done
}

# install_nvcc FOLDER: NVIDIA's packages from PyPI. Sets CUDACXX.
install_nvcc() {
  local toolkit="$1/nvidia/cu13"
  if ! cmp -s scripts/nvcc/requirements.txt "$1/installed.txt"; then
    echo "Installing nvcc from PyPI into $1"
    python -m pip install --quiet --upgrade --no-deps --only-binary :all: --target "$1" \
      -r scripts/nvcc/requirements.txt || return
    # A wheel cannot hold the links that nvcc and CMake expect.
    ln -sfn lib "$toolkit/lib64"
    ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
    cp scripts/nvcc/requirements.txt "$1/installed.txt"
  fi
  export CUDACXX="$toolkit/bin/nvcc"
}

# Has an nvcc that knows every architecture (12.8 or later) afterwards, or skips the calling script.
need_nvcc() {
  local nvcc
  if nvcc="$(find_nvcc)" && [[ "$("$nvcc" --list-gpu-code)" == *sm_120* ]]; then
    export CUDACXX="$nvcc"
  else
    install_nvcc "$PWD/build/cuda-toolkit" || skip "nvcc 12.8 or later is missing"
  fi
}

# After need_nvcc. Sets NVDISASM, or skips the calling script. nvcc's packages come without it.
need_nvdisasm() {
  local folder="$PWD/build/nvdisasm"
  export NVDISASM="${CUDACXX%/*}/nvdisasm"
  [[ -x "$NVDISASM" ]] || NVDISASM="$folder/nvidia/cu13/bin/nvdisasm"
  [[ -x "$NVDISASM" ]] ||
    python -m pip install --quiet --no-deps --only-binary :all: --target "$folder" \
      'nvidia-cuda-nvdisasm==13.4.92' || skip "nvdisasm is missing"
}

# After need_nvcc. Has NCCL where cmake/find_nccl.cmake looks, or skips the calling script.
need_nccl() {
  local root folder="$PWD/build/nccl"
  for root in "${NCCL_ROOT:-/nowhere}" "$(dirname "$CUDACXX")/.." /usr; do
    [[ ! -f "$root/include/nccl.h" ]] || return 0
  done
  export NCCL_ROOT="$folder/nvidia/nccl"
  [[ -f "$NCCL_ROOT/include/nccl.h" ]] ||
    python -m pip install --quiet --no-deps --only-binary :all: --target "$folder" \
      'nvidia-nccl-cu13==2.28.*' || skip "NCCL is missing"
}

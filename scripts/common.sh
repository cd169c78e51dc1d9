# shellcheck shell=bash
# Sourced by every script: strict mode, the repository root as the working folder, .venv on PATH.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export VENV="$PWD/.venv"
export JOBS="${JOBS:-$(nproc)}"
export CMAKE_BUILD_PARALLEL_LEVEL="$JOBS"
export CTEST_PARALLEL_LEVEL="$JOBS"
export PIP_DISABLE_PIP_VERSION_CHECK=1
export CXX="${CXX:-c++}" # pip's build would say g++, which ccache takes for another compiler.
export HALFSTEP_WERROR="${CI:-}"
export OUTER_PATH="${OUTER_PATH:-$PATH}"
export PATH="$VENV/bin:$OUTER_PATH"
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  export CCACHE_BASEDIR="$PWD" CCACHE_NOHASHDIR=1 # So that other checkouts share the cache.
fi

# Exit statuses that run_suite.sh tells apart from a failure.
export TOOL_MISSING=77
export NOT_APPLICABLE=78

die() {
  echo "error: $*" >&2
  exit 1
}

skip() {
  echo "skipped: $*" >&2
  exit "$TOOL_MISSING"
}

# Installs Debian packages, where that needs no password.
apt_install() {
  command -v apt-get >/dev/null || return 1
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || return 1
    apt=(sudo -n "${apt[@]}")
  fi
  echo "Installing from Debian: $*"
  # One unreachable source fails the update, yet the others may well have the package.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# need_program PROGRAM DEBIAN_PACKAGE: has the program afterwards, or skips the calling script.
need_program() {
  command -v "$1" >/dev/null || apt_install "$2" || skip "$1 is missing (Debian package $2)"
}

need_googletest() {
  echo '#include <gtest/gtest.h>' | "$CXX" -std=c++20 -E -x c++ - >/dev/null 2>&1 ||
    apt_install libgtest-dev || skip "GoogleTest is missing (Debian package libgtest-dev)"
}

need_mpi() {
  { command -v mpicxx && command -v mpiexec; } >/dev/null ||
    apt_install libopenmpi-dev openmpi-bin ||
    skip "MPI is missing (Debian packages libopenmpi-dev and openmpi-bin)"
}

# install_requirements FILE [--shared]: installs it into .venv, unless that very file was before.
# Without --shared, shared packages are hidden meanwhile, or pip would count a tool whose program
# is not in .venv.
install_requirements() {
  local installed="$VENV/installed-$1" hide=(HALFSTEP_HIDE_SHARED_PACKAGES=1)
  [[ "${2:-}" != --shared ]] || hide=()
  cmp -s "$1" "$installed" && return
  echo "Installing from PyPI: $1"
  env "${hide[@]}" python -m pip install --quiet -r "$1" && cp "$1" "$installed"
}

# install_apart FILE: puts its packages, without their dependencies, into a folder of their own
# and that on PYTHONPATH. It is for packages that would change the versions in .venv.
install_apart() {
  local folder="$VENV/apart-${1%.txt}"
  export PYTHONPATH="$folder${PYTHONPATH:+:$PYTHONPATH}"
  cmp -s "$1" "$folder/$1" && return
  echo "Installing from PyPI: $1"
  rm -rf "$folder"
  python -m pip install --quiet --no-deps --no-compile --target "$folder" -r "$1" || return
  rm -rf "$folder"/{scripts,tests} # Some wheels have these, which would hide this project's.
  cp "$1" "$folder"
}

need_linters() {
  install_requirements requirements-lint.txt || skip "requirements-lint.txt could not be installed"
}

# They run as modules, so shared packages will do.
need_docs_tools() {
  install_requirements requirements-docs.txt --shared ||
    skip "requirements-docs.txt could not be installed"
}

# These libraries depend on PyTorch, and a shared one will do.
need_peers() {
  DS_ACCELERATOR=cpu install_requirements requirements-peers.txt --shared ||
    skip "requirements-peers.txt could not be installed"
}

# build_preset PRESET [OPTIONS OF cmake --build]
build_preset() {
  cmake --preset "$1" --log-level=WARNING
  cmake --build --preset "$@"
}

test_preset() {
  build_preset "$1"
  ctest --preset "$1" --output-on-failure --no-tests=error
}

cpp_files() {
  find include src cli python tests examples benchmarks -type f \
    \( -name '*.cpp' -o -name '*.hpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) | sort
}

#!/usr/bin/env bash
# gpu_check.sh [--no-gpu]: builds for the card at hand, then tests and times halfstep on it.
# It uses no network and no .venv. With --no-gpu it rehearses whatever needs no card.
# shellcheck disable=SC2329 # Some functions are called through `part`.
source "$(dirname "$0")/common.sh"
source scripts/nvcc/provide.sh
export PATH="$OUTER_PATH"

rehearsal=false
case "$*" in
  "") ;;
  --no-gpu) rehearsal=true ;;
  *) die "the only option is --no-gpu" ;;
esac

build="${BUILD:-$PWD/build/gpu-check}"
stage="$PWD/build/gpu-stage"
logs="${LOGS:-$build/logs}"
# Tests that are still running then are stopped, which leaves the benchmark its time.
tests_end="${TEST_SECONDS:-390}"
python="$(command -v "${PYTHON:-python3}")" || die "there is no ${PYTHON:-python3}"
export PYTHONPATH="$build/site:$stage/python${PYTHONPATH:+:$PYTHONPATH}"
export PATH="$build/cli:$PATH"
export PYTHONUNBUFFERED=1

parts=()

# part NAME COMMAND...: starts it in the background, with its output and outcome in $logs.
part() {
  local name="$1"
  shift
  parts+=("$name")
  (
    start=$SECONDS status=0
    "$@" >"$logs/$name.log" 2>&1 || status=$?
    case "$status" in
      0) outcome="passed" ;;
      124) outcome="FAILED: out of time" ;;
      *) outcome="FAILED" ;;
    esac
    printf '%4d s  %s\n' $((SECONDS - start)) "$outcome" >"$logs/$name.outcome"
  ) &
}

skip_part() {
  parts+=("$1")
  echo "        skipped: $2" >"$logs/$1.outcome"
}

# The tests run side by side, so each gets a few of the cores.
test_part() {
  local left=$((tests_end - SECONDS))
  part "$1" env OMP_NUM_THREADS=4 OMP_WAIT_POLICY=passive \
    timeout --kill-after=5 $((left > 0 ? left : 1)) "${@:2}"
}

find_card() {
  "$python" -c '
import torch
card = torch.cuda.get_device_properties(0)
print(f"{card.major}{card.minor} {card.name}, {card.total_memory / 1e9:.0f} GB")'
}

build_all() {
  local generator="Unix Makefiles"
  ! command -v ninja >/dev/null || generator=Ninja
  local options=(-DCMAKE_CUDA_ARCHITECTURES="$architecture-real" -DHALFSTEP_PYTHON=ON
    -DHALFSTEP_CLI=ON -DPython_EXECUTABLE="$python")
  [[ ! -d "$stage/googletest" ]] ||
    options+=(-DHALFSTEP_GTEST_SOURCE="$stage/googletest" -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON)
  cmake --preset cuda -B "$build" -G "$generator" "${options[@]}" && cmake --build "$build" &&
    rm -rf "$build/site" && mkdir "$build/site" && cp -r python/halfstep "$build/site" &&
    cp "$build"/python/bindings/_native.*.so "$build/site/halfstep"
}

# The suites skip a GPU that they cannot use, and would then pass.
require_cuda() {
  local key=cuda
  ! $rehearsal || key=cuda_built
  "$python" -c "import halfstep; assert halfstep.backends()['$key'], halfstep.backends()"
}

start_suites() {
  local pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short tests/python)
  test_part cpp ctest --test-dir "$build" --output-on-failure --no-tests=error
  # One process would not finish these in time.
  test_part python-cpu "${pytest[@]}" -k "not cuda" --numprocesses $((JOBS / 2 + 1)) --dist worksteal
  test_part python-cuda "${pytest[@]}" -k "cuda and not cuda_offload"
  if $rehearsal; then
    skip_part python-offload "no GPU"
  else
    test_part python-offload "${pytest[@]}" -k cuda_offload
  fi
}

start_sanitizers() {
  local sanitizer tool tests="$build/tests/cpp/backend/cuda/halfstep_cuda_tests"
  local subset='*Kernels.UnalignedAndStrided*:*Kernels.TensorsThatEndAround*'
  # A filter that matches nothing would pass.
  grep -qa UnalignedAndStrided "$tests" || die "the tests for compute-sanitizer were renamed"
  sanitizer="$(PATH="$(dirname "$CUDACXX"):$PATH" command -v compute-sanitizer || true)"
  for tool in memcheck racecheck synccheck; do
    if $rehearsal; then
      skip_part "$tool" "no GPU"
    elif [[ -z "$sanitizer" ]]; then
      skip_part "$tool" "compute-sanitizer is missing"
    else
      test_part "$tool" "$sanitizer" --tool "$tool" --error-exitcode 1 \
        "$tests" --gtest_brief=1 --gtest_filter="$subset"
    fi
  done
}

start_benchmark() {
  local options=(--device cuda --workload "${WORKLOAD:-1b}" --rounds 11)
  ! $rehearsal || options=(--workload tiny --rounds 2 --dtype bf16)
  part benchmark timeout --kill-after=5 80 "$python" -m benchmarks "${options[@]}"
}

# Prints the end of each log that tells of a failure, then the summary.
conclude() {
  local name failed=0
  for name in "${parts[@]}"; do
    grep -q FAILED "$logs/$name.outcome" || continue
    failed=1
    printf '\n== %s\n' "$name"
    tail -n 25 "$logs/$name.log"
  done
  [[ ! -f "$logs/benchmark.log" ]] || printf '\n%s\n' "$(<"$logs/benchmark.log")"
  printf '\n== summary: %s, %d s. The logs are in %s\n' "$card" "$SECONDS" "$logs"
  for name in "${parts[@]}"; do
    printf '%-15s %s\n' "$name" "$(<"$logs/$name.outcome")"
  done
  exit "$failed"
}

CUDACXX="$(find_nvcc)" || die "nvcc is missing. Put it on PATH, or set CUDACXX."
export CUDACXX
"$python" -c 'import hypothesis, nanobind, pytest, pytest_timeout, safetensors, tqdm, xdist' ||
  die "a package is missing. Run 'make gpu-stage' where there is a network, and bring $stage."
if $rehearsal; then
  found="90 a rehearsal without a GPU"
else
  found="$(find_card)" || die "PyTorch finds no GPU. ARGS=--no-gpu rehearses without one."
fi
read -r architecture card <<<"$found"
mkdir -p "$logs"
rm -f "$logs/benchmark.log"

echo "Building for sm_$architecture: $card"
part build build_all
wait
part import require_cuda
wait
! grep -q FAILED "$logs"/{build,import}.outcome || conclude

echo "Testing"
start_suites
start_sanitizers
wait
echo "Timing"
start_benchmark
wait
conclude

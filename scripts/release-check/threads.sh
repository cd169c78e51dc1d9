#!/usr/bin/env bash
# The threaded code under ThreadSanitizer: OpenMP's ranges, background saves, ranks that are
# threads, offload on the emulated GPU, and the reader of run logs.
source "$(dirname "$0")/../common.sh"

need_program g++ g++
need_googletest
build_preset threads --target halfstep_{tests,parallel_tests,checkpoint_tests,cuda_tests,planted_race,cli}

export TSAN_OPTIONS=halt_on_error=1 OMP_WAIT_POLICY=passive OMP_NUM_THREADS=3
# GCC's runtime fails to start where the kernel scatters addresses as widely as recent ones do.
fixed=(setarch --addr-no-randomize)
"${fixed[@]}" true 2>/dev/null || fixed=()

# The sanitizer takes minutes over the tests of huge tensors, which use threads as the others do.
GTEST_FILTER='-LargeIndices.*:*ALargeTensor*:*/cuda*' "${fixed[@]}" \
  ctest --preset threads -R '^halfstep_.*tests$|planted_race' -E 'cuda|nccl'
GTEST_FILTER='*Offload*:*Sleep*-*ALargeModel*' "${fixed[@]}" ctest --preset threads -R halfstep_cuda_tests

# The reader gives each megabyte to a thread.
log=build/threads/long.jsonl
echo '{"type": "start", "step": 0, "format": "halfstep-log", "format_version": 1}' >"$log"
seq -f '{"type": "step", "step": %.0f, "skipped": false, "grad_norm": 1.5}' 80000 >>"$log"
"${fixed[@]}" build/threads/cli/halfstep report "$log"

// Parallel loops on OpenMP's thread pool, which PyTorch shares.
#pragma once

#include <functional>

#include "core/portable.h"

namespace halfstep::cpu {

/// The threads that a step should ask for, given the size of the caller's pool (0: OpenMP's).
/// That is the pool, unless HALFSTEP_THREADS is set, or torchrun has cut the pool to one: then it
/// is this rank's share of the cores. Throws ArgumentError for a bad HALFSTEP_THREADS.
int step_threads(int pool);

/// The thread count for `elements` of work when the caller asks for `wanted` (0: OpenMP's default).
int worker_count(int wanted, i64 elements);

/// Calls `body(begin, end, thread)` on ranges that together cover [0, count), each thread in the
/// default floating-point mode. `thread` is under `workers`. `body` must not throw.
void run_ranges(i64 count, int workers, const std::function<void(i64, i64, int)>& body);

/// Calls `body(index, thread)` for each index under `count`.
template <class Body>
void parallel_for(i64 count, int workers, const Body& body) {
  run_ranges(count, workers, [&body](i64 begin, i64 end, int thread) {
    for (i64 i = begin; i < end; ++i) body(i, thread);
  });
}

}  // namespace halfstep::cpu

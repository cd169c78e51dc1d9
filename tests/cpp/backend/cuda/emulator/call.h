// What all of the API's calls have in common: one lock, counters, errors and the current device.
#pragma once

#include <cuda_runtime.h>

#include <source_location>

namespace emulator {

inline constexpr int kDevices = 2;

extern Counters totals;

int current_device();
void count_allocation();

/// Holds the lock.
class Entry {
 public:
  Entry();
  ~Entry();
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
};

/// Lets go of the lock for a moment.
void yield_lock();

/// Counts a call, and says whether it is the one that must fail.
bool must_fail(const Site& site);
/// Keeps an error for cudaGetLastError.
cudaError_t remember(cudaError_t result);

template <class Body>
cudaError_t call(Body body, const Site& site = Site::current()) {
  const Entry entry;
  return remember(must_fail(site) ? cudaErrorUnknown : body());
}

}  // namespace emulator

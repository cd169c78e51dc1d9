// Checks a launch and queues its kernel.
#include <cstring>
#include <vector>

#include "call.h"
#include "grid.h"
#include "regions.h"
#include "streams.h"

namespace emulator {
namespace {

/// Any word that is an address in use on the host is taken for a pointer. The first is the kernel.
void check_pointers(const void* closure, std::size_t bytes) {
#if __has_builtin(__builtin_clear_padding)
  constexpr bool kPaddingIsClear = true;
#else
  constexpr bool kPaddingIsClear = false;
#endif
  constexpr std::uintptr_t kLowest = 1ULL << 46, kHighest = 1ULL << 48;
  for (std::size_t at = sizeof(void*); kPaddingIsClear && at < bytes; at += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(static_cast<void*>(&word), static_cast<const char*>(closure) + at, sizeof word);
    const auto address = reinterpret_cast<std::uintptr_t>(word);
    if (address >= kLowest && address < kHighest && is_pageable(word)) {
      fault("a kernel was given pageable host memory");
    }
  }
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, void (*run)(const void*), const void* closure,
                   std::size_t bytes) {
  return call([&] {
    const dim3 grid = config.gridDim, block = config.blockDim;
    if (grid.y * grid.z * block.y * block.z != 1 || config.dynamicSmemBytes != 0) {
      fault("only one dimension and static shared memory are emulated");
    }
    if (grid.x == 0 || grid.x >= 1U << 31 || block.x == 0 || block.x > kMostThreads) {
      return cudaErrorInvalidConfiguration;
    }
    const int device = current_device();
    if (!belongs_to(config.stream, device)) return cudaErrorInvalidResourceHandle;
    std::vector<uint4> copy(bytes / sizeof(uint4) + 1);
    std::memcpy(copy.data(), closure, bytes);
    ++totals.launches;
    return enqueue(config.stream, Activity::kernel, [=] {
      check_pointers(copy.data(), bytes);
      const DeviceAccess access(device);
      run_grid(grid.x, block.x, run, copy.data());
      ++totals.kernels_run;
    });
  });
}

}  // namespace emulator

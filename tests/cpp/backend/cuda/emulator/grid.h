// Runs a kernel: one block at a time, each thread as far as it can go, in ever-changing order.
#pragma once

namespace emulator {

inline constexpr unsigned kMostThreads = 1024;

void run_grid(unsigned blocks, unsigned threads, void (*run)(const void*), const void* closure);

}  // namespace emulator

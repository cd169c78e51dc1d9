// `__shared__` variables are thread-local ones. A kernel uses no others, so for its duration all of
// this program's thread-local storage may be overwritten.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <span>
#include <vector>

namespace emulator {

class SharedMemory {
 public:
  SharedMemory();
  /// Puts back what the host had there.
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  /// Fills it with garbage.
  void start_block();

  // A shuffle makes lanes meet here, but on a device it does not order their memory accesses. So
  // between two barriers a word may be changed by atomics or by plain stores, and not by both.
  void store_atomically(unsigned long long* address, unsigned long long value, const Site& site);
  void pass_barrier();

 private:
  struct Atomic {
    std::size_t offset;
    Site site;
  };

  void check(const Atomic& atomic) const;

  std::span<std::byte> storage_;
  std::vector<std::byte> saved_;
  std::vector<std::byte> expected_;  // As at the last barrier, but for the atomics since.
  std::vector<Atomic> atomics_;
};

}  // namespace emulator

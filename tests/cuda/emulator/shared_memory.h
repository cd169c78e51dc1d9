// `__shared__` variables are thread-local ones. A kernel uses no others, so for its duration all of
// this program's thread-local storage may be overwritten.
#pragma once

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

  void spoil() const;

 private:
  std::span<std::byte> storage_;
  std::vector<std::byte> saved_;
};

}  // namespace emulator

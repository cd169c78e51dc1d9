// A stack of its own, to which the program can switch in a few nanoseconds.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  /// `body` must not return. Fibers live until the program ends.
  explicit Fiber(void (*body)());

  /// Runs the fiber until it calls `suspend`.
  void resume();
  void suspend();

 private:
  static void start();

  void (*body_)();
  std::byte* stack_;
  void* registers_;
  void* caller_ = nullptr;
  const void* caller_stack_ = nullptr;
  std::size_t caller_stack_bytes_ = 0;
};

}  // namespace emulator

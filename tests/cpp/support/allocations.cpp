#include "support/allocations.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#ifdef HALFSTEP_TESTS_EMULATE_CUDA
#include <emulator/control.h>
#endif

namespace {

std::atomic<std::size_t> total{0};

void count(std::size_t bytes) {
#ifdef HALFSTEP_TESTS_EMULATE_CUDA
  if (emulator::busy()) return;  // Its queues stand for a driver's.
#endif
  total += bytes;
}

}  // namespace

#ifdef HALFSTEP_SANITIZER_OWNS_HEAP

// Replacing operator new would blunt the sanitizer, so it does the counting.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const void*, std::size_t),
                                                         void (*)(const void*));

std::size_t halfstep::test::bytes_allocated() {
  [[maybe_unused]] static const int installed = __sanitizer_install_malloc_and_free_hooks(
      [](const void*, std::size_t bytes) { count(bytes); }, [](const void*) {});
  return total;
}

#else

std::size_t halfstep::test::bytes_allocated() { return total; }

// The array and nothrow forms call these.
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  count(bytes);
  void* memory = nullptr;
  const std::size_t boundary = std::max(static_cast<std::size_t>(alignment), sizeof memory);
  if (posix_memalign(&memory, boundary, std::max<std::size_t>(bytes, 1)) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}
void* operator new(std::size_t bytes) {
  return operator new(bytes, std::align_val_t{__STDCPP_DEFAULT_NEW_ALIGNMENT__});
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { std::free(memory); }

#endif

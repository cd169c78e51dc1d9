#include "support/float_modes.h"

#include <bit>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace halfstep::test {
namespace {

void flush_subnormals() {
#ifdef __x86_64__
  constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  _mm_setcsr(_mm_getcsr() | kFlushToZero | kDenormalsAreZero);
#else
  constexpr std::uint64_t kFlush = 1U << 24, kFlushHalf = 1U << 19;
  std::uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | kFlush | kFlushHalf));
#endif
}

}  // namespace

// ThreadSanitizer does not see OpenMP's fork and join, which order the reads of `conditions_`.
[[gnu::no_sanitize("thread")]] Under::Under(const Conditions& conditions)
    : conditions_(conditions) {
#pragma omp parallel num_threads(conditions_.threads)
  {
    std::fesetround(conditions_.rounding);
    if (conditions_.flush) flush_subnormals();
  }
}

[[gnu::no_sanitize("thread")]] Under::~Under() {
#pragma omp parallel num_threads(conditions_.threads)
  std::fesetenv(FE_DFL_ENV);
}

bool Under::in_force() const {
  const volatile float smallest_normal = 0x1P-126F;
  const bool flushes = std::bit_cast<std::uint32_t>(smallest_normal / 2) == 0;
  return std::fegetround() == conditions_.rounding && flushes == conditions_.flush;
}

}  // namespace halfstep::test

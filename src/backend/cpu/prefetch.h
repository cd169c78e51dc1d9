// Software prefetching. The hardware's own prefetch stops at each 4 KiB page.
#pragma once

#include "core/portable.h"

namespace halfstep::cpu {

inline constexpr i64 kLine = 64;
/// The prefetch distance of kernels that stream through several arrays.
inline constexpr i64 kAheadElements = 1024;

/// Several streams go to the second-level cache, which can await more lines at once.
enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

/// Prefetches the `count` elements that lie `ahead` elements on. Harmless past the array's end.
template <Cache kCache = kSecondLevel, class T>
HALFSTEP_INLINE void prefetch(const T* p, i64 ahead, i64 count) {
  constexpr auto kSize = static_cast<i64>(sizeof(T));
  for (i64 byte = 0; byte < count * kSize; byte += kLine) {
    const auto address = reinterpret_cast<u64>(p) + static_cast<u64>(ahead * kSize + byte);
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kCache);  // NOLINT(*-int-to-ptr)
  }
}

}  // namespace halfstep::cpu

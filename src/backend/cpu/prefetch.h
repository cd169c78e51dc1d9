// Software prefetching. The hardware's own prefetch stops at each 4 KiB page.
#pragma once

#include "core/portable.h"

namespace halfstep::cpu {

inline constexpr i64 kLine = 64;
/// The prefetch distance of kernels that stream through several arrays.
inline constexpr i64 kAheadElements = 1024;

/// The same for the first-level cache. See `prefers_near_prefetch`.
inline constexpr i64 kNearElements = 640;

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

/// For a kernel that reads one long array. The hardware follows each page apart, so it fetches more
/// at once if asked for lines of eight pages in turn. This asks for one of the next eight pages.
HALFSTEP_INLINE void prefetch_across_pages(const void* line) {
  constexpr u64 kPages = 8;
  constexpr u64 kPage = 4096;
  const auto address = reinterpret_cast<u64>(line);
  const u64 turn = address % (kPages * kPage) / kLine;
  const u64 next = (address / (kPages * kPage) + 1) * (kPages * kPage);
  const u64 wanted = next + turn % kPages * kPage + turn / kPages * kLine;
  // NOLINTNEXTLINE(*-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(wanted), 0, kSecondLevel);
}

}  // namespace halfstep::cpu

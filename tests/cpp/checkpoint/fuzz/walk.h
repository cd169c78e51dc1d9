// Walks a part as a load does.
#pragma once

#include <algorithm>

#include "layout/part.h"
#include "must.h"

namespace halfstep::checkpoint {

inline constexpr i64 kStretch = 64;

inline void walk(const Part& part) {
  const i64 all = whole_part(part.shape).elements();
  if (part.elements() > 0) must(bounds_of(part).back().end <= all);
  must(decode_part(encode(part)) == part);
  must(shortest_run(part) >= 1);
  const i64 size = part.elements();
  const i64 length = std::min(size, kStretch);
  for (const i64 first : {i64{0}, (size - length) / 2, size - length}) {
    i64 done = 0;
    Range last;
    for_each_run(flat_range_of(part, {first, first + length}),
                 [&](i64 local, i64 global, i64 count) {
                   must(local == done && count > 0 && global >= last.end && global + count <= all);
                   done += count;
                   last = {global, global + count};
                 });
    must(done == length);
    if (length == 0) continue;
    // A search for the last of those elements finds it, in its place.
    int found = 0;
    for_each_run(part, {last.end - 1, last.end}, [&](i64 local, i64 global, i64 count) {
      must(local + count <= size && local + last.end - global == first + length);
      ++found;
    });
    must(found == 1);
  }
}

}  // namespace halfstep::checkpoint

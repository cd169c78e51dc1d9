#include "backend/cpu/threads.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/float_mode.h"

namespace halfstep::cpu {
namespace {

// Less work than this is over before another thread has woken.
constexpr i64 kLeastToShare = 16384;

// The pool does not survive a fork: a child that entered it would wait forever.
const pid_t kPoolOwner = getpid();

}  // namespace

int team_size(int wanted, i64 elements) {
  // A smaller team than PyTorch's would make OpenMP stop and restart threads, so it is all or one.
  const int team = wanted > 0 ? wanted : omp_get_max_threads();
  if (team == 1 || elements < kLeastToShare) return 1;
  return getpid() == kPoolOwner ? team : 1;
}

void run_ranges(i64 count, int team, const std::function<void(i64, i64, int)>& body) {
  if (team == 1) {
    const DefaultFloatMode mode;
    body(0, count, 0);
    return;
  }
  // Ranges are long enough for prefetching to pay, and dealt on demand since tensors differ.
  const i64 length = std::clamp<i64>(count / (i64{team} * 16), 1, 64);
  std::atomic<i64> next{0};
#pragma omp parallel num_threads(team)
  {
    const DefaultFloatMode mode;
    for (i64 begin = next.fetch_add(length); begin < count; begin = next.fetch_add(length)) {
      body(begin, std::min(begin + length, count), omp_get_thread_num());
    }
  }
}

}  // namespace halfstep::cpu

#include "backend/cpu/threads.h"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>

#include "core/float_mode.h"
#include "core/text.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace halfstep::cpu {
namespace {

// Less work than this is over before another thread has woken.
constexpr i64 kLeastToShare = 16384;

// The pool does not survive a fork: a child that entered it would wait forever.
const pid_t kPoolOwner = getpid();

constexpr int kMostThreads = 4096;

/// 0 if the text is no whole number.
int number_in(const char* text) {
  const std::string_view digits = text == nullptr ? "" : text;
  int value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  return error == std::errc{} && end == digits.end() ? value : 0;
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : omp_get_num_procs();
}

#ifdef __SANITIZE_THREAD__
/// ThreadSanitizer cannot see into GCC's OpenMP, so it is told of the fork and of the join. They
/// have an address each, or a thread that starts late would seem to follow one that has ended.
template <class Work>
[[gnu::no_sanitize("thread")]] void on_each_thread(int workers, const Work& work) {
  char forked = 0;
  char joined = 0;
  __tsan_release(&forked);
#pragma omp parallel num_threads(workers)
  {
    __tsan_acquire(&forked);
    work();
    __tsan_release(&joined);
  }
  __tsan_acquire(&joined);
}
#else
template <class Work>
void on_each_thread(int workers, const Work& work) {
#pragma omp parallel num_threads(workers)
  work();
}
#endif

}  // namespace

int step_threads(int pool) {
  if (const char* text = std::getenv("HALFSTEP_THREADS"); text != nullptr && *text != '\0') {
    const int asked = number_in(text);
    require(asked >= 1 && asked <= kMostThreads,
            "HALFSTEP_THREADS must be a whole number from 1 to ", kMostThreads, ", not '", text,
            "'.");
    return asked;
  }
  if (pool == 0) pool = omp_get_max_threads();
  if (pool > 1) return pool;
  const int ranks = number_in(std::getenv("LOCAL_WORLD_SIZE"));
  const bool cut_by_launcher = ranks >= 1 && number_in(std::getenv("OMP_NUM_THREADS")) == 1;
  return cut_by_launcher ? std::max(usable_cores() / ranks, 1) : 1;
}

int worker_count(int wanted, i64 elements) {
  // Fewer threads than PyTorch uses would make OpenMP stop and restart them, so use all or one.
  const int workers = wanted > 0 ? wanted : omp_get_max_threads();
  if (workers == 1 || elements < kLeastToShare) return 1;
  return getpid() == kPoolOwner ? workers : 1;
}

void run_ranges(i64 count, int workers, const std::function<void(i64, i64, int)>& body) {
  if (workers == 1) {
    const DefaultFloatMode mode;
    body(0, count, 0);
    return;
  }
  // Ranges are long enough for prefetching to pay, and handed out on demand since tensors differ.
  const i64 length = std::clamp<i64>(count / (i64{workers} * 16), 1, 64);
  std::atomic<i64> next{0};
  // Relaxed: any order between the ranges would hide their races from ThreadSanitizer.
  const auto take = [&] { return next.fetch_add(length, std::memory_order_relaxed); };
  on_each_thread(workers, [&] {
    const DefaultFloatMode mode;
    for (i64 begin = take(); begin < count; begin = take()) {
      body(begin, std::min(begin + length, count), omp_get_thread_num());
    }
  });
}

}  // namespace halfstep::cpu

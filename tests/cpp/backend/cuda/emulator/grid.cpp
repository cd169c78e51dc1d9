#include "grid.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <numeric>
#include <random>

#include "fiber.h"
#include "shared_memory.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kLanes = 32;

struct Thread {
  Fiber* fiber;
  Site site;  // Where it waits.
  unsigned mask, source;
  std::uint64_t sent, received;
};

struct Warp {
  unsigned alive, waiting;
};

/// The block that is running.
struct Block {
  void (*run)(const void*);
  const void* closure;
  SharedMemory* shared;
  Thread threads[kMostThreads];
  Warp warps[kMostThreads / kLanes];
  unsigned alive, at_barrier;
  Site barrier;
  // A stack, so that a warp that can go on does so, and gets as far ahead of the others as it may.
  unsigned ready[kMostThreads], ready_count;
} block;

// NOLINTNEXTLINE(bugprone-random-generator-seed,bugprone-throwing-static-initialization)
std::minstd_rand dice;  // The same orders in every run, so that a failure can be repeated.
bool corrupt = false;

/// A way to count to `size`: up, down, or scattered.
class Permutation {
 public:
  explicit Permutation(std::uint64_t size) : size_(size) {
    switch (dice() % 3) {
      case 0:
        break;
      case 1:
        next_ = stride_ = size - 1;
        break;
      default:
        next_ = dice() % size;
        do stride_ = dice() % size;
        while (std::gcd(stride_, size) != 1);
    }
  }

  unsigned next() {
    const auto value = static_cast<unsigned>(next_);
    next_ += stride_;
    if (next_ >= size_) next_ -= size_;
    return value;
  }

 private:
  std::uint64_t size_, next_ = 0, stride_ = 1;
};

bool has(unsigned lanes, unsigned lane) { return (lanes >> lane & 1) != 0; }

bool same(const Site& a, const Site& b) { return a.line() == b.line() && a.column() == b.column(); }

void wake_lanes(unsigned warp, unsigned lanes) {
  Permutation order(kLanes);
  for (unsigned i = 0; i < kLanes; ++i) {
    const unsigned lane = order.next();
    if (has(lanes, lane)) block.ready[block.ready_count++] = warp * kLanes + lane;
  }
}

void wake_block() {
  const unsigned warps = (blockDim.x + kLanes - 1) / kLanes;
  Permutation order(warps);
  for (unsigned i = 0; i < warps; ++i) {
    const unsigned warp = order.next();
    wake_lanes(warp, block.warps[warp].alive);
  }
}

/// Completes a shuffle or warp barrier at which all of `mask` have arrived.
void complete(unsigned warp, unsigned mask) {
  Thread* lanes = &block.threads[warp * kLanes];
  const Site& site = lanes[std::countr_zero(mask)].site;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    if (!has(mask, lane)) continue;
    Thread& thread = lanes[lane];
    if (thread.mask != mask) fault("lanes disagree on the mask", thread.site);
    if (!same(thread.site, site)) fault("lanes meet in different calls", thread.site);
    if (!has(mask, thread.source)) fault("a shuffle reads a lane outside its mask", thread.site);
    thread.received = lanes[thread.source].sent;
  }
  block.warps[warp].waiting &= ~mask;
  wake_lanes(warp, mask);
}

void thread_body() {
  for (;;) {
    block.run(block.closure);
    --block.alive;
    block.warps[threadIdx.x / kLanes].alive &= ~(1U << threadIdx.x % kLanes);
    block.threads[threadIdx.x].fiber->suspend();
  }
}

void run_block() {
  block.shared->start_block();
  block.alive = blockDim.x;
  std::ranges::fill(block.warps, Warp{});
  for (unsigned t = 0; t < blockDim.x; ++t) {
    if (block.threads[t].fiber == nullptr) block.threads[t].fiber = new Fiber(thread_body);
    block.warps[t / kLanes].alive |= 1U << t % kLanes;
  }
  wake_block();
  while (block.ready_count > 0) {
    threadIdx.x = block.ready[--block.ready_count];
    block.threads[threadIdx.x].fiber->resume();
  }
  if (block.alive == 0) return block.shared->pass_barrier();
  for (unsigned t = 0; t < blockDim.x; ++t) {
    if (has(block.warps[t / kLanes].waiting, t % kLanes)) {
      fault("a lane in the mask never arrives", block.threads[t].site);
    }
  }
  fault("a divergent barrier: some threads never arrive", block.barrier);
}

}  // namespace

void corrupt_shuffles(bool on) { corrupt = on; }

void block_barrier(const Site& site) {
  if (dropped(site)) return;
  if (block.at_barrier++ == 0) block.barrier = site;
  if (!same(site, block.barrier)) fault("a divergent barrier: threads wait at another", site);
  if (block.at_barrier == blockDim.x) {
    block.at_barrier = 0;
    block.shared->pass_barrier();
    wake_block();
  }
  block.threads[threadIdx.x].fiber->suspend();
}

std::uint64_t exchange(unsigned mask, std::uint64_t value, unsigned source, const Site& site) {
  const unsigned warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  if (!has(mask, lane)) fault("a lane is not in its own mask", site);
  Thread& thread = block.threads[threadIdx.x];
  thread = {thread.fiber, site, mask, source, value, 0};
  block.warps[warp].waiting |= 1U << lane;
  if ((block.warps[warp].waiting & mask) == mask) complete(warp, mask);
  thread.fiber->suspend();
  return corrupt ? thread.received ^ 1ULL << 36 : thread.received;
}

void warp_barrier(unsigned mask, const Site& site) {
  if (dropped(site)) return;
  const unsigned lane = threadIdx.x % kLanes;
  const unsigned arrived = block.warps[threadIdx.x / kLanes].waiting | 1U << lane;
  if ((arrived & mask) == mask) block.shared->pass_barrier();
  exchange(mask, 0, lane, site);
}

unsigned long long replace(unsigned long long* address, unsigned long long value,
                           const Site& site) {
  const unsigned long long old = *address;
  block.shared->store_atomically(address, value, site);
  return old;
}

void run_grid(unsigned blocks, unsigned threads, void (*run)(const void*), const void* closure) {
  // A device knows nothing of the host's rounding mode.
  std::fenv_t host_mode;
  std::fegetenv(&host_mode);
  std::fesetenv(FE_DFL_ENV);
  SharedMemory shared;
  block.shared = &shared;
  gridDim = blocks;
  blockDim = threads;
  block.run = run;
  block.closure = closure;
  Permutation order(blocks);
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx.x = order.next();
    run_block();
  }
  block.shared = nullptr;
  std::fesetenv(&host_mode);
}

}  // namespace emulator

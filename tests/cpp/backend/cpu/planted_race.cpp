// Two threads of one parallel loop write to the same variable.

#include <atomic>
#include <thread>

#include "backend/cpu/threads.h"

int main() {
  // Relaxed, so that taking turns does not order the writes.
  std::atomic<halfstep::i64> arrived{0};
  std::atomic<halfstep::i64> turn{0};
  halfstep::i64 shared = 0;
  halfstep::cpu::parallel_for(2, 2, [&](halfstep::i64 index, int /*thread*/) {
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < 2) std::this_thread::yield();
    while (turn.load(std::memory_order_relaxed) < index) std::this_thread::yield();
    shared += 1;
    turn.fetch_add(1, std::memory_order_relaxed);
  });
  return shared == 2 ? 0 : 1;
}

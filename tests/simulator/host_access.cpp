// What simulated_gpu/memory.py calls to run PyTorch's operators on the host, in their streams'
// order.
#include <cuda_runtime.h>

#include <vector>

#include "call.h"
#include "regions.h"
#include "streams.h"

using namespace emulator;

namespace {

/// Whether this thread is inside a captured operator, and so holds the lock and has its turn.
thread_local bool replaying = false;

}  // namespace

extern "C" {

/// Runs the stream's work so far, and no other, then copies. The program has not waited.
void simulator_read(cudaStream_t stream, void* to, const void* from, std::size_t bytes) {
  if (replaying) return copy_now(to, from, bytes);
  const Entry entry;
  if (resolve(stream) == cudaSuccess) run_until({stream, stream->newest});
  copy_now(to, from, bytes);
}

/// Queues the copy, so that another stream that does not wait for it finds the old values.
void simulator_write(cudaStream_t stream, void* to, const char* from, std::size_t bytes) {
  if (replaying) return copy_now(to, from, bytes);
  const Entry entry;
  enqueue(stream, Activity::kernel,
          [to, held = std::vector(from, from + bytes)] { copy_now(to, held.data(), held.size()); });
}

/// Makes `replay` a node of the graph that the stream is captured into.
void simulator_capture(cudaStream_t stream, void (*replay)()) {
  const Entry entry;
  enqueue(stream, Activity::kernel, [replay] {
    replaying = true;
    replay();
    replaying = false;
  });
}

void simulator_sleep(cudaStream_t stream) {
  const Entry entry;
  if (resolve(stream) != cudaSuccess) return;
  enqueue(stream, Activity::kernel, {});
  stream->long_piece = stream->newest;
}

int simulator_owner_of(const void* address) {
  const Entry entry;
  return owner_of(address);
}

}  // extern "C"

// Streams as queues of work that has not run yet, or as ways into a graph that is being captured.
#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

namespace emulator {

using Action = std::function<void()>;
/// Work that may have to wait for another process. It is called until it returns true.
using Attempt = std::function<bool()>;

/// A stream's work up to the piece with this number.
struct Point {
  cudaStream_t stream = nullptr;
  std::int64_t number = 0;
};

struct Piece {
  std::int64_t number;
  std::vector<Point> after;
  Attempt attempt;
};

struct Node {
  std::set<std::size_t> after;
  Attempt attempt;
};

struct Capture {
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::int64_t id;
  std::vector<Node> nodes{};
  bool invalid = false, ended = false;
};

/// A place in a capture: the nodes that whatever comes next depends on.
struct Frontier {
  std::shared_ptr<Capture> capture{};
  std::set<std::size_t> nodes{};
};

}  // namespace emulator

/// Never deleted, so that its work can still run and a stale handle is recognised.
struct CUstream_st {
  int device;
  bool blocking;  ///< Whether it takes turns with the default stream.
  bool destroyed = false;
  std::int64_t newest = 0;
  std::int64_t queries = 0;
  /// A piece that stands for a long kernel. Queries find it running until the program waits for it.
  std::int64_t long_piece = 0;
  std::deque<emulator::Piece> pending{};
  emulator::Frontier frontier{};
};

namespace emulator {

/// All that are not destroyed or still have work.
const std::vector<cudaStream_t>& streams();
/// Replaces null with the current device's default stream, and checks that it may be used.
cudaError_t resolve(cudaStream_t& stream);
bool belongs_to(cudaStream_t stream, int device);

cudaError_t enqueue(cudaStream_t stream, Activity activity, Action action, Point after = {});
cudaError_t enqueue_attempt(cudaStream_t stream, Activity activity, Attempt attempt,
                            Point after = {});
/// Runs the work up to `point` as far as it can go now. Returns whether all of it has run.
bool advance(Point point);
/// Runs the work up to `point`. It lets go of the lock while it waits for another process.
void run_until(Point point);
/// The same, counted as a wait of the program's.
void wait_on_host(Point point);
/// Whether the work has run. Asked again and again, it makes it run.
cudaError_t query(Point point);
bool has_run(Point point);
cudaError_t synchronize(cudaStream_t stream);

bool is_capturing(cudaStream_t stream);
/// Spoils the capture, and gives back `error`.
cudaError_t invalidate(Capture& capture, cudaError_t error);
/// For the calls that CUDA deems unsafe while a capture is under way.
cudaError_t refuse_during_capture();

}  // namespace emulator

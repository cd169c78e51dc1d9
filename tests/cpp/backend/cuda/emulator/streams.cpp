#include "streams.h"

#include <algorithm>
#include <chrono>

#include "call.h"

namespace emulator {
namespace {

constexpr std::chrono::minutes kLongestWait{3};
constexpr int kQueriesToRun = 3;

Order order = Order::late;
std::function<void(const Request&)> observer;

struct Registry {
  Registry() {
    for (int device = 0; device < kDevices; ++device) add(device, true);
  }
  cudaStream_t add(int device, bool blocking) {
    std::erase_if(active, [](cudaStream_t s) { return s->destroyed && s->pending.empty(); });
    return active.emplace_back(&all.emplace_back(CUstream_st{device, blocking}));
  }

  std::deque<CUstream_st> all;
  std::vector<cudaStream_t> active;
};

Registry& registry() {
  static auto& made = *new Registry;
  return made;
}

cudaStream_t default_stream(int device) { return &registry().all[device]; }

/// Whether CUDA orders the two streams' work unasked.
bool take_turns(cudaStream_t a, cudaStream_t b) {
  cudaStream_t legacy = default_stream(a->device);
  return a != b && a->device == b->device && a->blocking && b->blocking &&
         (a == legacy || b == legacy);
}

bool is_behind_long_piece(Point point) {
  return point.stream != nullptr && point.stream->long_piece > 0 &&
         point.number >= point.stream->long_piece;
}

void run_newest_first() {
  std::vector<cudaStream_t> sorted = streams();
  std::ranges::sort(sorted, std::greater(), &CUstream_st::newest);
  for (cudaStream_t stream : sorted) advance({stream, stream->newest});
}

}  // namespace

void set_order(Order new_order) {
  const Entry entry;
  order = new_order;
}

void observe(std::function<void(const Request&)> new_observer) {
  const Entry entry;
  observer = std::move(new_observer);
}

const std::vector<cudaStream_t>& streams() { return registry().active; }

bool belongs_to(cudaStream_t stream, int device) {
  return stream == nullptr || stream->device == device;
}

cudaError_t resolve(cudaStream_t& stream) {
  if (stream != nullptr) return stream->destroyed ? cudaErrorInvalidResourceHandle : cudaSuccess;
  stream = default_stream(current_device());
  for (cudaStream_t other : streams()) {
    if (take_turns(stream, other) && is_capturing(other)) {
      return invalidate(*other->frontier.capture, cudaErrorStreamCaptureImplicit);
    }
  }
  return cudaSuccess;
}

bool advance(Point point) {
  while (!has_run(point)) {
    const Piece& piece = point.stream->pending.front();
    if (!std::ranges::all_of(piece.after, advance) || !piece.attempt()) return false;
    point.stream->pending.pop_front();
  }
  return true;
}

void run_until(Point point) {
  const auto end = std::chrono::steady_clock::now() + kLongestWait;
  while (!advance(point)) {
    if (std::chrono::steady_clock::now() > end) fault("a stream waits for a rank that never comes");
    yield_lock();
  }
}

cudaError_t query(Point point) {
  if (is_behind_long_piece(point)) return cudaErrorNotReady;
  if (has_run(point)) return cudaSuccess;
  return ++point.stream->queries % kQueriesToRun == 0 && advance(point) ? cudaSuccess
                                                                        : cudaErrorNotReady;
}

cudaError_t enqueue(cudaStream_t stream, Activity activity, Action action, Point after) {
  auto attempt = [action = std::move(action)] {
    if (action) action();
    return true;
  };
  return enqueue_attempt(stream, activity, std::move(attempt), after);
}

cudaError_t enqueue_attempt(cudaStream_t stream, Activity activity, Attempt attempt, Point after) {
  if (const auto error = resolve(stream)) return error;
  if (observer) observer({activity, stream, false});
  if (const auto& capture = stream->frontier.capture) {
    if (capture->invalid) return cudaErrorStreamCaptureInvalidated;
    capture->nodes.push_back({stream->frontier.nodes, std::move(attempt)});
    stream->frontier.nodes = {capture->nodes.size() - 1};
    return cudaSuccess;
  }
  Piece piece{++totals.queued, {after}, std::move(attempt)};
  for (cudaStream_t other : streams()) {
    if (take_turns(stream, other)) piece.after.push_back({other, other->newest});
  }
  stream->newest = piece.number;
  stream->pending.push_back(std::move(piece));
  if (order == Order::eager) advance({stream, stream->newest});
  return cudaSuccess;
}

bool has_run(Point point) {
  return point.stream == nullptr || point.stream->pending.empty() ||
         point.stream->pending.front().number > point.number;
}

void wait_on_host(Point point) {
  ++totals.host_waits;
  totals.newest_awaited = std::max(totals.newest_awaited, point.number);
  if (observer) observer({Activity::other, point.stream, true});
  if (order == Order::reversed) run_newest_first();
  if (is_behind_long_piece(point)) point.stream->long_piece = 0;
  run_until(point);
}

cudaError_t synchronize(cudaStream_t stream) {
  if (const auto error = resolve(stream)) return error;
  if (is_capturing(stream)) {
    return invalidate(*stream->frontier.capture, cudaErrorStreamCaptureUnsupported);
  }
  if (const auto error = refuse_during_capture()) return error;
  wait_on_host({stream, stream->newest});
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call([&] {
    *stream = registry().add(current_device(), (flags & cudaStreamNonBlocking) == 0);
    count_allocation();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call([&] {
    if (stream == nullptr || stream->destroyed) return cudaErrorInvalidResourceHandle;
    stream->destroyed = true;
    --totals.live;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] { return synchronize(stream); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call([&] {
    if (const auto error = resolve(stream)) return error;
    if (is_capturing(stream)) {
      return invalidate(*stream->frontier.capture, cudaErrorStreamCaptureUnsupported);
    }
    return query({stream, stream->newest});
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call([&] {
    for (cudaStream_t stream : streams()) {
      if (stream->device == current_device() && is_capturing(stream)) {
        return invalidate(*stream->frontier.capture, cudaErrorStreamCaptureUnsupported);
      }
    }
    // A copy, since other threads may make streams while this one waits.
    for (cudaStream_t stream : std::vector(streams())) {
      if (stream->device == current_device()) wait_on_host({stream, stream->newest});
    }
    return cudaSuccess;
  });
}

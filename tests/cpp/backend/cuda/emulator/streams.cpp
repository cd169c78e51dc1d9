#include "streams.h"

#include <algorithm>

#include "call.h"

namespace emulator {
namespace {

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

void run_until(Point point) {
  while (!has_run(point)) {
    for (const Point& before : point.stream->pending.front().after) run_until(before);
    const Action action = std::move(point.stream->pending.front().action);
    point.stream->pending.pop_front();
    if (action) action();
  }
}

void run_newest_first() {
  std::vector<cudaStream_t> sorted = streams();
  std::ranges::sort(sorted, std::greater(), &CUstream_st::newest);
  for (cudaStream_t stream : sorted) run_until({stream, stream->newest});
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

cudaError_t enqueue(cudaStream_t stream, Activity activity, Action action, Point after) {
  if (const auto error = resolve(stream)) return error;
  if (observer) observer({activity, stream, false});
  if (const auto& capture = stream->frontier.capture) {
    if (capture->invalid) return cudaErrorStreamCaptureInvalidated;
    capture->nodes.push_back({stream->frontier.nodes, std::move(action)});
    stream->frontier.nodes = {capture->nodes.size() - 1};
    return cudaSuccess;
  }
  Piece piece{++totals.queued, {after}, std::move(action)};
  for (cudaStream_t other : streams()) {
    if (take_turns(stream, other)) piece.after.push_back({other, other->newest});
  }
  stream->newest = piece.number;
  stream->pending.push_back(std::move(piece));
  if (order == Order::eager) run_until({stream, stream->newest});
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

cudaError_t cudaDeviceSynchronize() {
  return call([&] {
    for (cudaStream_t stream : streams()) {
      if (stream->device == current_device() && is_capturing(stream)) {
        return invalidate(*stream->frontier.capture, cudaErrorStreamCaptureUnsupported);
      }
    }
    for (cudaStream_t stream : streams()) {
      if (stream->device == current_device()) wait_on_host({stream, stream->newest});
    }
    return cudaSuccess;
  });
}

// An event stands for the work that its stream held when it was last recorded.
#include "call.h"
#include "streams.h"

using namespace emulator;

struct CUevent_st {
  int device;
  bool timed;
  Point point{};
  Frontier frontier{};  ///< If it was last recorded in a capture.
};

namespace {

cudaError_t refuse_if_captured(cudaEvent_t event) {
  if (event == nullptr) return cudaErrorInvalidResourceHandle;
  if (!event->frontier.capture) return cudaSuccess;
  return invalidate(*event->frontier.capture, cudaErrorCapturedEvent);
}

cudaError_t wait_in_capture(cudaStream_t stream, const Frontier& awaited) {
  if (awaited.capture->ended) return cudaErrorInvalidValue;
  if (awaited.capture->invalid) return cudaErrorStreamCaptureInvalidated;
  Frontier& own = stream->frontier;
  if (own.capture && own.capture != awaited.capture) {
    return invalidate(*own.capture, cudaErrorStreamCaptureMerge);
  }
  own.capture = awaited.capture;
  own.nodes.insert(awaited.nodes.begin(), awaited.nodes.end());
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] {
    *event = new CUevent_st{current_device(), (flags & cudaEventDisableTiming) == 0};
    count_allocation();
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  // Taken first, so that a destruction that is made to fail does not look like a leak.
  const std::unique_ptr<CUevent_st> owned(event);
  return call([&] {
    if (event == nullptr) return cudaErrorInvalidResourceHandle;
    --totals.live;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    cudaStream_t resolved = stream;
    if (const auto error = resolve(resolved)) return error;
    if (event == nullptr || event->device != resolved->device) {
      return cudaErrorInvalidResourceHandle;
    }
    if (const auto error = enqueue(stream, Activity::other, {})) return error;
    event->point = {resolved, resolved->newest};
    event->frontier = resolved->frontier;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return call([&] {
    if (flags != 0) return cudaErrorInvalidValue;
    if (event == nullptr) return cudaErrorInvalidResourceHandle;
    if (event->frontier.capture) {
      if (stream == nullptr) {
        return invalidate(*event->frontier.capture, cudaErrorStreamCaptureImplicit);
      }
      return wait_in_capture(stream, event->frontier);
    }
    if (is_capturing(stream) && event->point.stream != nullptr) {
      return invalidate(*stream->frontier.capture, cudaErrorStreamCaptureIsolation);
    }
    return enqueue(stream, Activity::other, {}, event->point);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    if (const auto error = refuse_if_captured(event)) return error;
    if (const auto error = refuse_during_capture()) return error;
    wait_on_host(event->point);
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] {
    if (const auto error = refuse_if_captured(event)) return error;
    return query(event->point);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    for (cudaEvent_t event : {start, end}) {
      if (const auto error = refuse_if_captured(event)) return error;
      if (!event->timed || event->point.stream == nullptr) return cudaErrorInvalidResourceHandle;
    }
    if (start->device != end->device) return cudaErrorInvalidResourceHandle;
    if (!has_run(start->point) || !has_run(end->point)) return cudaErrorNotReady;
    // Each piece of work takes a microsecond.
    *milliseconds = 1e-3F * static_cast<float>(end->point.number - start->point.number);
    return cudaSuccess;
  });
}

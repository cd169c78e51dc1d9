// Stream capture, its rules, and the graphs that it makes.
#include <algorithm>

#include "call.h"
#include "streams.h"

struct CUgraph_st {
  std::vector<emulator::Attempt> attempts;  ///< In an order that the dependencies allow.
};

struct CUgraphExec_st : CUgraph_st {};

namespace emulator {
namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

/// Adds a node and all before it to `graph`. Of two independent branches, the newer goes first.
void schedule(const std::vector<Node>& nodes, const std::set<std::size_t>& wanted,
              std::vector<bool>& done, CUgraph_st& graph) {
  for (auto node = wanted.rbegin(); node != wanted.rend(); ++node) {
    if (done[*node]) continue;
    done[*node] = true;
    schedule(nodes, nodes[*node].after, done, graph);
    graph.attempts.push_back(nodes[*node].attempt);
  }
}

cudaError_t end_capture(cudaStream_t origin, cudaGraph_t* result) {
  *result = nullptr;
  if (!is_capturing(origin)) return cudaErrorIllegalState;
  const Frontier last = origin->frontier;
  Capture& capture = *last.capture;
  if (capture.origin != origin) return invalidate(capture, cudaErrorStreamCaptureUnmatched);
  for (cudaStream_t stream : streams()) {
    if (stream->frontier.capture == last.capture) stream->frontier = {};
  }
  capture.ended = true;
  if (capture.invalid) return cudaErrorStreamCaptureInvalidated;
  CUgraph_st graph;
  std::vector<bool> done(capture.nodes.size());
  schedule(capture.nodes, last.nodes, done, graph);
  if (std::count(done.begin(), done.end(), false) != 0) return cudaErrorStreamCaptureUnjoined;
  *result = new CUgraph_st(std::move(graph));
  return cudaSuccess;
}

}  // namespace

bool is_capturing(cudaStream_t stream) { return stream != nullptr && stream->frontier.capture; }

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  capture.invalid = true;
  return error;
}

cudaError_t refuse_during_capture() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (cudaStream_t stream : streams()) {
    if (!is_capturing(stream)) continue;
    Capture& capture = *stream->frontier.capture;
    const bool forbids = capture.thread == std::this_thread::get_id()
                             ? capture.mode != cudaStreamCaptureModeRelaxed
                             : capture.mode == cudaStreamCaptureModeGlobal &&
                                   thread_mode == cudaStreamCaptureModeGlobal;
    if (forbids) return invalidate(capture, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call([&] {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call([&] {
    // Unlike any other use of the default stream, asking does not spoil a capture.
    for (cudaStream_t other : streams()) {
      if (stream == nullptr && other->blocking && other->device == current_device() &&
          is_capturing(other)) {
        return cudaErrorStreamCaptureImplicit;
      }
    }
    if (const auto error = resolve(stream)) return error;
    *status = !is_capturing(stream)               ? cudaStreamCaptureStatusNone
              : stream->frontier.capture->invalid ? cudaStreamCaptureStatusInvalidated
                                                  : cudaStreamCaptureStatusActive;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call([&] {
    if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
    if (is_capturing(stream)) return cudaErrorIllegalState;
    stream->frontier.capture =
        std::make_shared<Capture>(Capture{stream, mode, std::this_thread::get_id(), totals.calls});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call([&] { return end_capture(stream, graph); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  return call([&] {
    if (graph == nullptr) return cudaErrorInvalidValue;
    *runnable = new CUgraphExec_st{*graph};
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return call([&] {
    if (runnable == nullptr) return cudaErrorInvalidValue;
    return enqueue_attempt(stream, Activity::other,
                           [all = runnable->attempts, done = std::size_t{0}]() mutable {
                             while (done < all.size() && all[done]()) ++done;
                             return done == all.size();
                           });
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] {
    delete graph;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  return call([&] {
    delete runnable;
    return cudaSuccess;
  });
}

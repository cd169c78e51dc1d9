#include "support/cuda.h"

#include <algorithm>
#include <cstdio>
#include <stdexcept>

namespace halfstep::test {
namespace {

std::shared_ptr<void> allocate_on_device(std::size_t bytes) {
  void* memory = nullptr;
  must(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)));
  must(cudaMemsetAsync(memory, 0, bytes));
  must(cudaDeviceSynchronize());
  return {memory, [](void* p) {
            EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
            EXPECT_EQ(cudaFree(p), cudaSuccess);
          }};
}

template <cudaMemcpyKind kKind>
void copy(void* to, const void* from, std::size_t bytes) {
  must(cudaDeviceSynchronize());
  must(cudaMemcpy(to, from, bytes, kKind));
  must(cudaDeviceSynchronize());
}

}  // namespace

const Memory kDeviceMemory{allocate_on_device, copy<cudaMemcpyHostToDevice>,
                           copy<cudaMemcpyDeviceToHost>};

void must(cudaError_t result) {
  if (result != cudaSuccess) throw std::logic_error(cudaGetErrorName(result));
}

int cuda_devices() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

Target cuda_target(bool offload, int device) {
  return {.name = offload ? "cuda_offload" : "cuda",
          .device = {DeviceType::cuda, device},
          .memory = kDeviceMemory,
          .tweak =
              [offload](Options& options) {
                if (offload && !options.offload) options.offload.emplace();
              },
          .lag = offload ? 0 : 2};
}

std::vector<Target> cuda_targets() {
  if (cuda_devices() > 0) return {cuda_target(false), cuda_target(true)};
  std::puts("There is no CUDA device, so the tests on one are skipped.");
  return {};
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

Event make_event() {
  cudaEvent_t event = nullptr;
  must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return {event, cudaEventDestroy};
}

Graph capture(cudaStream_t stream, const std::function<void()>& body) {
  must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  cudaGraph_t graph = nullptr;
  try {
    body();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) must(cudaGraphDestroy(graph));
    throw;
  }
  must(cudaStreamEndCapture(stream, &graph));
  cudaGraphExec_t runnable = nullptr;
  must(cudaGraphInstantiate(&runnable, graph, 0));
  must(cudaGraphDestroy(graph));
  return {runnable, cudaGraphExecDestroy};
}

}  // namespace halfstep::test

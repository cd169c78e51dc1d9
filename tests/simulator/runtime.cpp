// The C symbols of CUDA's runtime and driver that PyTorch calls, forwarded to the emulator. Its own
// functions have the same names but C++ linkage, so each export gets its symbol by a label.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "call.h"
#include "regions.h"
#include "streams.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EXPORT(name, ...)                                  \
  cudaError_t exported_##name(__VA_ARGS__) __asm__(#name); \
  cudaError_t exported_##name(__VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

namespace {

using Size = std::size_t;
using Stream = cudaStream_t;
using Event = cudaEvent_t;

constexpr int kVersion = 13'090;

template <class T>
cudaError_t give(T* place, T value) {
  *place = value;
  return cudaSuccess;
}

/// Each process has devices of its own. CUDA_VISIBLE_DEVICES can make them fewer.
int visible_devices() {
  int most = 0;
  cudaGetDeviceCount(&most);
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) return most;
  const std::string_view text = listed;
  return text.empty() ? 0 : std::min(most, static_cast<int>(std::ranges::count(text, ',')) + 1);
}

}  // namespace

EXPORT(cudaGetDeviceCount, int* count) { return give(count, visible_devices()); }
// It takes no lock, since a captured operator asks while its replay holds that.
EXPORT(cudaGetDevice, int* device) { return give(device, emulator::current_device()); }
EXPORT(cudaSetDevice, int device) {
  return device < visible_devices() ? cudaSetDevice(device) : cudaErrorInvalidDevice;
}
EXPORT(cudaDriverGetVersion, int* version) { return give(version, kVersion); }
EXPORT(cudaDeviceGetAttribute, int* value, cudaDeviceAttr attribute, int device) {
  return attribute == cudaDevAttrMultiProcessorCount
             ? cudaDeviceGetAttribute(value, attribute, device)
             : give(value, 0);
}
EXPORT(cudaDeviceGetPCIBusId, char* text, int room, int device) {
  std::snprintf(text, room, "0000:%02d:00.0", device);
  return cudaSuccess;
}
EXPORT(cudaDeviceSynchronize) { return cudaDeviceSynchronize(); }
EXPORT(cudaGetLastError) { return cudaGetLastError(); }
EXPORT(cudaPeekAtLastError) { return emulator::remember(cudaGetLastError()); }

// Unlike the emulator, which promises no more than CUDA's manual, PyTorch counts on these waiting.
EXPORT(cudaFree, void* memory) {
  if (memory != nullptr) cudaDeviceSynchronize();
  return cudaFree(memory);
}
EXPORT(cudaFreeHost, void* memory) {
  cudaDeviceSynchronize();
  return cudaFreeHost(memory);
}
EXPORT(cudaMemcpyAsync, void* to, const void* from, Size bytes, cudaMemcpyKind kind,
       Stream stream) {
  if (const auto error = cudaMemcpyAsync(to, from, bytes, kind, stream)) return error;
  const bool pageable = bytes > 0 && [&] {
    const emulator::Entry entry;
    return emulator::owner_of(to) < -1;
  }();
  return pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

EXPORT(cudaMalloc, void** memory, Size bytes) { return cudaMalloc(memory, bytes); }
EXPORT(cudaHostAlloc, void** memory, Size bytes, unsigned flags) {
  return cudaHostAlloc(memory, bytes, flags);
}
EXPORT(cudaMallocHost, void** memory, Size bytes) { return cudaHostAlloc(memory, bytes, 0); }
EXPORT(cudaHostRegister, void* memory, Size bytes, unsigned flags) {
  return cudaHostRegister(memory, bytes, flags);
}
EXPORT(cudaHostUnregister, void* memory) { return cudaHostUnregister(memory); }
EXPORT(cudaMemcpy, void* to, const void* from, Size bytes, cudaMemcpyKind kind) {
  return cudaMemcpy(to, from, bytes, kind);
}
EXPORT(cudaMemsetAsync, void* to, int value, Size bytes, Stream stream) {
  return cudaMemsetAsync(to, value, bytes, stream);
}

EXPORT(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) {
  *least = 0;
  return give(greatest, -3);
}
EXPORT(cudaStreamGetPriority, Stream, int* priority) { return give(priority, 0); }
EXPORT(cudaStreamCreateWithFlags, Stream* stream, unsigned flags) {
  return cudaStreamCreateWithFlags(stream, flags);
}
EXPORT(cudaStreamCreateWithPriority, Stream* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
EXPORT(cudaStreamDestroy, Stream stream) { return cudaStreamDestroy(stream); }
EXPORT(cudaStreamSynchronize, Stream stream) { return cudaStreamSynchronize(stream); }
EXPORT(cudaStreamQuery, Stream stream) { return cudaStreamQuery(stream); }
EXPORT(cudaStreamWaitEvent, Stream stream, Event event, unsigned flags) {
  return cudaStreamWaitEvent(stream, event, flags);
}

EXPORT(cudaEventCreate, Event* event) { return cudaEventCreateWithFlags(event, 0); }
EXPORT(cudaEventCreateWithFlags, Event* event, unsigned flags) {
  return cudaEventCreateWithFlags(event, flags);
}
EXPORT(cudaEventDestroy, Event event) { return cudaEventDestroy(event); }
EXPORT(cudaEventRecord, Event event, Stream stream) { return cudaEventRecord(event, stream); }
EXPORT(cudaEventRecordWithFlags, Event event, Stream stream, unsigned) {
  return cudaEventRecord(event, stream);
}
EXPORT(cudaEventQuery, Event event) { return cudaEventQuery(event); }
EXPORT(cudaEventSynchronize, Event event) { return cudaEventSynchronize(event); }
EXPORT(cudaEventElapsedTime, float* milliseconds, Event start, Event end) {
  return cudaEventElapsedTime(milliseconds, start, end);
}

EXPORT(cudaThreadExchangeStreamCaptureMode, cudaStreamCaptureMode* mode) {
  return cudaThreadExchangeStreamCaptureMode(mode);
}
EXPORT(cudaStreamIsCapturing, Stream stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}
EXPORT(cudaStreamGetCaptureInfo, Stream stream, cudaStreamCaptureStatus* status,
       unsigned long long* id, void*, void*, void*, void*) {
  if (const auto error = cudaStreamIsCapturing(stream, status)) return error;
  if (id == nullptr || *status == cudaStreamCaptureStatusNone) return cudaSuccess;
  const emulator::Entry entry;
  return give<unsigned long long>(id, stream->frontier.capture->id);
}
EXPORT(cudaStreamBeginCapture, Stream stream, cudaStreamCaptureMode mode) {
  return cudaStreamBeginCapture(stream, mode);
}
EXPORT(cudaStreamEndCapture, Stream stream, cudaGraph_t* graph) {
  return cudaStreamEndCapture(stream, graph);
}
// PyTorch asks only to warn of an empty graph.
EXPORT(cudaGraphGetNodes, cudaGraph_t, void*, Size* count) { return give<Size>(count, 1); }
EXPORT(cudaGraphInstantiateWithFlags, cudaGraphExec_t* runnable, cudaGraph_t graph,
       unsigned long long flags) {
  return cudaGraphInstantiate(runnable, graph, flags);
}
EXPORT(cudaGraphLaunch, cudaGraphExec_t runnable, Stream stream) {
  return cudaGraphLaunch(runnable, stream);
}
EXPORT(cudaGraphDestroy, cudaGraph_t graph) { return cudaGraphDestroy(graph); }
EXPORT(cudaGraphExecDestroy, cudaGraphExec_t runnable) { return cudaGraphExecDestroy(runnable); }

// An operator that was not moved to the host must not pass for done.
EXPORT(cudaLaunchKernel) { return emulator::remember(cudaErrorNoKernelImageForDevice); }
EXPORT(cudaLaunchKernelExC) { return emulator::remember(cudaErrorNoKernelImageForDevice); }

// The driver. The real runtime, which is loaded too, finds no device and stays out of the way.
EXPORT(cuInit, unsigned) { return cudaErrorNoDevice; }
EXPORT(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, 1);
}
EXPORT(cuCtxGetCurrent, const void** context) { return give<const void*>(context, &kVersion); }

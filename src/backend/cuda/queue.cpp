#include "backend/cuda/queue.h"

#include <cstdint>
#include <utility>

#include "core/text.h"

namespace halfstep::cuda {

Queue::Queue(Device device, Allocator allocator)
    : device_(device), allocator_(std::move(allocator)) {
  HALFSTEP_CUDA(
      cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device.index));
}

bool Queue::capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  HALFSTEP_CUDA(cudaStreamIsCapturing(stream_, &status));
  return status != cudaStreamCaptureStatusNone;
}

void Queue::refuse_capture(const char* what) const {
  require<StepError>(!capturing(), what, " cannot be captured in a CUDA graph. Take an ordinary ",
                     "step first, and capture only backward and step.");
}

cudaStream_t Queue::stream() {
  // A graph cannot depend on work outside it. Its order is that of the replays. Equal handles need
  // not be one stream, so always wait; on the same one that costs nothing.
  if (!capturing()) marked_.wait_on(stream_);
  return stream_;
}

void Queue::mark() {
  if (capturing()) return;
  // Recorded now, since the caller may destroy this stream before naming the next.
  marked_.record(stream_);
}

std::shared_ptr<void> Queue::allocate(std::size_t bytes) {
  // During a capture, torch hands out memory that earlier parts of the graph write to.
  if (!allocator_ || capturing()) return allocate_device(bytes);
  auto memory = allocator_(bytes > 0 ? bytes : 1, device_);
  require<Error>(memory && reinterpret_cast<std::uintptr_t>(memory.get()) % 64 == 0,
                 "The allocator gave no memory, or none aligned to 64, for ", bytes, " bytes.");
  return memory;
}

void Queue::upload(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const bool aside = capturing();
  if (aside) marked_.wait_on(aside_.get());
  cudaStream_t on = aside ? aside_.get() : stream();
  HALFSTEP_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, on));
  HALFSTEP_CUDA(cudaStreamSynchronize(on));
}

void Queue::download(void* to, const void* from, std::size_t bytes) {
  refuse_capture("Reading or changing the optimizer's counters or loss scale");
  HALFSTEP_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream()));
  HALFSTEP_CUDA(cudaStreamSynchronize(stream_));
}

}  // namespace halfstep::cuda

// Contiguous elements travel by DMA, which takes no multiprocessor from the model's kernels. For
// strided ones a kernel reaches into the buffer. Neither needs memory on the GPU.
#include "backend/pinned_buffer.h"

#include <utility>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/queue.h"
#include "core/cursor.h"

namespace halfstep::cuda {
namespace {

class GpuPinnedBuffer final : public PinnedBuffer {
 public:
  /// Call within a DeviceScope. The ops get no allocator, since torch's would need Python's lock.
  GpuPinnedBuffer(Device device, std::size_t bytes)
      : device_(device.index),
        ops_(make_gpu_ops(device, {})),
        memory_(ops_->allocate_mapped(bytes)) {
    ops_->set_stream(stream_.get());
  }
  ~GpuPinnedBuffer() override {
    try {
      GpuPinnedBuffer::wait_on_host();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that failed runs nothing more.
    }
  }
  GpuPinnedBuffer(const GpuPinnedBuffer&) = delete;
  GpuPinnedBuffer& operator=(const GpuPinnedBuffer&) = delete;

  [[nodiscard]] void* data() const override { return memory_.host.get(); }

  void wait_on(const Marker& marker) override {
    const DeviceScope scope(device_);
    static_cast<const Event*>(marker.get())->wait_on(stream_.get());
  }

  void download(const Transfer& transfer, std::span<const StridedLayout> layouts) override {
    if (transfer.tensor.strided == kContiguous) return copy(transfer, cudaMemcpyDeviceToHost);
    ops_->pack(list_of(transfer, layouts), at_offset<char>(memory_.on_device, transfer.offset),
               nullptr);
  }

  void upload(const Transfer& transfer, std::span<const StridedLayout> layouts) override {
    if (transfer.tensor.strided == kContiguous) return copy(transfer, cudaMemcpyHostToDevice);
    ops_->unpack(list_of(transfer, layouts), at_offset<char>(memory_.on_device, transfer.offset));
  }

  void wait_on_host() override {
    const DeviceScope scope(device_);
    HALFSTEP_CUDA(cudaStreamSynchronize(stream_.get()));
  }

 private:
  const ChunkList& list_of(const Transfer& transfer, std::span<const StridedLayout> layouts) {
    Operand tensor = transfer.tensor;
    list_.layouts.assign(1, layouts[std::exchange(tensor.strided, 0)]);
    list_.chunks.clear();
    add_chunks(list_.chunks, {tensor, transfer.range.begin, transfer.range.size(), 0});
    return list_;
  }

  void copy(const Transfer& transfer, cudaMemcpyKind kind) {
    const DeviceScope scope(device_);
    const std::size_t size = size_of(transfer.tensor.dtype);
    char* there = at_offset<char>(transfer.tensor.data, transfer.range.begin * size);
    char* here = at_offset<char>(data(), transfer.offset);
    const bool is_down = kind == cudaMemcpyDeviceToHost;
    HALFSTEP_CUDA(cudaMemcpyAsync(is_down ? here : there, is_down ? there : here,
                                  transfer.range.size() * size, kind, stream_.get()));
  }

  int device_;
  Stream stream_;
  std::unique_ptr<DeviceOps> ops_;
  MappedMemory memory_;
  ChunkList list_;
};

}  // namespace

std::unique_ptr<PinnedBuffer> make_pinned_buffer(Device device, std::size_t bytes) {
  const DeviceScope scope(device.index);
  return std::make_unique<GpuPinnedBuffer>(device, bytes);
}

}  // namespace halfstep::cuda

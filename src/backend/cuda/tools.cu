// The tools on a GPU. They are rare or bound by the network, so the kernels are plain.
#include "backend/cuda/device.cuh"
#include "backend/cuda/gpu_tools.h"
#include "backend/cuda/queue.h"
#include "core/cursor.h"
#include "math/elementwise.h"

namespace halfstep::cuda {
namespace {

enum class Job { pack, unpack, scale, fingerprint };

struct JobArgs {
  Job job;
  const Piece* pieces;
  const Walk* walks;
  void* packed;
  double factor;
  u64* sum;
};

__global__ void __launch_bounds__(kThreads, 2) piece_kernel(const JobArgs args) {
  const Piece piece = args.pieces[blockIdx.x];
  Counter sum = 0;
  math::with_element(piece.tensor.dtype, [&]<class T>(T) {
    T* packed = static_cast<T*>(args.packed);
    if (!piece.tensor.present) {
      for (i64 i = threadIdx.x; i < piece.count; i += kThreads) packed[piece.place + i] = T{};
      return;
    }
    const Elements<T> elements(piece.tensor, args.walks, piece.first);
    for (i64 i = threadIdx.x; i < piece.count; i += kThreads) {
      T* element = elements.at(i);
      const i64 place = piece.place + i;
      if (args.job == Job::pack) packed[place] = *element;
      if (args.job == Job::unpack) *element = packed[place];
      if (args.job == Job::scale) math::scale_element(element, args.factor);
      if (args.job == Job::fingerprint) {
        sum += math::fingerprint_term(*element, static_cast<u32>(place), math::seed_of(place));
      }
    }
  });
  if (args.job == Job::fingerprint) add_from_warp(args.sum, sum);
}

__global__ void __launch_bounds__(kThreads)
    mean_kernel(const void* parts, int ranks, i64 count, DType dtype, void* out) {
  const i64 i = i64{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= count) return;
  math::with_element(dtype, [&]<class T>(T) {
    math::mean_of<1>(static_cast<const T*>(parts) + i, count, ranks, static_cast<T*>(out) + i);
  });
}

class GpuTools final : public Tools {
 public:
  GpuTools(Device device, const Allocator& allocator) : queue_(device, allocator) {}

  void set_stream(void* stream) override {
    queue_.set_stream(static_cast<cudaStream_t>(stream_ = stream));
  }
  [[nodiscard]] void* stream() const override { return stream_; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const auto scope = enter();
    return queue_.allocate(bytes);
  }
  void upload(void* to, const void* from, std::size_t bytes) override {
    const auto scope = enter();
    queue_.upload(to, from, bytes);
  }
  void download(void* to, const void* from, std::size_t bytes) override {
    const auto scope = enter();
    queue_.download(to, from, bytes);
  }

  void pack(const PieceList& list, void* packed) override { run(list, Job::pack, packed, 0); }
  void unpack(const PieceList& list, const void* packed) override {
    run(list, Job::unpack, const_cast<void*>(packed), 0);
  }
  void scale(const PieceList& list, double factor) override {
    run(list, Job::scale, nullptr, factor);
  }
  u64 fingerprint(const PieceList& list) override {
    return run(list, Job::fingerprint, nullptr, 0);
  }

  void mean(const void* parts, int ranks, i64 count, DType dtype, void* out,
            int /*threads*/) override {
    const auto scope = enter();
    launch(mean_kernel, divide_up(count, kThreads), queue_.stream(), parts, ranks, count, dtype,
           out);
  }

 private:
  [[nodiscard]] DeviceScope enter() const {
    {
      const auto scope = queue_.enter();
      queue_.refuse_capture("Work that waits for the host, such as averaging gradients,");
    }
    return queue_.enter();
  }

  u64 run(const PieceList& list, Job job, void* packed, double factor) {
    if (list.pieces.empty()) return 0;
    const auto scope = enter();
    Cursor cursor;
    cursor.take(sizeof(u64));
    const std::size_t pieces = cursor.take(list.pieces.size() * sizeof(Piece));
    const std::size_t walks = cursor.take(list.walks.size() * sizeof(Walk));
    std::vector<char> image(cursor.end());
    std::copy(list.pieces.begin(), list.pieces.end(), at_offset<Piece>(image.data(), pieces));
    std::copy(list.walks.begin(), list.walks.end(), at_offset<Walk>(image.data(), walks));
    if (image.size() > table_bytes_) {
      table_ = queue_.allocate(image.size());
      table_bytes_ = image.size();
    }
    void* table = table_.get();
    queue_.upload(table, image.data(), image.size());
    launch(piece_kernel, static_cast<i64>(list.pieces.size()), queue_.stream(),
           JobArgs{job, at_offset<Piece>(table, pieces), at_offset<Walk>(table, walks), packed,
                   factor, static_cast<u64*>(table)});
    u64 sum = 0;
    queue_.download(&sum, table, sizeof sum);
    return sum;
  }

  Queue queue_;
  void* stream_ = nullptr;
  std::shared_ptr<void> table_;
  std::size_t table_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Tools> make_gpu_tools(Device device, const Allocator& allocator) {
  const DeviceScope scope(device.index);
  return std::make_unique<GpuTools>(device, allocator);
}

}  // namespace halfstep::cuda

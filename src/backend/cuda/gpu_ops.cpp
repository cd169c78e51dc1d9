// DeviceOps on a GPU: the tables that the kernels of jobs.cu read, and the order of the calls.
#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/jobs.h"
#include "backend/cuda/queue.h"
#include "core/cursor.h"

namespace halfstep::cuda {
namespace {

class GpuOps final : public DeviceOps {
 public:
  GpuOps(Device device, const Allocator& allocator) : queue_(device, allocator) {}
  // A pinned Note must outlive the copy that uses it.
  ~GpuOps() override {
    try {
      GpuOps::finish();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that failed runs nothing more.
    }
  }
  GpuOps(const GpuOps&) = delete;
  GpuOps& operator=(const GpuOps&) = delete;

  void set_stream(void* stream) override { queue_.set_stream(stream_ = stream); }
  [[nodiscard]] void* stream() const override { return stream_; }
  void join() override {
    const auto scope = queue_.enter();
    queue_.stream();
    queue_.mark();
  }
  void finish() override {
    const auto scope = queue_.enter();
    queue_.wait_idle();
  }

  Marker mark() override {
    const auto scope = enter();
    auto event = std::make_shared<Event>();
    event->record(queue_.stream());
    return event;
  }
  bool capturing() override {
    const auto scope = queue_.enter();
    return queue_.capturing();
  }

  MappedMemory allocate_mapped(std::size_t bytes) override {
    const auto scope = queue_.enter();
    // A page can be pinned only once, and Linux would copy pinned pages for each DataLoader worker.
    const std::size_t pages = (bytes / cpu::kLargestPage + 1) * cpu::kLargestPage;
    MappedMemory memory{pin(cpu::allocate_unshared(pages, 0), pages), nullptr};
    HALFSTEP_CUDA(cudaHostGetDevicePointer(&memory.on_device, memory.host.get(), 0));
    return memory;
  }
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

  Later download_later(const void* from, std::size_t bytes) override {
    const auto scope = enter();
    const auto is_free = [bytes](const auto& note) {
      return note.use_count() == 1 && note->capacity >= bytes;
    };
    // Pinning may wait for the device, so pin enough at once for all the steps that can be queued.
    if (std::none_of(inbox_.begin(), inbox_.end(), is_free)) {
      const std::size_t room = larger<std::size_t>(bytes, 64);
      const std::size_t count = room <= 64 ? 64 : 4;
      const auto pinned = allocate_pinned(count * room);
      for (std::size_t i = 0; i < count; ++i) {
        inbox_.push_back(std::make_shared<Note>());
        inbox_.back()->pinned = {pinned, at_offset<char>(pinned.get(), i * room)};
        inbox_.back()->capacity = room;
      }
    }
    const auto note = *std::find_if(inbox_.begin(), inbox_.end(), is_free);
    cudaStream_t stream = queue_.stream();
    HALFSTEP_CUDA(cudaMemcpyAsync(note->pinned.get(), from, bytes, cudaMemcpyDeviceToHost, stream));
    note->read.record(stream);
    queue_.mark();
    return [note, bytes, device = queue_.device().index] {
      const DeviceScope again(device);
      note->read.wait_on_host();
      return std::string(static_cast<const char*>(note->pinned.get()), bytes);
    };
  }

  void clear(void* memory, std::size_t bytes) override {
    const auto scope = enter();
    HALFSTEP_CUDA(cudaMemsetAsync(memory, 0, bytes, queue_.stream()));
    queue_.mark();
  }

  void pack(const ChunkList& list, void* packed, math::Faults* faults) override {
    run(list, {.job = Job::pack, .packed = packed, .faults = faults});
  }
  void unpack(const ChunkList& list, const void* packed) override {
    run(list, {.job = Job::unpack, .packed = const_cast<void*>(packed)});
  }
  void copy(const ChunkList& list, math::Copy how, double factor) override {
    run(list, {.job = Job::copy, .factor = factor, .how = how});
  }
  u64 fingerprint(const ChunkList& list) override {
    u64 sum = 0;
    run(list, {.job = Job::fingerprint});
    if (!list.chunks.empty()) download(&sum, table_.get(), sizeof sum);
    return sum;
  }
  void fill_normal(const ChunkList& list, math::Normal normal) override {
    run(list, {.job = Job::normal, .normal = normal});
  }
  void wide_mean(const Parts& parts, const ChunkList& means) override {
    run(means, {.job = Job::wide_mean, .parts = parts});
  }

  void mean(const void* parts, int ranks, i64 count, DType dtype, void* out,
            int /*threads*/) override {
    const auto scope = enter();
    launch_mean(parts, ranks, count, dtype, out, queue_.stream());
    queue_.mark();
  }

 private:
  /// A table on the host, kept until the GPU has read it.
  struct Note {
    std::shared_ptr<void> pinned;
    std::size_t capacity = 0;
    Event read;
  };

  [[nodiscard]] DeviceScope enter() const {
    {
      const auto scope = queue_.enter();
      queue_.refuse_capture("Work that waits for the host, such as averaging gradients,");
    }
    return queue_.enter();
  }

  void run(const ChunkList& list, JobArgs args) {
    if (list.chunks.empty()) return;
    const auto scope = enter();
    Cursor cursor;
    cursor.take(sizeof(u64));
    const std::size_t chunks = cursor.take(list.chunks.size() * sizeof(TensorChunk));
    const std::size_t layouts = cursor.take(list.layouts.size() * sizeof(StridedLayout));
    const std::size_t sources = cursor.take(list.sources.size() * sizeof(Operand));
    const std::size_t bytes = cursor.end();
    // Allocating may wait for the device, so leave room to spare.
    const std::size_t room = larger<std::size_t>(2 * bytes, 32768);
    if (bytes > table_bytes_) {
      outgrown_.push_back(std::exchange(table_, queue_.allocate(room)));
      table_bytes_ = room;
    }
    Note& note = notes_[runs_++ % notes_.size()];
    note.read.wait_on_host();
    if (bytes > note.capacity) {
      note.pinned = allocate_pinned(room);
      note.capacity = room;
    }
    void* image = note.pinned.get();
    *static_cast<u64*>(image) = 0;
    std::copy(list.chunks.begin(), list.chunks.end(), at_offset<TensorChunk>(image, chunks));
    std::copy(list.layouts.begin(), list.layouts.end(), at_offset<StridedLayout>(image, layouts));
    std::copy(list.sources.begin(), list.sources.end(), at_offset<Operand>(image, sources));

    cudaStream_t stream = queue_.stream();
    HALFSTEP_CUDA(cudaMemcpyAsync(table_.get(), image, bytes, cudaMemcpyHostToDevice, stream));
    note.read.record(stream);
    args.chunks = at_offset<TensorChunk>(table_.get(), chunks);
    args.layouts = at_offset<StridedLayout>(table_.get(), layouts);
    args.sources = at_offset<Operand>(table_.get(), sources);
    args.sum = static_cast<u64*>(table_.get());
    launch_job(args, list.chunks, queue_.multiprocessors(), stream);
    queue_.mark();
  }

  Queue queue_;
  void* stream_ = nullptr;
  std::shared_ptr<void> table_;
  std::size_t table_bytes_ = 0;
  std::vector<std::shared_ptr<void>> outgrown_;  // A kernel may still read these tables.
  std::array<Note, 32> notes_;                   // The host may be this many calls ahead.
  std::size_t runs_ = 0;
  std::vector<std::shared_ptr<Note>> inbox_;
};

}  // namespace

std::unique_ptr<DeviceOps> make_gpu_ops(Device device, const Allocator& allocator) {
  const DeviceScope scope(device.index);
  return std::make_unique<GpuOps>(device, allocator);
}

}  // namespace halfstep::cuda

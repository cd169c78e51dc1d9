// The GPU measures and decides. The chunks then pass through the host in batches: while one is
// updated, the next comes down and the last goes up. Weights come down with the gradients, since
// they are half of a bfloat16 master, and since the user may have edited them.

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/threads.h"
#include "backend/cuda/gpu_backend.h"
#include "core/cursor.h"
#include "core/stopwatch.h"
#include "core/text.h"

namespace halfstep::cuda {
namespace {

/// Consecutive transfers that travel together. Their weights lie first, to go back in one copy.
struct Batch {
  std::size_t first = 0;
  std::size_t count = 0;
  std::size_t weight_bytes = 0;
  std::size_t bytes = 0;
};

/// A batch's memory on the device and on the host.
struct StagingBuffer {
  std::shared_ptr<void> device;
  std::shared_ptr<void> host;
  Event arrived;
  Event left;
};

class OffloadBackend final : public GpuBackend {
 public:
  OffloadBackend(Device device, const Allocator& allocator, std::size_t batch_bytes)
      : GpuBackend(device, allocator), batch_bytes_(batch_bytes) {}

  // The base class waits too, but only after these members are destroyed.
  ~OffloadBackend() override {
    try {
      release_work();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that failed runs nothing more.
    }
  }

  std::shared_ptr<void> allocate(std::size_t bytes, Paging /*paging*/, int threads) override {
    const auto scope = queue().enter();
    // A page can be pinned only once, and Linux would copy pinned pages for each DataLoader worker.
    const std::size_t pages = divide_up(static_cast<i64>(bytes), kPage) * kPage;
    return pin(cpu::allocate_unshared(pages, threads), pages);
  }

  [[nodiscard]] Device state_device() const override { return {}; }
  [[nodiscard]] int lag() const override { return 0; }

  [[nodiscard]] std::size_t buffer_bytes() const override {
    return GpuBackend::buffer_bytes() +
           2 * (stagings_.size() * staging_bytes_ + most_transfers_ * sizeof(Transfer));
  }

  Slots measure(const Work& work) override {
    require<StepError>(!capturing(), "A step with offload cannot be captured in a CUDA graph, ",
                       "since the host does its update.");
    const Slots slots = GpuBackend::measure(work);
    // Plan before the decision, so that running out of memory changes nothing.
    const auto scope = queue().enter();
    plan(work);
    return slots;
  }

  void update(const Work& work) override {
    GpuBackend::update(work);
    record_ = GpuBackend::record(0);
    if (record_.decision.verdict != math::Verdict::update) return;
    Stopwatch timer;
    const auto scope = queue().enter();
    run_batches(work);
    average_idle(work);
    record_.timings.update += timer.lap();
  }

  // In a pass the GPU reaches into the pinned state: that moves no more bytes than batches would.
  void end_passes() override {
    GpuBackend::end_passes();
    const StepRecord& passes = GpuBackend::record(0);  // It waits, since the host owns the state.
    for (std::size_t s = 0; s < passes.tensor_stats.size(); ++s) {
      record_.tensor_stats[s].weight_squares += passes.tensor_stats[s].weight_squares;
      record_.tensor_stats[s].update_squares += passes.tensor_stats[s].update_squares;
    }
    record_.timings.update = passes.timings.update;
  }

  const StepRecord& record(int /*age*/) override { return record_; }
  const void* tensor_stats() override { return record_.tensor_stats.data(); }

  // These two let the GPU reach into the pinned state, and wait, since the host owns it.

  std::shared_ptr<void> copy_master(const Segment& segment,
                                    std::span<const StridedLayout> layouts) override {
    const auto scope = queue().enter();
    auto copy = GpuBackend::copy_master(reachable(segment), layouts);
    queue().wait_idle();
    return copy;
  }

  void reset_master(const Segment& segment, std::span<const StridedLayout> layouts) override {
    if (segment.weight.dtype != DType::float16) return cpu::reset_master(segment, layouts);
    const auto scope = queue().enter();
    GpuBackend::reset_master(reachable(segment), layouts);
    queue().wait_idle();
  }

 private:
  static constexpr i64 kPage = 65536;  // The largest base page that Linux has.

  [[nodiscard]] Segment reachable(const Segment& given) const override {
    const auto map = []<class T>(T*& state) {
      void* mapped = state;
      if (state != nullptr) HALFSTEP_CUDA(cudaHostGetDevicePointer(&mapped, state, 0));
      state = static_cast<T*>(mapped);
    };
    Segment segment = given;
    map(segment.extra);
    map(segment.step);
    map(segment.average);
    std::ranges::for_each(segment.moments, map);
    std::ranges::for_each(segment.scales, map);
    return segment;
  }

  void plan(const Work& work) {
    transfers_.clear();
    batches_.clear();
    Cursor weights;
    Cursor gradients;
    const auto close_batch = [&] {
      const std::size_t first =
          batches_.empty() ? 0 : batches_.back().first + batches_.back().count;
      if (first == transfers_.size()) return;
      for (std::size_t t = first; t < transfers_.size(); ++t) {
        transfers_[t].gradient += static_cast<i64>(weights.end());
      }
      batches_.push_back(
          {first, transfers_.size() - first, weights.end(), weights.end() + gradients.end()});
      weights = gradients = {};
    };
    for (const Chunk& chunk : tables().chunks) {
      const Operand& gradient = work.gradients[chunk.segment];
      if (!gradient.present || work.segments[chunk.segment].deferred) continue;
      const DType dtype = work.segments[chunk.segment].weight.dtype;
      transfers_.push_back(
          {chunk, static_cast<i64>(weights.take(chunk.count * size_of(dtype))),
           static_cast<i64>(gradients.take(chunk.count * size_of(gradient.dtype)))});
      if (weights.end() + gradients.end() >= batch_bytes_) close_batch();
    }
    close_batch();
    make_room();
  }

  void make_room() {
    std::size_t bytes = 0;
    for (const Batch& batch : batches_) bytes = std::max(bytes, batch.bytes);
    if (bytes <= staging_bytes_ && transfers_.size() <= most_transfers_) return;
    queue().wait_idle();
    bytes = std::max(bytes, staging_bytes_);
    staging_bytes_ = most_transfers_ = 0;
    for (StagingBuffer& staging : stagings_) {
      staging.device = queue().allocate(bytes);
      staging.host = allocate_pinned(bytes);
    }
    const std::size_t count = tables().chunks.size();
    device_transfers_ = queue().allocate(count * sizeof(Transfer));
    pinned_transfers_ = allocate_pinned(count * sizeof(Transfer));
    staging_bytes_ = bytes;
    most_transfers_ = count;
  }

  // The host has seen the decision, so all earlier work on the caller's stream is over: the
  // gradients are there, and the last step's batches have left.
  void run_batches(const Work& work) {
    cpu::count_steps(work);
    if (batches_.empty()) return;
    std::ranges::copy(transfers_, static_cast<Transfer*>(pinned_transfers_.get()));
    HALFSTEP_CUDA(cudaMemcpyAsync(device_transfers_.get(), pinned_transfers_.get(),
                                  std::span(transfers_).size_bytes(), cudaMemcpyHostToDevice,
                                  down_.get()));
    download(0);
    for (std::size_t b = 0; b < batches_.size(); ++b) {
      if (b + 1 < batches_.size()) download(b + 1);
      staging_of(b).arrived.wait_on_host();
      update_on_host(work, b);
      upload(b);
    }
    staging_of(batches_.size() - 1).left.wait_on(queue().stream());
    queue().mark();
  }

  /// The weights that have no gradient do not pass through the host.
  void average_idle(const Work& work) {
    Pass pass;
    for (std::size_t s = 0; s < work.segments.size(); ++s) {
      if (work.segments[s].average != nullptr && !work.gradients[s].present)
        pass.segments.push_back(work.segments[s]);
    }
    if (pass.segments.empty()) return;
    pass.gradients.resize(pass.segments.size());
    pass.layouts.assign(work.layouts.begin(), work.layouts.end());
    run_pass(pass);
    queue().wait_idle();
  }

  StagingBuffer& staging_of(std::size_t batch) { return stagings_[batch % stagings_.size()]; }

  [[nodiscard]] const Transfer* on_device(const Batch& batch) const {
    return static_cast<const Transfer*>(device_transfers_.get()) + batch.first;
  }

  void download(std::size_t b) {
    const Batch& batch = batches_[b];
    StagingBuffer& staging = staging_of(b);
    staging.left.wait_on(down_.get());
    launch_pack(args(), on_device(batch), static_cast<i64>(batch.count), staging.device.get(),
                down_.get());
    HALFSTEP_CUDA(cudaMemcpyAsync(staging.host.get(), staging.device.get(), batch.bytes,
                                  cudaMemcpyDeviceToHost, down_.get()));
    staging.arrived.record(down_.get());
  }

  void update_on_host(const Work& work, std::size_t b) {
    const Batch& batch = batches_[b];
    const StepArgs result = last_result();
    void* staged = staging_of(b).host.get();
    const int workers = cpu::worker_count(work.threads, static_cast<i64>(batch.weight_bytes) / 2);
    cpu::parallel_for(static_cast<i64>(batch.count), workers, [&](i64 t, int) {
      const auto& [chunk, weight, gradient] = transfers_[batch.first + t];
      const Segment& segment = work.segments[chunk.segment];
      const cpu::ElementSpan run{at_offset<char>(staged, gradient), chunk.count,
                                 work.gradients[chunk.segment].dtype};
      const bool with_stats = work.stats == math::StatsDepth::weights;
      cpu::update_part(kernels_, segment, chunk.first, run, at_offset<char>(staged, weight),
                       result.resolved[segment.group], result.groups[segment.group],
                       with_stats ? &record_.tensor_stats[chunk.segment] : nullptr);
      if (segment.average == nullptr) return;
      cpu::average_part(kernels_, segment, chunk.first, chunk.count,
                        at_offset<char>(staged, weight), record_.decision.control.ema_rate);
    });
  }

  void upload(std::size_t b) {
    const Batch& batch = batches_[b];
    StagingBuffer& staging = staging_of(b);
    HALFSTEP_CUDA(cudaMemcpyAsync(staging.device.get(), staging.host.get(), batch.weight_bytes,
                                  cudaMemcpyHostToDevice, up_.get()));
    launch_unpack(args(), on_device(batch), static_cast<i64>(batch.count), staging.device.get(),
                  up_.get());
    staging.left.record(up_.get());
  }

  const cpu::Kernels& kernels_ = cpu::chosen_kernels();
  std::size_t batch_bytes_;
  Stream down_;
  Stream up_;
  std::array<StagingBuffer, 3> stagings_;
  std::size_t staging_bytes_ = 0;
  std::vector<Transfer> transfers_;
  std::vector<Batch> batches_;
  std::shared_ptr<void> device_transfers_;
  std::shared_ptr<void> pinned_transfers_;
  std::size_t most_transfers_ = 0;
  StepRecord record_;
};

}  // namespace

std::unique_ptr<Backend> make_offload_backend(Device device, const Allocator& allocator,
                                              std::size_t batch_bytes) {
  const DeviceScope scope(device.index);
  return std::make_unique<OffloadBackend>(device, allocator, batch_bytes);
}

}  // namespace halfstep::cuda

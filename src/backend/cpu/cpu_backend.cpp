#include "backend/cpu/cpu_backend.h"

#include "backend/cpu/host_memory.h"
#include "backend/cpu/passes.h"
#include "core/float_mode.h"
#include "core/stopwatch.h"

namespace halfstep::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Kernels& kernels) : passes_(kernels) {}

  std::shared_ptr<void> allocate(std::size_t bytes, Paging paging, int threads) override {
    return allocate_host(bytes, paging, threads);
  }

  [[nodiscard]] std::size_t buffer_bytes() const override {
    return passes_.buffer_bytes() + std::span(slots_).size_bytes() +
           std::span(merged_).size_bytes() + std::span(record_.faults).size_bytes();
  }

  math::Control control() override { return *control_; }
  void set_control(const math::Control& control) override { *control_ = control; }
  math::NormHistory history() override { return history_; }
  void set_history(const math::NormHistory& history) override { history_ = history; }
  Tensor loss_scale() override { return {{&control_->loss_scale, DType::float64}, control_}; }

  Slots measure(const Work& work) override {
    timer_.lap();
    const auto& settings = work.settings;
    const auto bytes = static_cast<std::size_t>(math::bytes_per_rank(settings));
    slots_.resize(bytes / sizeof(u64) * settings.ranks);
    merged_.resize(settings.groups);
    record_.groups.resize(settings.groups);
    record_.faults.reserve(work.segments.size());
    math::RankHeader& header = *math::header_of(slots_.data(), settings, settings.rank);
    header = work.header;
    {
      const DefaultFloatMode mode;
      math::complete(header, settings, *control_, history_);
    }
    passes_.measure(work, math::totals_of(slots_.data(), settings, settings.rank));
    record_.timings.measure = timer_.lap();
    return {.data = slots_.data(), .bytes_per_rank = bytes};
  }

  void decide(const Work& work) override {
    record_.timings.combine = timer_.lap();
    const DefaultFloatMode mode;
    for (i32 g = 0; g < work.settings.groups; ++g) {
      merged_[g] = math::merge_ranks(slots_.data(), work.settings, g);
    }
    record_.decision = math::decide(work.settings, slots_.data(), merged_.data(), *control_,
                                    history_, record_.groups.data());
    record_.timings.decide = timer_.lap();
  }

  void update(const Work& work) override {
    record_.faults.clear();
    const bool tensor_stats = math::wants_stats(work.stats, record_.decision.verdict);
    record_.tensor_stats.assign(tensor_stats ? work.segments.size() : 0, {});
    if (tensor_stats) passes_.stats(work, record_.tensor_stats.data());
    if (record_.decision.verdict == math::Verdict::update) {
      passes_.update(
          work, record_.groups,
          work.stats == math::StatsDepth::weights ? record_.tensor_stats.data() : nullptr);
    } else if (record_.decision.verdict == math::Verdict::non_finite) {
      passes_.count_faults(work, record_.groups, record_.faults);
    }
    record_.timings.update = timer_.lap();
  }

  const StepRecord& record(int /*age*/) override { return record_; }
  const void* tensor_stats() override { return record_.tensor_stats.data(); }

  std::shared_ptr<void> copy_master(const Segment& segment,
                                    std::span<const StridedLayout> layouts) override {
    auto copy = allocate_host(master_bytes(segment), Paging::on_write, 0);
    read_master(segment, layouts, copy.get());
    return copy;
  }

  void reset_master(const Segment& segment, std::span<const StridedLayout> layouts) override {
    cpu::reset_master(segment, layouts);
  }

 private:
  Passes passes_;
  std::shared_ptr<math::Control> control_ = std::make_shared<math::Control>();
  math::NormHistory history_;
  std::vector<u64> slots_;
  std::vector<math::Merged> merged_;
  StepRecord record_;
  Stopwatch timer_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Kernels& kernels) {
  return std::make_unique<CpuBackend>(kernels);
}

}  // namespace halfstep::cpu

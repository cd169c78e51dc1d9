#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "backend/cpu/prefetch.h"
#include "backend/cpu/staging.h"
#include "backend/cpu/threads.h"
#include "core/float_mode.h"
#include "core/stopwatch.h"
#include "math/master.h"

namespace halfstep::cpu {
namespace {

/// A run of gradient elements, and where it belongs.
struct Visited {
  ElementSpan run;
  const Segment& segment;
  std::size_t segment_index;
  std::size_t chunk_index;
  std::size_t group;
  i64 first;  // Counted from the segment's start.
  std::size_t thread;
};

UpdateArgs update_run(const Segment& segment, i64 first, const ElementSpan& gradient, void* weight,
                      const math::Settings& settings, const math::GroupDecision& group) {
  const DType dtype = segment.weight.dtype;
  const std::size_t moment_size = size_of(moment_dtype(dtype, segment.format));
  UpdateArgs run{.gradient = gradient,
                 .weight = weight,
                 .weight_dtype = dtype,
                 .extra = advanced(segment.extra, first, extra_size(dtype)),
                 .moments = {},
                 .settings = &settings,
                 .multiplier = group.multiplier,
                 .step = static_cast<i64>(*segment.step),
                 .formula = segment.formula,
                 .fetch_near = prefers_near_prefetch()};
  for (int k = 0; k < math::kMostMoments; ++k) {
    run.moments[k] = advanced(segment.moments[k], first, moment_size);
  }
  if (!segment.low_precision) return run;
  run.low_precision = true;
  run.format = segment.format;
  for (int k = 0; k < math::kMostMoments; ++k) {
    run.scales[k] = advanced(segment.scales[k], first / math::kGroup, sizeof(u16));
  }
  run.counter = math::counter_of(segment.key, run.step, (segment.begin + first) / math::kGroup);
  return run;
}

/// A kernel's own prefetch cannot know where the next tensor starts.
void prefetch_start(const Operand& operand, const Segment& segment) {
  if (!operand.present || operand.strided != kContiguous) return;
  const auto size = static_cast<i64>(size_of(operand.dtype));
  prefetch(static_cast<const char*>(operand.data), segment.begin * size,
           smaller(segment.count, kAheadElements) * size);
}

void add_shared(math::TensorStats& sum, const math::TensorStats& part) {
  for (const auto field : math::kStatsFields) {
    if (part.*field != 0)
      std::atomic_ref(sum.*field).fetch_add(part.*field, std::memory_order_relaxed);
  }
}

/// Updates a segment's elements from `first` on, whose gradient and weight are at hand. Adds the
/// masters and their change to `stats`, unless that is null. Threads may share `stats`.
void update_part(const Kernels& kernels, const Segment& segment, i64 first,
                 const ElementSpan& gradient, void* weight, const math::Settings& settings,
                 const math::GroupDecision& group, math::TensorStats* stats) {
  if (stats == nullptr) {
    return kernels.update(update_run(segment, first, gradient, weight, settings, group));
  }
  const DType dtype = segment.weight.dtype;
  const std::size_t extra = extra_size(dtype, segment.whole_master);
  math::TensorStats found{};
  alignas(64) double before[math::kBlock];
  alignas(64) double after[math::kBlock];
  for (i64 done = 0; done < gradient.count; done += math::kBlock) {
    const i64 count = smaller(math::kBlock, gradient.count - done);
    void* weights = advanced(weight, done, size_of(dtype));
    const auto read_masters = [&](void* to) {
      if (size_of(dtype) > 2) return void(std::memcpy(to, weights, count * size_of(dtype)));
      kernels.join({weights, count, dtype}, advanced(segment.extra, first + done, extra),
                   segment.whole_master, static_cast<float*>(to));
    };
    const ElementSpan part{
        advanced(const_cast<void*>(gradient.data), done, size_of(gradient.dtype)), count,
        gradient.dtype};
    read_masters(before);
    kernels.update(update_run(segment, first + done, part, weights, settings, group));
    read_masters(after);
    kernels.weight_stats({before, count, real_dtype(dtype)}, after, found);
  }
  add_shared(*stats, found);
}

/// Moves the averages of `count` elements from `first` on, whose weights are at hand.
void average_part(const Kernels& kernels, const Segment& segment, i64 first, i64 count,
                  const void* weight, double rate) {
  if (rate == 0) return;
  const DType dtype = segment.weight.dtype;
  kernels.average({weight, count, dtype},
                  advanced(segment.extra, first, extra_size(dtype, segment.whole_master)),
                  segment.whole_master,
                  advanced(segment.average, first, size_of(real_dtype(dtype))), rate);
}

template <class Visit>
void visit_runs(const Work& work, std::span<const Chunk> chunks, int workers, const Visit& visit,
                bool with_weights) {
  parallel_for(std::ssize(chunks), workers, [&](i64 index, int thread) {
    const Chunk& chunk = chunks[index];
    const Segment& segment = work.segments[chunk.segment];
    const Operand& gradient = work.gradients[chunk.segment];
    if (!gradient.present || (with_weights && segment.deferred)) return;
    if (const auto next = static_cast<std::size_t>(chunk.segment) + 1;
        chunk.first + chunk.count == segment.count && next < work.segments.size()) {
      prefetch_start(work.gradients[next], work.segments[next]);
      if (with_weights) prefetch_start(work.segments[next].weight, work.segments[next]);
    }
    const bool in_place = gradient.strided == kContiguous && segment.weight.strided == kContiguous;
    const i64 length = in_place ? kChunk : math::kBlock;
    const i64 end = chunk.first + chunk.count;
    for (i64 first = chunk.first; first < end; first += length) {
      const i64 count = std::min(length, end - first);
      const Staged staged(gradient, work.layouts, segment.begin + first, count);
      visit(Visited{{staged.data(), count, gradient.dtype},
                    segment,
                    static_cast<std::size_t>(chunk.segment),
                    static_cast<std::size_t>(index),
                    static_cast<std::size_t>(segment.group),
                    first,
                    static_cast<std::size_t>(thread)});
    }
  });
}

void update_visited(const Kernels& kernels, const Work& work, const Visited& piece,
                    const math::GroupDecision& group, double ema_rate, math::TensorStats* stats) {
  const Segment& segment = piece.segment;
  Staged weight(segment.weight, work.layouts, segment.begin + piece.first, piece.run.count);
  update_part(kernels, segment, piece.first, piece.run, weight.data(),
              work.group_settings[piece.group], group, stats);
  if (is_averaged(segment, work.gradients[piece.segment_index])) {
    average_part(kernels, segment, piece.first, piece.run.count, weight.data(), ema_rate);
  }
  weight.write_back();
}

/// The averages of weights that have no gradient go on toward them.
void average_idle(const Kernels& kernels, const Work& work, std::span<const Chunk> chunks,
                  int workers, double ema_rate) {
  if (ema_rate == 0) return;
  parallel_for(std::ssize(chunks), workers, [&](i64 index, int /*thread*/) {
    const Chunk& chunk = chunks[index];
    const Segment& segment = work.segments[chunk.segment];
    if (work.gradients[chunk.segment].present || segment.average == nullptr) return;
    const i64 end = chunk.first + chunk.count;
    for (i64 first = chunk.first; first < end; first += math::kBlock) {
      const i64 count = std::min(math::kBlock, end - first);
      const Staged weight(segment.weight, work.layouts, segment.begin + first, count);
      average_part(kernels, segment, first, count, weight.data(), ema_rate);
    }
  });
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Kernels& kernels) : kernels_(kernels) {}

  std::shared_ptr<void> allocate(std::size_t bytes, Paging paging, int threads) override {
    return allocate_host(bytes, paging, threads);
  }

  [[nodiscard]] std::size_t buffer_bytes() const override {
    return std::span(chunks_).size_bytes() + std::span(largest_).size_bytes() +
           std::span(partial_).size_bytes() + std::span(slots_).size_bytes() +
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
    measure_gradients(work, math::totals_of(slots_.data(), settings, settings.rank));
    record_.timings.measure = timer_.lap();
    return {.data = slots_.data(), .bytes_per_rank = bytes};
  }

  void decide(const Work& work) override {
    record_.timings.combine = timer_.lap();
    const DefaultFloatMode mode;
    record_.decision = math::decide(work.settings, slots_.data(), merged_.data(), *control_,
                                    history_, record_.groups.data());
    record_.timings.decide = timer_.lap();
  }

  void update(const Work& work) override {
    start_record(work);
    if (record_.decision.verdict == math::Verdict::update && !work.only_decides) {
      count_steps(work);
      update_weights(work, chunks_);
      average_idle(kernels_, work, chunks_, workers_, control_->ema_rate);
    }
    if (record_.decision.verdict == math::Verdict::non_finite) find_faults(work);
    record_.timings.update = timer_.lap();
  }

  bool begin_update(const Work& work) override {
    if (record_.decision.verdict != math::Verdict::update) return false;
    start_record(work);
    average_idle(kernels_, work, chunks_, workers_, control_->ema_rate);
    record_.timings.update = timer_.lap();
    return true;
  }

  void update_segments(const Work& work, std::span<const std::size_t> segments) override {
    chosen_.clear();
    for (const std::size_t s : segments) {
      if (!work.gradients[s].present) continue;
      math::count_step(*work.segments[s].step);
      const auto own = std::ranges::equal_range(chunks_, static_cast<i32>(s), {}, &Chunk::segment);
      chosen_.insert(chosen_.end(), own.begin(), own.end());
    }
    update_weights(work, chosen_);
  }

  void run_pass(const Pass& pass) override {
    cpu::run_pass(kernels_, pass, control_->ema_rate,
                  pass.stats.empty() ? nullptr : record_.tensor_stats.data(), workers_, chosen_);
  }
  void end_passes() override { record_.timings.update += timer_.lap(); }

  const StepRecord& record(int /*age*/) override { return record_; }
  const void* tensor_stats() override { return record_.tensor_stats.data(); }

  std::shared_ptr<void> copy_master(const Segment& segment,
                                    std::span<const StridedLayout> layouts) override {
    auto copy = allocate_host(master_bytes(segment), Paging::on_write, 0);
    read_master(segment, layouts, copy.get());
    return copy;
  }

  void start_average(const Segment& segment, std::span<const StridedLayout> layouts) override {
    read_master(segment, layouts, segment.average);
  }

  void reset_master(const Segment& segment, std::span<const StridedLayout> layouts) override {
    cpu::reset_master(segment, layouts);
  }

 private:
  struct alignas(64) ThreadTotals : math::Totals {};

  void plan(const Work& work) {
    if (revision_ != work.revision) {
      chunks_ = cut_into_chunks(work.segments);
      chosen_.reserve(work.measured.empty() ? 0 : chunks_.size());
      largest_.resize(chunks_.size());
      elements_ = 0;
      for (const auto& segment : work.segments) elements_ += segment.count;
      revision_ = work.revision;
    }
    workers_ = worker_count(work.threads, elements_);
  }

  void start_record(const Work& work) {
    plan(work);
    record_.faults.clear();
    const bool tensor_stats = math::wants_stats(work.stats, record_.decision.verdict);
    record_.tensor_stats.assign(tensor_stats ? work.segments.size() : 0, {});
    if (tensor_stats) take_gradient_stats(work);
  }

  template <class Visit>
  void for_each_run(const Work& work, const Visit& visit) {
    visit_runs(work, chunks_, workers_, visit, false);
  }

  /// Fills one Totals for each group.
  void measure_gradients(const Work& work, math::Totals* totals) {
    plan(work);
    const auto groups = static_cast<std::size_t>(work.settings.groups);
    const double p = work.settings.norm_type;
    const auto kind = math::kind_of_norm(p);
    partial_.assign(groups * static_cast<std::size_t>(workers_), {});
    std::fill(largest_.begin(), largest_.end(), 0);
    std::fill_n(totals, groups, math::Totals{});

    for_each_run(work, [&](const Visited& piece) {
      math::Totals& mine = partial_[piece.thread * groups + piece.group];
      const bool counted = piece.segment.counted;
      const math::Totals* known =
          work.measured.empty() ? nullptr : work.measured[piece.segment_index];
      if (known != nullptr && counted && piece.first == 0) math::add(mine.sum, known->sum);
      const u64 largest =
          known != nullptr
              ? known->largest
              : kernels_.measure(piece.run, counted ? kind : math::NormKind::infinity, mine.sum);
      if (counted) mine.largest = larger(mine.largest, largest);
      mine.largest_seen = larger(mine.largest_seen, largest);
      largest_[piece.chunk_index] = larger(largest_[piece.chunk_index], largest);
    });
    for (std::size_t i = 0; i < partial_.size(); ++i) {
      math::Totals& total = totals[i % groups];
      total.largest = larger(total.largest, partial_[i].largest);
      total.largest_seen = larger(total.largest_seen, partial_[i].largest_seen);
    }

    if (kind == math::NormKind::other) {
      for_each_run(work, [&](const Visited& piece) {
        const u64 largest = totals[piece.group].largest;
        if (!piece.segment.counted || !math::has_relative_powers(largest)) return;
        kernels_.add_powers(piece.run, bit_cast<double>(largest), p,
                            partial_[piece.thread * groups + piece.group].sum);
      });
    }
    for (std::size_t i = 0; i < partial_.size(); ++i) {
      math::add(totals[i % groups].sum, partial_[i].sum);
    }
  }

  void find_faults(const Work& work) {
    record_.faults.assign(work.segments.size(), {});
    for_each_run(work, [&](const Visited& piece) {
      const double limit = record_.groups[piece.group].limit;
      if (largest_[piece.chunk_index] <= math::magnitude_bits(limit)) return;
      const math::Faults found = kernels_.count_faults(piece.run, limit);
      math::Faults& total = record_.faults[piece.segment_index];
      __atomic_fetch_add(&total.nans, found.nans, __ATOMIC_RELAXED);
      __atomic_fetch_add(&total.infs, found.infs, __ATOMIC_RELAXED);
      __atomic_fetch_add(&total.too_large, found.too_large, __ATOMIC_RELAXED);
    });
  }

  void take_gradient_stats(const Work& work) {
    for_each_run(work, [&](const Visited& piece) {
      math::TensorStats found{};
      kernels_.gradient_stats(piece.run, found);
      add_shared(record_.tensor_stats[piece.segment_index], found);
    });
  }

  void update_weights(const Work& work, std::span<const Chunk> chunks) {
    const bool with_stats = work.stats == math::StatsDepth::weights;
    const auto update_piece = [&](const Visited& piece) {
      update_visited(kernels_, work, piece, record_.groups[piece.group], control_->ema_rate,
                     with_stats ? &record_.tensor_stats[piece.segment_index] : nullptr);
    };
    visit_runs(work, chunks, workers_, update_piece, true);
  }

  const Kernels& kernels_;
  u64 revision_ = 0;
  int workers_ = 1;
  i64 elements_ = 0;
  std::vector<Chunk> chunks_;
  std::vector<Chunk> chosen_;  // The chunks of `update_segments` or of a pass.
  std::vector<u64> largest_;   // Each chunk's maximum, so a skip rereads only faulty chunks.
  std::vector<ThreadTotals> partial_;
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

void count_steps(const Work& work) {
  for (std::size_t s = 0; s < work.segments.size(); ++s) {
    if (work.gradients[s].present) math::count_step(*work.segments[s].step);
  }
}

void run_pass(const Kernels& kernels, const Pass& pass, double ema_rate, math::TensorStats* stats,
              int workers, std::vector<Chunk>& chunks) {
  const Work work{.group_settings = pass.settings,
                  .segments = pass.segments,
                  .layouts = pass.layouts,
                  .gradients = pass.gradients};
  const auto update_piece = [&](const Visited& piece) {
    update_visited(kernels, work, piece, pass.groups[piece.group], ema_rate,
                   stats == nullptr ? nullptr : stats + pass.stats[piece.segment_index]);
  };
  chunks = cut_into_chunks(pass.segments, std::move(chunks));
  visit_runs(work, chunks, workers, update_piece, true);
  average_idle(kernels, work, chunks, workers, ema_rate);
}

void read_master(const Segment& segment, std::span<const StridedLayout> layouts, void* out) {
  const i64 blocks = divide_up(segment.count, math::kBlock);
  parallel_for(blocks, worker_count(0, segment.count), [&](i64 block, int) {
    const i64 first = block * math::kBlock;
    const i64 count = std::min(math::kBlock, segment.count - first);
    const Staged staged(segment.weight, layouts, segment.begin + first, count);
    math::with_master(
        segment.weight.dtype, segment.whole_master, [&]<class Weight, class M>(Weight, M) {
          for (i64 i = 0; i < count; ++i) {
            static_cast<typename M::Real*>(out)[first + i] = math::master_at<M>(
                static_cast<const Weight*>(staged.data()) + i, segment.extra, first + i);
          }
        });
  });
}

void reset_master(const Segment& segment, std::span<const StridedLayout> layouts) {
  if (keeps_whole(segment)) {
    Segment bare = segment;
    bare.extra = nullptr;
    read_master(bare, layouts, segment.extra);
  } else if (segment.extra != nullptr) {
    std::memset(segment.extra, 0, segment.count * extra_size(segment.weight.dtype));
  }
}

}  // namespace halfstep::cpu

#include <halfstep/ops.h>

#include <algorithm>

#include "comm/wire.h"
#include "core/float_mode.h"
#include "core/text.h"
#include "layout/part.h"
#include "step/device_context.h"
#include "step/options.h"

namespace halfstep {
namespace {

/// Throws if a target overlaps another tensor, which would be a data race. `sources` may be empty.
void check_apart(TensorList targets, TensorList sources) {
  std::vector<const TensorView*> tensors;
  for (const TensorView& target : targets) {
    require(!may_overlap_itself(target), "A tensor of shape ", target.shape,
            " is expanded, so it cannot be written.");
    tensors.push_back(&target);
  }
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] != targets[i]) tensors.push_back(&sources[i]);
  }
  require(!find_shared_memory(tensors, targets.size()),
          "Two of the tensors share memory, and one of them would be written.");
}

}  // namespace

struct RunningNorm::Sum {
  double norm_type;
  math::Merged merged;
};

RunningNorm::RunningNorm(double norm_type) : sum_(std::make_unique<Sum>(Sum{norm_type, {}})) {
  validate(Options{.norm_type = norm_type});
}
RunningNorm::RunningNorm(RunningNorm&&) noexcept = default;
RunningNorm& RunningNorm::operator=(RunningNorm&&) noexcept = default;
RunningNorm::~RunningNorm() = default;

double RunningNorm::value() const {
  const DefaultFloatMode mode;
  return math::norm_of(sum_->merged, sum_->norm_type);
}

struct Ops::Parts {
  DeviceContext device;
  int threads = 0;

  void check(TensorList tensors, const char* what) const {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const auto flaw = flaw_of(tensors[i]);
      require(flaw.empty(), what, i, " ", flaw, ".");
      require(tensors[i].device == device.device(), what, i, " is on ", tensors[i].device,
              ", not on ", device.device(), ".");
    }
  }

  /// Checks the tensors, and gives each a group of its own if `each`, else one for all.
  [[nodiscard]] DeviceContext::Sample sample_of(TensorList tensors, double norm_type,
                                                bool each) const {
    validate(Options{.norm_type = norm_type});
    check(tensors, "Tensor ");
    DeviceContext::Sample sample;
    for (const TensorView& tensor : tensors) {
      sample.add(operand_of(tensor, memory_order(tensor), "A tensor", sample.layouts),
                 {0, tensor.elements()}, each ? sample.segments.size() : 0);
    }
    return sample;
  }

  std::vector<math::Totals> measure(TensorList tensors, double norm_type) {
    return device.measure(sample_of(tensors, norm_type, false), norm_type, threads_for(threads));
  }
};

Ops::Ops(Device device, Allocator allocator)
    : parts_(std::make_unique<Parts>(Parts{{device, std::move(allocator)}})) {}
Ops::Ops(Ops&&) noexcept = default;
Ops& Ops::operator=(Ops&&) noexcept = default;
Ops::~Ops() = default;

void Ops::set_stream(void* stream) { parts_->device.set_stream(stream); }

void Ops::set_threads(int threads) {
  validate(StepOptions{.threads = threads});
  parts_->threads = threads;
}

double Ops::total_norm(TensorList tensors, double norm_type) {
  RunningNorm norm(norm_type);
  add_to(norm, tensors);
  return norm.value();
}

std::vector<double> Ops::norms(TensorList tensors, double norm_type) {
  const auto sample = parts_->sample_of(tensors, norm_type, true);
  return parts_->device.norms(sample, norm_type, threads_for(parts_->threads));
}

void Ops::add_to(RunningNorm& norm, TensorList tensors) {
  const DefaultFloatMode mode;
  auto& [norm_type, merged] = *norm.sum_;
  for (const math::Totals& totals : parts_->measure(tensors, norm_type)) {
    math::merge(merged, totals, norm_type);
  }
}

bool Ops::has_non_finite(TensorList tensors) {
  const auto totals = parts_->measure(tensors, math::kInfinity);
  return !totals.empty() && totals[0].largest_seen >= math::magnitude_bits(math::kInfinity);
}

void Ops::scale(TensorList tensors, double factor) {
  parts_->check(tensors, "Tensor ");
  std::vector<TensorView> distinct(tensors.begin(), tensors.end());
  // An empty tensor may share another's address, and would separate that one's duplicates.
  std::erase_if(distinct, [](const TensorView& tensor) { return tensor.elements() == 0; });
  std::ranges::sort(distinct, {}, &TensorView::data);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  copy(distinct, distinct, factor);
}

void Ops::copy(TensorList targets, TensorList sources, double factor) {
  require(targets.size() == sources.size(), "There are ", targets.size(), " targets and ",
          sources.size(), " sources.");
  parts_->check(targets, "Target ");
  parts_->check(sources, "Source ");
  ChunkList list{.threads = threads_for(parts_->threads)};
  for (std::size_t i = 0; i < targets.size(); ++i) {
    require(targets[i].shape == sources[i].shape, "Target ", i, " has the shape ", targets[i].shape,
            ", and its source ", sources[i].shape, ".");
    const DimOrder order = memory_order(targets[i]);
    const Operand target = operand_of(targets[i], order, "A target", list.layouts);
    add_copy(list, {target, 0}, {operand_of(sources[i], order, "A source", list.layouts), 0},
             targets[i].elements());
  }
  check_apart(targets, sources);
  parts_->device.ops().copy(list, math::Copy::scaled, factor);
}

void Ops::fill_normal(const TensorView& tensor, const Placement& placement, double sigma,
                      std::uint64_t seed) {
  require(sigma >= 0 && sigma <= math::kLargestFloat, "sigma must be finite and >= 0, not ", sigma,
          ".");
  parts_->check({&tensor, 1}, "Tensor ");
  check_apart({&tensor, 1}, {});
  const Part part = part_of(placement, tensor);
  ChunkList list{.threads = threads_for(parts_->threads)};
  const Operand target =
      operand_of(tensor, row_major(tensor.shape.size()), "A tensor", list.layouts);
  for_each_run(part, [&](i64 local, i64 global, i64 count) {
    add_chunks(list.chunks, {target, local, count, global});
  });
  // One more scramble than the stochastic-rounding key has, so that the two are uncorrelated.
  const u64 key = math::scramble(math::key_of(seed, hash_of(placement.name)));
  parts_->device.ops().fill_normal(list, {key, static_cast<float>(sigma)});
}

}  // namespace halfstep

// The report of a step, and the optimizer's memory use.
#pragma once

#include <halfstep/replicas.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace halfstep {

enum class SkipReason : std::uint8_t { none, non_finite, spike };

std::string to_string(SkipReason reason);

/// A gradient that made a step skip, with counts of its elements.
struct NonFinite {
  std::string name;
  int rank = 0;
  std::int64_t nans = 0;
  std::int64_t infs = 0;
  std::int64_t too_large = 0;  ///< Finite, but the square would overflow float32.
};

/// A tensor's share in a spike, as unscaled 2-norms of its gradient in the unsplit model.
struct Growth {
  std::string name;
  double norm = 0;
  std::optional<double> usual{};  ///< The norm in one of the last 32 steps. Empty after a resume.
};

/// Seconds in each phase.
struct Timings {
  double prepare = 0;
  double measure = 0;
  double combine = 0;
  double decide = 0;
  double update = 0;
};

struct GroupReport {
  std::string name;
  double grad_norm = 0;
  double clip_coef = 1;
};

struct Report {
  std::int64_t step = 0;  ///< Counts from 1, skipped steps included.
  bool skipped = false;
  SkipReason reason = SkipReason::none;
  double grad_norm = 0;   ///< Unscaled, before clipping. Not finite if a gradient is not.
  double clip_coef = 1;   ///< The smallest of the groups' coefficients.
  double loss_scale = 1;  ///< The scale that this step's gradients carried.
  double next_loss_scale = 1;
  std::vector<GroupReport> groups;
  std::vector<NonFinite> non_finite;
  Timings timings;
  int threads = 0;                      ///< The host threads of the update. 0 if a GPU did it.
  std::optional<double> spike_limit{};  ///< The norm past which this step was to be skipped.
  std::vector<Growth> grown{};          ///< On a spike, the five tensors that grew most, in order.
  std::vector<Mismatch> mismatches{};   ///< What `log_replicas` was given after this step.
};

/// The bytes in use on this rank.
struct MemoryUse {
  std::size_t weights = 0;
  std::size_t gradients = 0;
  std::size_t mean_gradients = 0;  ///< ZeRO's shards of the averaged gradients.
  std::size_t masters = 0;
  std::size_t moments = 0;
  std::size_t buffers = 0;  ///< Work tables, buckets and step counts.
  std::size_t averages = 0;
};

}  // namespace halfstep

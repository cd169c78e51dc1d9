// Gradients that a step reads in place of the caller's: means that cannot be written in place, and
// products with a factor that the other gradients lack.
#pragma once

#include <vector>

#include "step/device_context.h"

namespace halfstep {

/// Replaces the caller's gradients with stand-ins until this object is destroyed.
class StandIns {
 public:
  explicit StandIns(Parameters& parameters) : parameters_(parameters) {}
  ~StandIns();
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;

  /// Under ZeRO, `gradient` replaces the mean's shard, which the next exchange sets again.
  void put(std::size_t parameter, Tensor gradient);
  /// Restores the caller's gradients of these parameters, which are in ascending order.
  void restore(std::span<const std::size_t> parameters);
  [[nodiscard]] bool empty() const { return replaced_.empty() && means_.empty(); }

 private:
  struct Replaced {
    std::size_t parameter;
    std::optional<TensorView> callers;
    Tensor ours;
  };

  Parameters& parameters_;
  std::vector<Replaced> replaced_;
  std::vector<std::shared_ptr<void>> means_;
};

/// The objects that a gradient exchange works on.
struct SyncScope {
  Parameters& parameters;
  DeviceContext& device;
  StandIns& stand_ins;
  int threads;
};

/// The factor by which a step multiplies all gradients.
struct CommonFactor {
  double value = 1;
  bool not_a_number = false;  ///< Some gradient was multiplied by NaN, so the step is skipped.
};

/// The gradient times `factor`, in float32 or wider. Under ZeRO, the flat shard of the mean.
Tensor wide_copy_of_gradient(const Entry& entry, double factor, const SyncScope& scope);

/// Picks the factor that covers the most elements. Other gradients get a float32 stand-in.
CommonFactor unify_factors(std::span<const double> factors, const SyncScope& scope);

}  // namespace halfstep

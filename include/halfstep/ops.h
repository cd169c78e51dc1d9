// The step's kernels on their own, for lists of tensors of any floating types and strides.
#pragma once

#include <halfstep/options.h>
#include <halfstep/placement.h>
#include <halfstep/tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace halfstep {

using TensorList = std::span<const TensorView>;

/// A norm that is built up over several calls of `Ops::add_to`, on any devices. For the 1-, 2- and
/// inf-norm, how the tensors were split among the calls changes no bit.
class RunningNorm {
 public:
  /// `norm_type` is any p >= 1, or infinity.
  explicit RunningNorm(double norm_type = 2);
  RunningNorm(RunningNorm&&) noexcept;
  RunningNorm& operator=(RunningNorm&&) noexcept;
  ~RunningNorm();

  /// The norm so far. NaN if any element was, else infinite if any was past float32's range.
  [[nodiscard]] double value() const;

 private:
  friend class Ops;
  struct Sum;
  std::unique_ptr<Sum> sum_;
};

/// Operates on tensors on one device, from one thread at a time. A call throws ArgumentError before
/// it changes anything. On a GPU, calls that return nothing are only queued.
class Ops {
 public:
  explicit Ops(Device device = {}, Allocator allocator = {});
  Ops(Ops&&) noexcept;
  Ops& operator=(Ops&&) noexcept;
  ~Ops();

  void set_stream(void* stream);
  /// Sets the number of host threads. 0 picks a default.
  void set_threads(int threads);

  [[nodiscard]] double total_norm(TensorList tensors, double norm_type = 2);
  [[nodiscard]] std::vector<double> norms(TensorList tensors, double norm_type = 2);
  void add_to(RunningNorm& norm, TensorList tensors);
  [[nodiscard]] bool has_non_finite(TensorList tensors);

  /// A tensor that is listed twice is scaled once.
  void scale(TensorList tensors, double factor);
  /// Each target becomes its source times `factor`, rounded to nearest. The two have one shape,
  /// and are either the same tensor or apart in memory.
  void copy(TensorList targets, TensorList sources, double factor = 1);
  /// Fills `tensor` with normal values with mean 0. Each depends only on `sigma`, the seed, the
  /// placement's name and its own position in the unsplit tensor.
  void fill_normal(const TensorView& tensor, const Placement& placement, double sigma,
                   std::uint64_t seed);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace halfstep

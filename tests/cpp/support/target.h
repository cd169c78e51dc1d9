// The suite that every back end passes through the public API. Its tests never dereference a
// tensor, since it may lie on a device: they go through Buffer.
#pragma once

#include <gtest/gtest.h>
#include <halfstep/halfstep.h>

#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "support/values.h"

namespace halfstep::test {

/// How to reach a device's memory. A copy sees all earlier steps, and has ended when it returns.
struct Memory {
  std::shared_ptr<void> (*allocate_zeroed)(std::size_t bytes);
  void (*upload)(void* device, const void* host, std::size_t bytes);
  void (*download)(void* host, const void* device, std::size_t bytes);
};

struct Target {
  std::string name;
  Device device{};
  Memory memory{};
  std::string isa{};                      ///< HALFSTEP_ISA while an optimizer is built.
  std::function<void(Options&)> tweak{};  ///< Applied to every optimizer's options.
  int lag = 0;  ///< The steps by which NonFiniteError and log lines come late.
};

std::ostream& operator<<(std::ostream& out, const Target& target);

/// All that this build can run on this machine.
std::vector<Target> targets();
std::vector<Target> cuda_targets();
Target cpu_target(const std::string& isa = {});

inline constexpr std::array<Format, 5> kLowPrecisionFormats{{{Moments::bf16, true},
                                                             {Moments::eight_bit, true},
                                                             {Moments::fp32, false},
                                                             {Moments::bf16, false},
                                                             {Moments::eight_bit, false}}};

using Sizes = std::vector<std::int64_t>;

/// A tensor on a target. Copies share its memory.
class Buffer {
 public:
  /// Zeroed and contiguous.
  Buffer(const Target& target, DType dtype, Sizes shape);
  /// Reaches a tensor of the optimizer's, which may be on the host whatever the target.
  Buffer(const Target& target, Tensor tensor);

  /// Another view of the same memory, starting `offset` elements on.
  [[nodiscard]] Buffer strided(Sizes shape, Sizes strides, std::int64_t offset = 0) const;
  [[nodiscard]] const TensorView& view() const { return tensor_; }

  /// Values are in row-major order, whatever the strides.
  void upload(const Values& values) const;
  [[nodiscard]] Values download() const;
  void fill(double value) const;

 private:
  Memory memory_;
  Tensor tensor_;
};

struct Param {
  std::string name;
  Buffer weight;
  Buffer gradient;

  operator Parameter() const { return {name, weight.view(), gradient.view()}; }
};

/// The count of steps, the moments, their scales, and last the master's own array.
Values values_of(const Target& target, const ParameterState& state);

/// The caller's part of a step with the rule "external": plain descent.
void descend(const Target& target, Optimizer& optimizer, double lr = 1.0 / 64);

/// Sets HALFSTEP_ISA for its lifetime.
class ForcedIsa {
 public:
  explicit ForcedIsa(const std::string& isa);
  ~ForcedIsa();
  ForcedIsa(const ForcedIsa&) = delete;
  ForcedIsa& operator=(const ForcedIsa&) = delete;

 private:
  std::string previous_;
};

/// The message of the `E` that `call` throws. Empty if it throws none.
template <class E>
std::string error_from(const std::function<void()>& call) {
  try {
    call();
  } catch (const E& error) {
    return error.what();
  }
  return {};
}

class Api : public testing::TestWithParam<Target> {
 protected:
  static Buffer buffer(DType dtype, const Values& values);
  static Param param(std::string name, DType dtype, const Values& weight, const Values& gradient);

  static Optimizer build_groups(std::vector<Group> groups, Options options = {});
  static Optimizer build(std::vector<Parameter> parameters,
                         const Hyperparameters& hyperparameters = {}, Options options = {});
  /// Says that the loss was scaled, steps, and reads the report.
  static Report step(Optimizer& optimizer, const StepOptions& options = {});

  static Values read(const Tensor& tensor);
  /// The updates that a parameter has taken.
  static double updates(const Optimizer& optimizer, std::size_t parameter);
  /// A parameter's weight, then all of its state.
  static Values snapshot(const Optimizer& optimizer, std::size_t parameter);
  static Values snapshot(const Optimizer& optimizer);
};

}  // namespace halfstep::test

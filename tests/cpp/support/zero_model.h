// One rank's copy of a model with every kind of parameter that ZeRO treats differently.
#pragma once

#include "support/target.h"

namespace halfstep::test {

class ZeroModel {
 public:
  static constexpr Hyperparameters kSettings{.lr = 0.01, .weight_decay = 0.1};
  static constexpr double kMaxNorm = 20;
  /// Of several blocks, and of less than one.
  static constexpr std::size_t kEmbedding = 0, kBias = 3;
  /// The two bfloat16 weights then travel alone, in several messages, and are gathered in place.
  static constexpr std::int64_t kSmallBuckets = 8192;

  /// Each rule then keeps all the moments that it can.
  static constexpr Hyperparameters kAllMoments{
      .lr = 0.01, .amsgrad = true, .momentum = 0.9, .dampening = 0.5};
  static constexpr std::array kRules{"adamw", "sgd", "lion", "external"};

  /// Where a low-precision format refuses a dtype, another takes its place.
  ZeroModel(const Target& target, int weight_seed, const std::string& rule = "adamw",
            const Hyperparameters& settings = kSettings, const Format& format = {});

  /// Multiples of 1/32, so that the sum of a few is exact in every dtype.
  [[nodiscard]] Values gradient(int seed, std::size_t parameter) const;
  /// All parameters, last first.
  [[nodiscard]] std::vector<std::size_t> backwards() const;
  /// As autograd does, it adds to the gradients that the optimizer still has.
  void backward(int seed, bool announce, const std::vector<std::size_t>& order);
  void backward(int seed, bool announce = true) { backward(seed, announce, backwards()); }
  /// Descends if the rule is external, and clears the gradients afterwards.
  Report step();

  [[nodiscard]] Values read(const Tensor& tensor) const;
  /// Collective. Every weight and its whole state.
  [[nodiscard]] Values outcome();

  std::vector<Param> params;
  Optimizer optimizer;

 private:
  Target target_;
};

/// `layout` has a letter for each rank, which names its node. If it is empty, the host name does.
inline Zero on_node(Zero zero, std::string_view layout, const Communicator& ranks) {
  if (!layout.empty()) zero.node = layout.substr(ranks.rank(), 1);
  return zero;
}

/// The norms and outcome of two steps in which every rank has the same gradients. Only rank 0
/// starts from the right weights.
Values two_steps(const Target& target, const Parallel& parallel, bool announce);
/// The same from one process on the host.
const Values& two_steps_alone();

}  // namespace halfstep::test

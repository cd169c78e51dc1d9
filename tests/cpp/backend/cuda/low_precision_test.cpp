// The low-precision kernels give the CPU's bits.
#include "backend/backend.h"
#include "trial.h"

namespace halfstep::test {
namespace {

class LowPrecisionKernels : public Either {
 protected:
  /// The second of three steps is skipped.
  testing::AssertionResult agree(const std::vector<Spec>& specs, const std::string& rule = "adamw",
                                 const Hyperparameters& settings = {.lr = 0.01}) {
    return as_on_cpu(gpu, [&](const Target& target) {
      Trial trial(target, specs, 3, {.rule = rule, .max_grad_norm = 0.7, .loss_scale = 3.0});
      for (std::size_t g = 0; g < trial.groups.size(); ++g) {
        trial.optimizer->set_hyperparameters(g, settings);
      }
      trial.gradients[1].back().fill(kInf);
      trial.step(0);
      trial.step(1);
      const Report skip = trial.optimizer->report().value();
      trial.step(2);
      EXPECT_TRUE(skip.skipped && !trial.optimizer->report().value().skipped);
      EXPECT_EQ(skip.non_finite.at(0).infs, specs.back().count);
      return trial.outcome();
    });
  }
};

INSTANTIATE_TEST_SUITE_P(In, LowPrecisionKernels,
                         testing::Values(Setting{false, 0}, Setting{true, 0}),
                         testing::PrintToStringParamName());

/// Each format with each type of weight that it takes, after one exact tensor.
std::vector<Spec> low_precision_model(const std::vector<DType>& gradient_types, Layout weights = {},
                                      Layout gradients = {}) {
  std::vector<Spec> specs{{DType::bfloat16, DType::bfloat16, 9}};
  for (const Format& format : kLowPrecisionFormats) {
    for (const DType weight : {DType::bfloat16, DType::float16, DType::float32}) {
      if (!format.master_weights && weight != DType::bfloat16) continue;
      for (const DType gradient : gradient_types) {
        specs.push_back({weight, gradient, 301, specs.size(), weights, gradients, format});
      }
    }
  }
  return specs;
}

TEST_P(LowPrecisionKernels, EveryFormatAgreesForEveryPairOfDtypes) {
  EXPECT_TRUE(agree(low_precision_model({kFloatingTypes.begin(), kFloatingTypes.end()})));
}

TEST_P(LowPrecisionKernels, EveryFormulaAgrees) {
  const auto specs = low_precision_model({DType::bfloat16});
  EXPECT_TRUE(agree(specs, "adamw", {.lr = 0.01, .coupled_decay = true}));
  EXPECT_TRUE(agree(specs, "sgd", {.lr = 0.5}));
  EXPECT_TRUE(agree(specs, "sgd", {.lr = 0.5, .momentum = 0.9, .nesterov = true}));
  EXPECT_TRUE(agree(specs, "lion"));
  EXPECT_TRUE(agree(specs, "ademamix", {.named = {{"t_alpha_beta3", 4}}}));
}

TEST_P(LowPrecisionKernels, UnalignedAndStridedOperandsAgree) {
  EXPECT_TRUE(agree(low_precision_model({DType::bfloat16}, {1}, {3, 2})));
  EXPECT_TRUE(agree(low_precision_model({DType::float32}, {3, 2}, {1})));
  EXPECT_TRUE(agree(low_precision_model({DType::bfloat16}, {1}, {})));
  EXPECT_TRUE(agree(low_precision_model({DType::float16, DType::float32}, {}, {3})));
}

// A pack with a master that saturates is stored element by element.
TEST_P(LowPrecisionKernels, ExtremeWeightsAgree) {
  EXPECT_TRUE(as_on_cpu(gpu, [](const Target& target) {
    Trial trial(target, low_precision_model({DType::bfloat16}), 2);
    const Values oddities{0.0, -0.0, 65504, -65504, 0x1.feP127, -0x1.feP127, kInf, -kInf, kNan};
    Values weights = Random(3).uniform(301);
    for (std::size_t i = 0; i < weights.size(); i += 13) weights[i] = oddities[i % oddities.size()];
    for (std::size_t g = 1; g < trial.groups.size(); ++g) {
      trial.weights[g].upload(weights);
      const double lr = trial.weights[g].view().dtype == DType::float16 ? 1e3 : 1e36;
      trial.optimizer->set_hyperparameters(g, {.lr = lr, .weight_decay = 0});
    }
    trial.step(0);
    trial.step(1);
    EXPECT_FALSE(trial.optimizer->report()->skipped);
    return trial.outcome();
  }));
}

TEST_P(LowPrecisionKernels, TensorsThatEndAroundEveryBorderAgree) {
  const Format smallest = kLowPrecisionFormats.back();
  std::vector<Spec> specs{
      {DType::bfloat16, DType::bfloat16, math::kBlock + 40, 0, {0, 2}, {}, smallest}};
  for (const std::int64_t count :
       Sizes{0, 1, 7, 8, 9, 31, 32, 33, 255, 256, 257, 2047, 2049, kChunk + 33}) {
    specs.push_back({DType::bfloat16, DType::bfloat16, count, 0, {}, {}, smallest});
  }
  EXPECT_TRUE(agree(specs));
}

}  // namespace
}  // namespace halfstep::test

// The kernels give the CPU's bits.
#include <cmath>

#include "backend/backend.h"
#include "math/rule_table.h"
#include "step/device_context.h"
#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;

/// With and without offload. The order of streams is no concern of a kernel's.
class Kernels : public Either {
 protected:
  testing::AssertionResult agree(const std::vector<Spec>& specs, double norm_type = 2) {
    return as_on_cpu(gpu, [&](const Target& target) {
      Trial trial(target, specs, 2,
                  {.max_grad_norm = 0.7,
                   .norm_type = norm_type,
                   .clip_per_group = true,
                   .loss_scale = 3.0});
      trial.step(0);
      trial.step(1);
      EXPECT_FALSE(trial.optimizer->report()->skipped);
      return trial.outcome();
    });
  }
};

INSTANTIATE_TEST_SUITE_P(In, Kernels, testing::Values(Setting{false, 0}, Setting{true, 0}),
                         testing::PrintToStringParamName());

std::vector<Spec> all_pairs(std::int64_t count, Layout weights = {}, Layout gradients = {}) {
  std::vector<Spec> specs;
  for (const DType weight : kFloatingTypes) {
    for (const DType gradient : kFloatingTypes) {
      specs.push_back({weight, gradient, count, specs.size(), weights, gradients});
    }
  }
  return specs;
}

TEST_P(Kernels, EveryPairOfDtypesAgreesInEveryNorm) {
  for (const double p : {1.0, 1.5, 2.0, 3.0, kInf})
    EXPECT_TRUE(agree(all_pairs(4096 + 301), p)) << p;
}

TEST_P(Kernels, UnalignedAndStridedOperandsAgree) {
  const Layout plain{}, shifted{1}, half_way{4}, strided{3, 2};
  for (const auto& [weights, gradients] :
       {std::pair(plain, shifted), std::pair(shifted, plain), std::pair(half_way, half_way),
        std::pair(plain, strided), std::pair(strided, shifted)}) {
    EXPECT_TRUE(agree(all_pairs(2048 + 77, weights, gradients)))
        << weights.offset << " " << gradients.offset;
  }
}

TEST_P(Kernels, TensorsThatEndAroundEveryBorderAgree) {
  std::vector<Spec> specs;
  for (const std::int64_t border : Sizes{1, 8, 32, 128, 2048, math::kBlock, kChunk}) {
    for (const std::int64_t count : {border - 1, border, border + 1}) {
      const DType dtype = kFloatingTypes.at(specs.size() % 4);
      specs.push_back({dtype, dtype, count, specs.size()});
    }
  }
  specs.push_back({bfloat16, bfloat16, 2 * kChunk + 9});
  EXPECT_TRUE(agree(specs));
}

TEST_P(Kernels, MoreTensorsAndGroupsThanABlockHasThreadsAgree) {
  std::vector<Spec> specs;
  specs.reserve(400);
  for (std::size_t i = 0; i < 400; ++i) {
    const DType dtype = kFloatingTypes.at(i % 4);
    specs.push_back({dtype, dtype, static_cast<std::int64_t>(1 + i % 41), i < 130 ? 0 : i - 130});
  }
  EXPECT_TRUE(agree(specs));
  EXPECT_TRUE(agree({specs.begin(), specs.begin() + 140}, 3));
}

TEST_P(Kernels, ExtremeWeightsAndGradientsAgree) {
  EXPECT_TRUE(as_on_cpu(gpu, [](const Target& target) {
    const Values oddities{0.0, -0.0, 65504, -65504, 0x1.fffffeP127, kInf, -kInf, kNan};
    Trial trial(target, all_pairs(308), 2,
                {.max_grad_norm = 0.7, .clip_per_group = true, .loss_scale = 1.0});
    Random random(3);
    const auto extreme = [&](const Buffer& buffer, std::size_t count, int shrink) {
      const bool narrow = buffer.view().dtype == float16;
      return random.spread(count, narrow ? -25 : -150,
                           (narrow ? 14 : 126) - shrink * (narrow ? 25 : 190));
    };
    for (std::size_t i = 0; i < trial.weights.size(); ++i) {
      trial.weights[i].upload(joined(oddities, extreme(trial.weights[i], 300, 0)));
      for (const int round : {0, 1}) {
        trial.gradients[round][i].upload(extreme(trial.gradients[round][i], 308, round));
      }
    }
    trial.step(1);
    trial.step(0);
    EXPECT_FALSE(trial.optimizer->report()->skipped);
    return trial.outcome();
  }));
}

// With one size to a step, no larger element hides an error in the norm.
TEST_P(Kernels, TheNormOfZerosSubnormalsAndHugeElementsAgrees) {
  for (const double p : {1.0, 2.0}) {
    EXPECT_TRUE(as_on_cpu(gpu, [&](const Target& target) {
      Trial trial(
          target,
          {{bfloat16, bfloat16, 300, 0}, {float16, float16, 300, 1}, {float32, float32, 300, 2}}, 1,
          {.max_grad_norm = 1, .norm_type = p, .loss_scale = 1.0});
      Values norms;
      for (const int exponent : {-2000, -147, -131, -126, -22, -14, 13, 125}) {
        for (const Buffer& gradient : trial.gradients[0]) {
          const int highest = gradient.view().dtype == float16 ? 13 : 125;
          const double size = std::ldexp(1.0, std::min(exponent, highest));
          gradient.upload(scaled(Random(2).uniform(300, 3), size));
        }
        trial.step(0);
        const Report report = trial.optimizer->report().value();
        for (const GroupReport& group : report.groups) norms.push_back(group.grad_norm);
      }
      return norms;
    })) << p;
  }
}

TEST_P(Kernels, MastersAreReadFromWeightsAtAnyAlignment) {
  EXPECT_TRUE(as_on_cpu(gpu, [](const Target& target) {
    std::vector<Spec> specs;
    for (const DType dtype : kFloatingTypes) {
      for (const Layout layout : {Layout{}, {1}, {2}, {7}, {3, 2}}) {
        specs.push_back({dtype, dtype, 77, 0, layout});
      }
    }
    Trial trial(target, specs, 1);
    trial.step(0);
    Values masters;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      masters = joined(masters, trial.read(trial.optimizer->master(i)));
    }
    return masters;
  }));
}

// The next two reserve 8 GiB and use a few pages of it.
constexpr std::int64_t kFar = (std::int64_t{1} << 32) + math::kBlock;

TEST_P(Kernels, ALargeStrideReachesPastTwoToThe32) {
  EXPECT_TRUE(as_on_cpu(gpu, [](const Target& target) {
    const Buffer room(target, bfloat16, {kFar + 200});
    const Buffer low = room.strided({200}, {}), high = room.strided({200}, {}, kFar);
    low.upload(Random(1).uniform(200));
    high.upload(Random(2).uniform(200));
    Options options;
    if (target.tweak) target.tweak(options);
    const Param p{"p", room.strided({2, 50}, {kFar, 1}), room.strided({2, 50}, {kFar, 1}, 100)};
    Optimizer optimizer({{"", {.lr = 0.1}, {p}}}, options);
    optimizer.step();
    const Values master = Buffer(target, optimizer.master(0)).download();
    return joined(joined(master, low.download()), high.download());
  }));
}

TEST_P(Kernels, ASegmentOfALargeTensorMayBeginPastTwoToThe32) {
  EXPECT_TRUE(as_on_cpu(gpu, [](const Target& target) {
    constexpr std::int64_t kCount = 4200;
    const Buffer room(target, bfloat16, {kFar + 2 * kCount});
    const Buffer used = room.strided({2 * kCount}, {}, kFar);
    used.upload(Random(1).uniform(2 * kCount));
    Options options;
    if (target.tweak) target.tweak(options);
    DeviceContext device(target.device, {}, options.offload);
    Backend* backend = &device.backend();
    std::vector<std::shared_ptr<void>> state;
    const auto zeros = [&] {
      return state.emplace_back(backend->allocate(4 * kCount, Paging::now, 1)).get();
    };
    const Segment segment{.begin = kFar,
                          .count = kCount,
                          .weight = {room.view().data, kContiguous, bfloat16, true},
                          .extra = zeros(),
                          .moments = {zeros(), zeros()},
                          .step = static_cast<double*>(zeros())};
    const Operand gradient{room.strided({}, {}, kCount).view().data, kContiguous, bfloat16, true};
    const math::Settings settings = math::rule_named("adamw").values({.lr = 0.1});
    Work work;
    work.settings = {.max_norm = 1,
                     .norm_type = 2,
                     .grad_multiplier = 1,
                     .max_skipped_steps = 1,
                     .groups = 1,
                     .ranks = 1,
                     .rank = 0,
                     .clip_per_group = false};
    work.group_settings = {&settings, 1};
    work.segments = {&segment, 1};
    work.gradients = {&gradient, 1};
    work.revision = 1;
    work.header.has_gradients = true;
    backend->measure(work);
    backend->decide(work);
    backend->update(work);
    const double norm = backend->record(0).decision.norm;
    EXPECT_GT(norm, 30);
    return joined({norm}, used.download());
  }));
}

}  // namespace
}  // namespace halfstep::test

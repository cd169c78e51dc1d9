// ZeRO on threads. Its use of streams is tested in backend/cuda.
#include <cmath>

#include "comm/collectives.h"
#include "layout/partition.h"
#include "math/norm.h"
#include "support/sites.h"
#include "support/zero_model.h"
#include "zero/shard_plan.h"

namespace halfstep::test {
namespace {

using math::kBlock;
using Order = std::vector<std::size_t>;
constexpr std::int64_t kSmall = ZeroModel::kSmallBuckets;

TEST(Partitioner, SharesCoverEachParameterAreCutAtBlocksAndStayEven) {
  Random random(5);
  for (const int positions : {1, 2, 3, 4, 7, 64}) {
    Partitioner partitioner(positions);
    Sizes loads(positions);
    for (int parameter = 0; parameter < 200; ++parameter) {
      const auto some = static_cast<i64>(random.bits() >> (27 + random.bits() % 37));
      const i64 elements = parameter % 5 == 0 ? some / kBlock * kBlock : some;
      i64 covered = 0;
      std::set<int> seen;
      for (const auto& [position, range] : partitioner.assign(elements)) {
        ASSERT_TRUE(range.begin == covered && range.begin % kBlock == 0 && range.size() > 0);
        ASSERT_TRUE(seen.insert(position).second);
        loads.at(position) += range.size();
        covered = range.end;
      }
      ASSERT_EQ(covered, elements);
      ASSERT_LE(std::ranges::max(loads) - std::ranges::min(loads), kBlock) << positions;
    }
  }
}

TEST_P(Threads, ZeroGivesTheBitsOfOneProcess) {
  struct Case {
    int ranks;
    Zero zero;
    bool announce;
  };
  std::vector<Case> cases{
      {3, {.stage = 1, .overlap_gather = true, .bucket_bytes = kSmall}, true},
      {4, {.stage = 2, .group_size = 2}, false},
  };
  if (target().device.type == DeviceType::cpu) {
    for (int ranks = 1; ranks <= 4; ++ranks) {
      const bool odd = ranks % 2 == 1;
      cases.push_back({ranks, {.stage = 1}, !odd});
      cases.push_back({ranks, {.stage = 2, .bucket_bytes = 1024}, odd});
    }
    cases.push_back({3, {.stage = 1, .group_size = 1, .bucket_bytes = kSmall}, true});
    cases.push_back({2, {.stage = 2, .order = {3, 1, 7, 0, 2, 6, 5, 4}}, true});
  }
  for (const Case& c : cases) {
    run(c.ranks, [&](const Rank& rank) {
      EXPECT_TRUE(
          same(two_steps(target(), {.group = rank, .zero = c.zero}, c.announce), two_steps_alone()))
          << "case " << &c - cases.data();
    });
  }
}

/// AdamW with clipping on the whole model, in float64.
class Reference {
 public:
  explicit Reference(const ZeroModel& model) : model_(model), tensors_(model.params.size()) {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      Kept& kept = tensors_[i];
      kept.weight = model.params[i].weight.download();
      kept.mean = kept.first = kept.second = Values(kept.weight.size());
    }
  }

  void backward(int seed, const Order& parameters, int ranks) {
    for (const std::size_t i : parameters) {
      const Values term = model_.gradient(seed, i);
      for (std::size_t e = 0; e < term.size(); ++e) tensors_[i].mean[e] += term[e] / ranks;
      tensors_[i].present = true;
    }
  }

  [[nodiscard]] double norm(std::size_t i) const { return norm_of(tensors_[i].mean, 2); }

  double step() {
    const Hyperparameters& h = ZeroModel::kSettings;
    double total = 0;
    for (std::size_t i = 0; i < tensors_.size(); ++i) total = std::hypot(total, norm(i));
    const double clip = std::min(1.0, ZeroModel::kMaxNorm / (total + 1e-6));
    for (Kept& kept : tensors_) {
      if (!std::exchange(kept.present, false)) continue;
      ++kept.steps;
      const double first_bias = 1 - std::pow(h.beta1, kept.steps);
      const double second_bias = 1 - std::pow(h.beta2, kept.steps);
      for (std::size_t e = 0; e < kept.weight.size(); ++e) {
        const double g = clip * std::exchange(kept.mean[e], 0);
        kept.first[e] = h.beta1 * kept.first[e] + (1 - h.beta1) * g;
        kept.second[e] = h.beta2 * kept.second[e] + (1 - h.beta2) * g * g;
        kept.weight[e] -=
            h.lr * (h.weight_decay * kept.weight[e] +
                    kept.first[e] / first_bias / (std::sqrt(kept.second[e] / second_bias) + h.eps));
      }
    }
    return total;
  }

  /// Collective. Where a sum cancels, Adam turns its rounding into a whole step, so weights can be
  /// compared only if the means were exact.
  void compare(ZeroModel& model, bool weights_too) const {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const Kept& kept = tensors_[i];
      const auto state = model.optimizer.whole_state(i);
      ASSERT_EQ(state.has_value(), kept.steps > 0) << i;
      if (state) {
        EXPECT_TRUE(same(model.read(state->step), {1.0 * kept.steps})) << i;
        EXPECT_TRUE(near(model.read(state->moments[0]), kept.first, 3e-8)) << i;
      }
      if (weights_too) {
        EXPECT_TRUE(near(model.read(model.optimizer.master(i)), kept.weight, 1e-6)) << i;
      }
    }
  }

 private:
  struct Kept {
    Values weight, mean, first, second;
    bool present = false;
    int steps = 0;
  };

  const ZeroModel& model_;
  std::vector<Kept> tensors_;
};

/// One backward pass of a rank: the parameters that it reaches, in that order.
struct Pass {
  Order order;
  bool announce = true;
};

/// Takes steps in which each rank runs its own passes on its own data, beside the reference.
void follow_reference(const Site& site, int ranks, const Zero& zero, int steps,
                      const std::function<std::vector<Pass>(int step, int rank)>& passes_of,
                      std::string_view nodes = {}) {
  run_ranks(site.ranks(ranks), [&](const Rank& rank) {
    ZeroModel model(site.target, 0);
    model.optimizer.distribute({.group = rank, .zero = on_node(zero, nodes, *rank)});
    Reference reference(model);
    for (int t = 0; t < steps; ++t) {
      for (int r = 0; r < ranks; ++r) {
        int seed = 100 * t + 10 * r;
        for (const Pass& pass : passes_of(t, r)) {
          reference.backward(++seed, pass.order, ranks);
          if (r == rank->rank()) model.backward(seed, pass.announce, pass.order);
        }
      }
      if (t == 1) {
        const auto norm = model.optimizer.grad_norms()[ZeroModel::kEmbedding];
        EXPECT_TRUE(near({norm.value_or(0)}, {reference.norm(ZeroModel::kEmbedding)}, 0, 1e-7));
      }
      EXPECT_TRUE(near({model.step().grad_norm}, {reference.step()}, 0, 1e-7)) << "step " << t;
    }
    reference.compare(model, ranks != 3);
  });
}

Order all() { return {7, 6, 5, 4, 3, 2, 1, 0}; }

TEST_P(Threads, ZeroAveragesAndAccumulatesTheRanksOwnGradients) {
  const auto passes = [](int step, int /*rank*/) {
    return std::vector<Pass>{{all(), step == 0}, {all(), true}};
  };
  const bool host = target().device.type == DeviceType::cpu;
  follow_reference(GetParam(), host ? 3 : 2, {.stage = 2, .bucket_bytes = kSmall}, 2, passes);
  if (!host) return;
  follow_reference(GetParam(), 3, {.stage = 1}, 2, passes);
  follow_reference(GetParam(), 4, {.stage = 2, .group_size = 2}, 2, passes);
  follow_reference(GetParam(), 4, {.stage = 1}, 2, passes, "abba");
  follow_reference(GetParam(), 8, {.stage = 2, .group_size = 4}, 2, passes, "aabbcccd");
}

TEST(ZeroRounds, RanksMayDifferInOrderInParametersAndInTheNumberOfPasses) {
  // No rank uses parameter 2. From step 2 on the others change, so the schedule is learnt anew.
  const auto passes = [](int step, int rank) -> std::vector<Pass> {
    if (step >= 2) return {{rank == 1 ? Order{6, 3} : Order{3, 5, 6}}};
    switch ((rank + step) % 4) {
      case 0:
        return {{{0, 1, 3, 5}}, {{3, 0}}, {{7}, false}};
      case 1:
        return {{{5, 3, 1, 3}}};  // Parameter 3 twice, as under reentrant checkpointing.
      case 2:
        return {};
      default:
        return {{{1, 0}, false}};
    }
  };
  for (const int stage : {1, 2}) {
    follow_reference(sites()[0], 4, {.stage = stage, .bucket_bytes = kSmall}, 5, passes);
    follow_reference(sites()[0], 4, {.stage = stage, .bucket_bytes = kSmall}, 5, passes, "aabb");
  }
}

TEST_P(Threads, ZeroSkipsOnAllRanksAndNamesTheRankThatSentTheNan) {
  for (const int stage : {1, 2}) {
    run(3, [&](const Rank& rank) {
      const Param p = param("p", {3, 4, 0}, DType::bfloat16);
      Optimizer optimizer = build({{.parameters = {p}}});
      optimizer.distribute({.group = rank, .zero = {.stage = stage}});
      EXPECT_EQ(optimizer.owners(0), (std::vector<Shard>{{0, {0, 3}}}));
      if (rank->rank() == 2) p.gradient.upload({kNan, kInf, kNan});
      optimizer.gradient_ready(0, p.gradient.view());
      EXPECT_TRUE(step(optimizer).skipped);
      // A GPU names the other ranks' faults as late as it throws, and so only in the log.
      const std::vector<NonFinite> found = optimizer.report().value().non_finite;
      EXPECT_EQ(found.size(), 1U);
      for (const NonFinite& fault : found) {
        EXPECT_TRUE(fault.name == "p" && fault.rank == 2 && fault.nans == 2 && fault.infs == 1);
      }
      EXPECT_TRUE(same(p.weight.download(), {1, 1, 1}));

      p.gradient.upload({3, 4, 0});
      optimizer.gradient_ready(0, p.gradient.view());
      EXPECT_EQ(step(optimizer).grad_norm, 5);
    });
  }
}

TEST_P(Threads, ZeroShardsEachGroupOverItsOwnDataRanks) {
  const std::vector<Rank> pairs[2] = {GetParam().ranks(2), GetParam().ranks(2)};
  run(4, [&](const Rank& rank) {
    const int r = rank->rank();
    const Param dense = param("dense", {r == 0 ? 24.0 : 0});
    const Param expert = param("expert", {r == 0 ? 4.0 : r == 3 ? -6 : 0});
    Optimizer optimizer = build({{.parameters = {dense}}, {.parameters = {expert}}});
    optimizer.distribute({rank, rank, {nullptr, pairs[r % 2][r / 2]}, {.stage = 2}},
                         {{}, {.instance = r % 2}});
    EXPECT_EQ(optimizer.owners(1), (std::vector<Shard>{{r % 2, {0, 1}}}));
    if (r == 0) {  // So one pair has a round, and the other has none.
      optimizer.gradient_ready(1, expert.gradient.view());
      optimizer.gradient_ready(0, dense.gradient.view());
    }
    EXPECT_EQ(step(optimizer).grad_norm, 7);
    EXPECT_TRUE(near(joined(dense.weight.download(), expert.weight.download()),
                     {0.99899, r % 2 == 0 ? 0.99899 : 1.00099}, 1e-6));
  });
}

/// Runs the body on two ranks of the host, each with a model of its own.
void on_two_ranks(const std::function<void(const Rank&, ZeroModel&)>& body) {
  run_ranks(thread_ranks(2, Seconds(20)), [&](const Rank& rank) {
    ZeroModel model(cpu_target(), 0);
    body(rank, model);
  });
}

std::vector<Group> groups_of(const std::vector<Param>& params) {
  return {{.hyperparameters = ZeroModel::kSettings, .parameters = {params.begin(), params.end()}}};
}

constexpr std::array<std::optional<std::size_t>, 8> kSamePlaces{0, 1, 2, 3, 4, 5, 6, 7};

TEST(ZeroRounds, StageTwoHandsBackSentGradientsAndCanDiscardTheirSums) {
  on_two_ranks([](const Rank& rank, ZeroModel& model) {
    Optimizer& optimizer = model.optimizer;
    optimizer.distribute({.group = rank, .zero = {.stage = 2}});
    model.backward(1);
    EXPECT_EQ(optimizer.take_sent_gradients(), (Order{0, 1, 2, 3, 4, 5, 6, 7}));
    EXPECT_TRUE(optimizer.take_sent_gradients().empty() && optimizer.holds_gradients());
    const auto again = [&] { optimizer.distribute({.group = rank, .zero = {.stage = 2}}); };
    EXPECT_TRUE(contains(error_from<ArgumentError>(again), {"would be lost"}));
    optimizer.discard_gradients();
    EXPECT_FALSE(optimizer.holds_gradients());
    model.backward(2, true, {ZeroModel::kBias});
    EXPECT_DOUBLE_EQ(model.step().grad_norm, norm_of(model.gradient(2, ZeroModel::kBias), 2));
  });
}

TEST(ZeroRounds, AtStageOneAGradientThatChangesAfterItWasSentIsSentAgain) {
  on_two_ranks([](const Rank& rank, ZeroModel& model) {
    Optimizer& optimizer = model.optimizer;
    optimizer.distribute({.group = rank, .zero = {.stage = 1}});
    const auto norm = [&] { return optimizer.grad_norms()[ZeroModel::kBias].value_or(0); };
    const Buffer& bias = model.params[ZeroModel::kBias].gradient;
    const auto send = [&](double value) {
      bias.upload({value, 0, 0, 0, 0, 0, 0});
      optimizer.gradient_ready(ZeroModel::kBias, bias.view());
      optimizer.end_backward();
    };
    send(8);
    if (rank->rank() == 1) optimizer.clear_gradient(ZeroModel::kBias);
    EXPECT_EQ(norm(), 4);
    send(8);
    bias.upload({2, 0, 0, 0, 0, 0, 0});
    optimizer.regroup(groups_of(model.params), kSamePlaces);
    EXPECT_EQ(norm(), 2);
  });
}

TEST(ZeroSetUp, AParameterAddedLaterMovesNoShard) {
  on_two_ranks([](const Rank& rank, ZeroModel& model) {
    Optimizer& optimizer = model.optimizer;
    const Parallel parallel{.group = rank, .zero = {.stage = 1}};
    optimizer.distribute(parallel);
    model.backward(1);
    model.step();
    const Values before = model.outcome();
    std::vector<Param> more = model.params;
    const Sizes shape{3 * kBlock + 1};
    more.push_back(
        {"late", {cpu_target(), DType::float32, shape}, {cpu_target(), DType::float32, shape}});
    more.back().weight.fill(1 + rank->rank());
    optimizer.regroup(groups_of(more), kSamePlaces);
    EXPECT_TRUE(contains(error_from<StepError>([&] { optimizer.step(); }), {"distribute again"}));
    optimizer.distribute(parallel);
    EXPECT_TRUE(same(model.outcome(), before));
    EXPECT_TRUE(same(more.back().weight.download(), Values(shape[0], 1)));
    const auto unshard = [&] { optimizer.distribute({.group = rank, .data = rank}); };
    EXPECT_TRUE(contains(error_from<ArgumentError>(unshard), {"'embedding'", "not cut"}));
  });
}

TEST(ZeroSetUp, BucketsSuitTheDeviceUnlessTheirSizeIsGiven) {
  const auto bucket_bytes = [](DeviceType type, const Zero& zero) {
    Alone alone;
    std::vector<Entry> entries(1);
    entries[0].weight.device.type = type;
    return zero::ShardPlan(alone, zero, {}, entries, {true}).bucket_bytes;
  };
  EXPECT_EQ(bucket_bytes(DeviceType::cpu, {.stage = 1}), 8 << 20);
  EXPECT_EQ(bucket_bytes(DeviceType::cuda, {.stage = 1}), 128 << 20);
  EXPECT_EQ(bucket_bytes(DeviceType::cuda, {.stage = 1, .bucket_bytes = 8 << 20}), 8 << 20);
}

TEST(ZeroSetUp, WhatCannotWorkIsRefusedOnAllRanks) {
  on_two_ranks([](const Rank& rank, ZeroModel& model) {
    const auto refusal = [&](const Zero& zero) {
      return error_from<ArgumentError>(
          [&] { model.optimizer.distribute({.group = rank, .zero = zero}); });
    };
    const int r = rank->rank();
    EXPECT_TRUE(contains(refusal({.stage = 1 + 2 * r}), {"not 3", "FSDP"}));
    EXPECT_TRUE(contains(refusal({.stage = 1 + r}), {"zero 1", "zero 2"}));
    EXPECT_TRUE(contains(refusal({.stage = 1, .group_size = 0}), {"group_size", "not 0"}));
    EXPECT_TRUE(contains(refusal({.stage = 1, .group_size = 3}), {"does not divide"}));
    EXPECT_TRUE(contains(refusal({.stage = 1, .bucket_bytes = 8}), {"bucket_bytes", "not 8"}));
    EXPECT_TRUE(contains(refusal({.stage = 1, .bucket_bytes = 2048 + r}), {"2048", "2049"}));
    EXPECT_TRUE(contains(refusal({.stage = 1, .reduce_scatter = true}), {"no reduce-scatter"}));
    EXPECT_TRUE(contains(refusal({.stage = 1, .order = {0, 0}}), {"each of the 8"}));
    EXPECT_TRUE(contains(refusal({.stage = 1, .order = r == 0 ? all() : Order{}}),
                         {"'wide_gradient'", "'embedding'"}));
    EXPECT_EQ(refusal({.stage = 1}), "");
  });
}

TEST(ZeroRounds, ARefusedCallIsRefusedOnAllRanksAndLosesNoGradient) {
  for (const int stage : {1, 2}) {
    on_two_ranks([stage](const Rank& rank, ZeroModel& model) {
      Optimizer& optimizer = model.optimizer;
      optimizer.distribute({.group = rank, .zero = {.stage = stage}});
      model.backward(0);
      const Buffer narrow(cpu_target(), DType::float16, {7});
      if (rank->rank() == 1) optimizer.gradient_ready(ZeroModel::kBias, narrow.view());
      EXPECT_TRUE(contains(error_from<StepError>([&] { optimizer.step(); }),
                           {"'bias'", "float16", "float32"}));
      if (stage == 1) {
        optimizer.set_gradient(ZeroModel::kBias, model.params[ZeroModel::kBias].gradient.view());
      } else {
        optimizer.clear_gradient(ZeroModel::kBias);
      }
      EXPECT_TRUE(contains(error_from<ArgumentError>([&] { optimizer.clip_gradients(1); }),
                           {"max_grad_norm"}));
      const auto other = [&] { std::ignore = optimizer.master(rank->rank()); };
      EXPECT_TRUE(contains(error_from<ArgumentError>(other), {"same parameter"}));
      EXPECT_EQ(model.step().grad_norm, two_steps_alone()[0]);
    });
  }
}

}  // namespace
}  // namespace halfstep::test

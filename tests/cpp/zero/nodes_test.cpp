// ZeRO across nodes. A layout has a letter for each rank, which names its node. zero_test.cpp runs
// its float64 reference on such layouts too.
#include "zero/nodes.h"

#include <cmath>

#include "math/norm.h"
#include "support/sites.h"
#include "support/watched_rank.h"
#include "support/zero_model.h"

namespace halfstep::test {
namespace {

zero::Nodes nodes_of(std::string_view layout) {
  return zero::Nodes(std::vector<u64>(layout.begin(), layout.end()));
}

TEST(Nodes, RelaysShareTheRemoteOwnersEvenly) {
  for (const std::string_view layout : {"aabb", "abcabcabc", "aaaaab", "abbcccbca"}) {
    const zero::Nodes nodes = nodes_of(layout);
    for (int node = 0; node < nodes.count(); ++node) {
      Sizes loads(nodes.on(node).size());
      for (int owner = 0; owner < std::ssize(layout); ++owner) {
        const int relay = nodes.relay(node, owner);
        ASSERT_EQ(layout[relay], layout[nodes.on(node)[0]]);
        EXPECT_EQ(relay == owner, layout[relay] == layout[owner]);
        ++loads[nodes.local_rank(relay)];
      }
      EXPECT_LE(std::ranges::max(loads) - std::ranges::min(loads), 1) << layout;
    }
  }
}

TEST(Nodes, OnEqualNodesARelayHasItsOwnersLocalRank) {
  for (int owner = 0; owner < 9; ++owner) {
    for (int node = 0; node < 3; ++node) {
      EXPECT_EQ(nodes_of("aaabbbccc").relay(node, owner), 3 * node + owner % 3);
      EXPECT_EQ(nodes_of("abcabcabc").relay(node, owner), node + owner / 3 * 3);
    }
  }
}

/// One parameter under ZeRO on the layout's nodes.
struct OnNodes {
  OnNodes(const Target& target, const std::shared_ptr<Communicator>& ranks, std::string_view layout,
          Zero zero, DType dtype, std::int64_t blocks_per_rank = 1)
      : elements(blocks_per_rank * math::kBlock * ranks->size()),
        p{"p", {target, dtype, {elements}}, {target, dtype, {elements}}},
        optimizer({{.parameters = {p}}}, {.loss_scale = 1.0}) {
    optimizer.distribute({.group = ranks, .zero = on_node(std::move(zero), layout, *ranks)});
  }

  void backward(const Values& gradient) {
    p.gradient.upload(gradient);
    optimizer.lend_gradient(0, {p.gradient.view(), std::make_shared<char>()});
    optimizer.end_backward();
  }

  std::int64_t elements;
  Param p;
  Optimizer optimizer;
};

/// The bytes that all ranks send to other nodes for each element: in backward, and in the step.
Values crossing(std::string_view layout, std::string_view told, const Zero& zero, DType dtype) {
  std::array<std::atomic<std::size_t>, 2> bytes{};
  constexpr std::int64_t kBlocksPerRank = 3;
  run_ranks(static_cast<int>(layout.size()), [&](const Rank& rank) {
    const auto watched = std::make_shared<Watched>(rank);
    OnNodes model(cpu_target(), watched, told, zero, dtype, kBlocksPerRank);
    std::size_t phase = 0;
    watched->watch = [&](const Exchange& exchange) {
      for (std::size_t peer = 0; peer < layout.size(); ++peer) {
        if (layout[peer] != layout[rank->rank()]) bytes.at(phase) += exchange.to[peer].bytes;
      }
    };
    model.backward(Values(model.elements, 1));
    phase = 1;
    model.optimizer.step();
    model.optimizer.wait();
  });
  const auto elements = static_cast<double>(kBlocksPerRank * math::kBlock * layout.size());
  return {static_cast<double>(bytes[0]) / elements, static_cast<double>(bytes[1]) / elements};
}

TEST(ZeroNodes, EachElementCrossesOnceToEachNodeEachWay) {
  using enum DType;
  const Zero zero{.stage = 2, .bucket_bytes = 100000};
  const std::string_view two_of_8 = "aaaaaaaabbbbbbbb";
  // With no names the threads have one host name, and each rank sends to each owner.
  EXPECT_TRUE(same(crossing(two_of_8, "", zero, bfloat16), {16, 16}));
  EXPECT_TRUE(same(crossing(two_of_8, two_of_8, zero, bfloat16), {4, 2}));
  const std::string_view uneven = "abacabac";
  EXPECT_TRUE(
      same(crossing(uneven, uneven, {.stage = 1, .overlap_gather = true}, float16), {8, 4}));
  EXPECT_TRUE(same(crossing(uneven, uneven, zero, float32), {16, 8}));
  // A rank that is alone on its node has nothing to sum, and sends 16 bits.
  EXPECT_TRUE(same(crossing("abc", "abc", zero, bfloat16), {4, 4}));
}

TEST(ZeroNodes, WithoutTagsAnExchangeCarriesOneMessageOutOfTheNodeAndTheNextWithinIt) {
  run_ranks(4, [](const Rank& rank) {
    const auto watched = std::make_shared<Watched>(rank);
    const Zero zero{.stage = 2, .bucket_bytes = 8 * math::kBlock};
    OnNodes model(cpu_target(), watched, "aabb", zero, DType::bfloat16, 3);
    std::string links;
    watched->watch = [&](const Exchange& exchange) {
      const bool within = exchange.to[rank->rank() ^ 1].bytes > 0;
      const bool across = exchange.to[rank->rank() ^ 2].bytes > 0;
      links += within && across ? "both " : within ? "within " : "across ";
    };
    model.backward(Values(model.elements, 1));
    EXPECT_EQ(std::exchange(links, {}), "within both both across ");
    model.optimizer.step();
    EXPECT_EQ(links, "across both both within ");
  });
}

TEST(ZeroNodes, WithoutTagsAnOptimizerThatGoesInTheMiddleOfBackwardStartsNoExchange) {
  run_ranks(4, [](const Rank& rank) {
    std::int64_t calls = 0;
    {
      OnNodes model(cpu_target(), rank, "aabb", {.stage = 2}, DType::float32);
      model.optimizer.gradient_ready(0, model.p.gradient.view());
      calls = rank->traffic.calls;
    }
    EXPECT_EQ(rank->traffic.calls, calls);
  });
}

TEST(ZeroNodes, TheMeanOfRandomGradientsIsRoundedAsOnOneNode) {
  const std::string_view layout = "abaabb";
  run_ranks(6, [&](const Rank& rank) {
    for (const DType dtype : kFloatingTypes) {
      OnNodes model(cpu_target(), rank, layout, {.stage = 2, .bucket_bytes = 30000}, dtype);
      const auto gradient = [&](int r) {
        return rounded(dtype, Random(r + 1).spread(model.elements, -12, 3));
      };
      Values sums(model.elements), magnitudes(model.elements);
      for (int r = 0; r < 6; ++r) {
        const Values terms = gradient(r);
        for (std::size_t e = 0; e < terms.size(); ++e) {
          sums[e] += terms[e];
          magnitudes[e] += std::abs(terms[e]);
        }
      }
      model.backward(gradient(rank->rank()));
      const Values mean = Buffer(cpu_target(), model.optimizer.mean_gradient(0).value()).download();
      // Each of the additions and the division may round once.
      const double sum_error = size_of(dtype) == 2 ? 0x1p-24 : 0x1p-52;
      const double kept_error = dtype == DType::float64 ? 0 : 0x1p-24;
      std::size_t wrong = 0;
      for (std::size_t e = 0; e < mean.size(); ++e) {
        const double limit = sum_error * magnitudes[e] + kept_error * std::abs(sums[e] / 6);
        wrong += std::abs(mean[e] - sums[e] / 6) <= limit ? 0 : 1;
      }
      EXPECT_EQ(wrong, 0U) << to_string(dtype);
    }
  });
}

TEST(ZeroNodes, EqualFloat32GradientsAreTheirOwnMeanUpToTheLargest) {
  run_ranks(5, [](const Rank& rank) {
    OnNodes model(cpu_target(), rank, "aaabb", {.stage = 1}, DType::float32);
    Values gradient = rounded(DType::float32, Random(1).spread(model.elements, -140, 120));
    gradient[0] = std::numeric_limits<float>::max();
    model.backward(gradient);
    const Tensor mean = model.optimizer.mean_gradient(0).value();
    EXPECT_TRUE(same(Buffer(cpu_target(), mean).download(), gradient));
  });
}

TEST_P(Threads, ZeroAcrossNodesGivesTheBitsOfOneProcess) {
  struct Case {
    std::string_view layout;
    Zero zero;
    bool announce;
  };
  constexpr std::int64_t kSmall = ZeroModel::kSmallBuckets;
  std::vector<Case> cases{
      {"abab", {.stage = 2, .overlap_gather = true, .bucket_bytes = kSmall}, true}};
  if (target().device.type == DeviceType::cpu) {
    cases.push_back({"aabb", {.stage = 1}, false});
    cases.push_back({"abbb", {.stage = 1, .overlap_gather = true, .bucket_bytes = 1024}, true});
    cases.push_back({"abcaacb", {.stage = 2, .bucket_bytes = kSmall}, false});
    // The second set lies on one node, and the third has a node for each rank.
    cases.push_back({"aabbccccdefg", {.stage = 2, .group_size = 4}, true});
  }
  for (const Case& c : cases) {
    run(static_cast<int>(c.layout.size()), [&](const Rank& rank) {
      const Parallel parallel{.group = rank, .zero = on_node(c.zero, c.layout, *rank)};
      EXPECT_TRUE(same(two_steps(target(), parallel, c.announce), two_steps_alone())) << c.layout;
    });
  }
}

TEST(ZeroNodes, ShardsAndWholeTensorRulesAreAsOnOneNode) {
  run_ranks(5, [](const Rank& rank) {
    for (const char* rule : {"adamw", "external"}) {
      ZeroModel direct(cpu_target(), 0, rule), relayed(cpu_target(), 0, rule);
      const Zero zero{.stage = 2, .bucket_bytes = ZeroModel::kSmallBuckets};
      direct.optimizer.distribute({.group = rank, .zero = zero});
      relayed.optimizer.distribute({.group = rank, .zero = on_node(zero, "abaab", *rank)});
      EXPECT_EQ(relayed.optimizer.shard_signature(), direct.optimizer.shard_signature());
      for (ZeroModel* model : {&direct, &relayed}) {
        model->backward(rank->rank());
        model->step();
      }
      const Values expected = direct.outcome();
      EXPECT_TRUE(same(relayed.outcome(), expected)) << rule;
    }
  });
}

TEST(ZeroNodes, FaultsAreThoseOfTheRankThatSentThemAndNotOfItsRelay) {
  for (const int stage : {1, 2}) {
    run_ranks(4, [stage](const Rank& rank) {
      OnNodes model(cpu_target(), rank, "aabb", {.stage = stage}, DType::bfloat16);
      const auto backward = [&](int faulty_rank) {
        Values values(model.elements, 1);
        if (rank->rank() == faulty_rank) {
          values.front() = values.back() = kNan;
          values[math::kBlock] = -kInf;
        }
        model.backward(values);
      };
      backward(0);
      model.optimizer.discard_gradients();
      backward(3);
      model.optimizer.step();
      const Report report = model.optimizer.report().value();
      EXPECT_TRUE(report.skipped && same(model.p.weight.download(), Values(model.elements, 0)));
      ASSERT_EQ(report.non_finite.size(), 1U);
      const NonFinite& fault = report.non_finite[0];
      EXPECT_TRUE(fault.rank == 3 && fault.nans == 2 && fault.infs == 1);
    });
  }
}

TEST(ZeroNodes, EachDataGroupFindsItsOwnNodes) {
  // The even ranks have two on each node, and the odd ones have three on one of theirs.
  const std::string_view layout = "aaaababb";
  const std::array halves{thread_ranks(4), thread_ranks(4)};
  run_ranks(8, [&](const Rank& rank) {
    const int r = rank->rank();
    const Sizes shape{8 * math::kBlock};
    const auto make = [&](const char* name) {
      return Param{
          name, {cpu_target(), DType::float32, shape}, {cpu_target(), DType::float32, shape}};
    };
    const Param dense = make("dense"), expert = make("expert");
    const Hyperparameters descent{.lr = 1, .weight_decay = 0};
    Optimizer optimizer({{.hyperparameters = descent, .parameters = {dense}},
                         {.hyperparameters = descent, .parameters = {expert}}},
                        {.rule = "sgd"});
    const Zero zero = on_node({.stage = 2, .bucket_bytes = 50000}, layout, *rank);
    optimizer.distribute({rank, rank, {nullptr, halves.at(r % 2)[r / 2]}, zero},
                         {{}, {.instance = r % 2}});
    dense.gradient.fill(r);
    expert.gradient.fill(r);
    if (r % 2 == 0) {  // So the odd ranks catch up in one of their data groups only.
      optimizer.gradient_ready(1, expert.gradient.view());
      optimizer.gradient_ready(0, dense.gradient.view());
    }
    optimizer.step();
    EXPECT_TRUE(same(dense.weight.download(), Values(shape[0], -3.5)));
    EXPECT_TRUE(same(expert.weight.download(), Values(shape[0], -3 - r % 2)));
  });
}

}  // namespace
}  // namespace halfstep::test

// Ownership and fingerprints, over random layouts.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "support/setup_cost.h"
#include "support/sites.h"
#include "support/tilings.h"

namespace halfstep::test {
namespace {

// A float32 square is rounded once, by at most 2^-24, and so is each of a short run of sums.
constexpr double kNormTolerance = 1e-6;

/// A model, and what each rank holds of it.
struct Model {
  struct Whole {
    Tiling tiling;
    DType dtype;
    Values gradient;
  };
  struct Holding {
    std::size_t whole;
    Tile tile;
  };

  /// Every tile is on some rank. The other ranks hold a replica of a tile, or nothing.
  Model(Random& random, int ranks) : held(ranks) {
    for (std::size_t w = 0; w < 3; ++w) {
      const Tiling tiling(random, 1 + static_cast<int>(below(random, ranks)));
      const DType dtype = kFloatingTypes.at(below(random, 4));
      wholes.push_back({tiling, dtype, rounded(dtype, random.uniform(tiling.count, 4))});
      const std::int64_t first = below(random, ranks);
      const std::int64_t tiles = std::ssize(tiling.tiles);
      for (std::int64_t i = 0; i < ranks; ++i) {
        const std::int64_t pick = i < tiles ? i : below(random, tiles + 1);
        if (pick == tiles) continue;
        auto& list = held[(first + i) % ranks];
        list.insert(list.begin() + below(random, std::ssize(list) + 1), {w, tiling.tiles[pick]});
      }
    }
  }

  std::vector<Whole> wholes;
  std::vector<std::vector<Holding>> held;
};

struct Local {
  Local(const Target& target, const Model& model, int rank, double norm_type) {
    std::vector<Parameter> parameters;
    for (const auto& [w, tile] : model.held[rank]) {
      const Model::Whole& whole = model.wholes[w];
      const Param& p = params.emplace_back(Param{"tensor" + std::to_string(w),
                                                 {target, whole.dtype, tile.shape},
                                                 {target, whole.dtype, tile.shape}});
      p.gradient.upload(tile.of(whole.gradient));
      parameters.push_back(p);
      placements.push_back(tile.placement);
    }
    Options options{.max_grad_norm = 1, .norm_type = norm_type, .loss_scale = 1.0};
    if (target.tweak) target.tweak(options);
    optimizer.emplace(std::vector<Group>{{.parameters = parameters}}, options);
  }

  std::vector<Param> params;
  std::vector<Placement> placements;
  std::optional<Optimizer> optimizer;
};

TEST_P(Threads, AnyTilingHasTheUnsplitNormAndUpdate) {
  const int seeds = target().device.type == DeviceType::cpu ? 300 : 12;
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    Random random(seed);
    const int ranks = 1 + static_cast<int>(below(random, 8));
    const double p = std::array{1.0, 2.0, 3.0, kInf}.at(seed % 4);
    const Model model(random, ranks);

    Model unsplit = model;
    unsplit.held = {{}};
    Values all;
    for (std::size_t w = 0; w < model.wholes.size(); ++w) {
      Sizes elements(model.wholes[w].tiling.count);
      std::iota(elements.begin(), elements.end(), 0);
      unsplit.held[0].push_back({w, {{}, model.wholes[w].tiling.shape, elements}});
      all = joined(all, model.wholes[w].gradient);
    }
    Local alone(cpu_target(), unsplit, 0, p);
    const double norm_alone = step(*alone.optimizer).grad_norm;

    Values norms(ranks);
    run(ranks, [&](const Rank& rank) {
      SCOPED_TRACE(seed);
      Local local(target(), model, rank->rank(), p);
      local.optimizer->distribute({.group = rank}, local.placements);
      const auto each = local.optimizer->grad_norms();
      norms[rank->rank()] = step(*local.optimizer).grad_norm;
      for (std::size_t i = 0; i < local.params.size(); ++i) {
        const auto& [w, tile] = model.held[rank->rank()][i];
        EXPECT_TRUE(near({each.at(i).value_or(kNan)}, {norm_of(model.wholes[w].gradient, p)}, 0,
                         kNormTolerance));
        if (tile.elements.empty()) continue;
        const Values moment = Buffer(target(), local.optimizer->state(i)->moments[0]).download();
        const Values expected = Buffer(target(), alone.optimizer->state(w)->moments[0]).download();
        EXPECT_TRUE(near(moment, tile.of(expected), 0, kNormTolerance));
      }
    });
    EXPECT_TRUE(same(norms, Values(ranks, norms[0]))) << seed;
    EXPECT_TRUE(near({norms[0], norms[0]}, {norm_of(all, p), norm_alone}, 0, kNormTolerance))
        << seed;
  }
}

void expect_refusal(const Model& model, const std::vector<std::string>& words, int seed) {
  run_ranks(static_cast<int>(model.held.size()), [&](const Rank& rank) {
    Local local(cpu_target(), model, rank->rank(), 2);
    const auto set_up = [&] { local.optimizer->distribute({.group = rank}, local.placements); };
    EXPECT_TRUE(contains(error_from<ArgumentError>(set_up), words)) << seed;
  });
}

TEST(Tilings, AGapOrAnOverlapAnywhereIsRefusedOnEveryRank) {
  int tried = 0;
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    Random random(seed);
    const Model model(random, 2 + static_cast<int>(below(random, 7)));
    const std::size_t w = below(random, 3);
    const Tiling& tiling = model.wholes[w].tiling;
    const Tile& tile = tiling.tiles[below(random, std::ssize(tiling.tiles))];
    const std::int64_t size = std::ssize(tile.elements);
    if (size == 0 || size == tiling.count) continue;
    ++tried;
    const std::string name = "tensor" + std::to_string(w);

    Model gap = model;
    for (auto& list : gap.held) {
      std::erase_if(
          list, [&](const auto& h) { return h.whole == w && h.tile.elements == tile.elements; });
    }
    expect_refusal(gap, {"no rank holds", name}, seed);

    // One more rank holds one element of the tile or, if that would be a replica, the whole.
    const std::int64_t element = tile.elements[below(random, size)];
    const Range range = size > 1 ? Range{element, element + 1} : Range{0, tiling.count};
    Tile extra{{.global_shape = tiling.shape, .flat = range}, {range.size()}, Sizes(range.size())};
    std::iota(extra.elements.begin(), extra.elements.end(), range.begin);
    Model overlap = model;
    overlap.held.push_back({{w, extra}});
    expect_refusal(overlap, {"overlap", name}, seed);
  }
  EXPECT_GT(tried, 80);
}

TEST(Tilings, AGapIsNotMadeUpForByAnOverlapOfTheSameSize) {
  run_ranks(2, [](const Rank& rank) {
    const Buffer weight(cpu_target(), DType::float32, {4});
    Optimizer optimizer({{.parameters = {{"w", weight.view()}}}});
    const Placement part = slice(8, 3 * rank->rank(), 3 * rank->rank() + 4);
    const std::string error =
        error_from<ArgumentError>([&] { optimizer.distribute({.group = rank}, {part}); });
    EXPECT_TRUE(contains(error, {"overlap"}) || contains(error, {"no rank holds"})) << error;
  });
}

TEST_P(Threads, FlatPartsOfAnUnknownShapeMakeOneTensor) {
  run(3, [](const Rank& rank) {
    const int r = rank->rank();
    const Param p = param("flat", std::array{Values{1, 2}, Values{}, Values{2, 4}}.at(r));
    const Range range = std::array{Range{0, 2}, Range{0, 0}, Range{2, 4}}.at(r);
    Optimizer optimizer = build({{.parameters = {p}}});
    optimizer.distribute({.group = rank}, {{.global_shape = Sizes{-1}, .flat = range}});
    EXPECT_EQ(step(optimizer).grad_norm, 5);
  });
}

TEST(Setup, BytesPerRankDoNotGrowWithRanksTimesParameters) {
  for (const int ways : {1, 2}) {
    const auto cost_of_tensors = [ways](int ranks) {
      return simulate_setup({ranks, ways, ways, 400}).most.bytes -
             simulate_setup({ranks, ways, ways, 10}).most.bytes;
    };
    // Sixteen times the ranks. The busiest is allowed for, since names spread unevenly.
    EXPECT_LE(cost_of_tensors(64), 2 * cost_of_tensors(4)) << ways;
  }
}

TEST_P(Threads, FingerprintsOfPartsAddUpToThatOfTheWhole) {
  const int seeds = target().device.type == DeviceType::cpu ? 200 : 20;
  for (int seed = 0; seed < seeds; ++seed) {
    Random random(seed);
    const Tiling tiling(random, 6);
    const DType dtype = kFloatingTypes.at(seed % 4);
    const Values values = random.uniform(tiling.count);
    const Buffer whole(cpu_target(), dtype, tiling.shape);
    whole.upload(values);
    std::uint64_t sum = 0;
    for (const Tile& tile : tiling.tiles) {
      const Buffer part(target(), dtype, tile.shape);
      part.upload(tile.of(values));
      sum += fingerprint(part.view(), tile.placement);
    }
    EXPECT_EQ(sum, fingerprint(whole.view())) << seed;
  }
}

TEST_P(Threads, AFingerprintDependsOnValuesAndTheirPlacesButNotOnStrides) {
  for (const DType dtype : kFloatingTypes) {
    Values values = Random(1).uniform(5 * 67);
    const Buffer dense(cpu_target(), dtype, {5, 67}), room(target(), dtype, {1000});
    dense.upload(values);
    for (const Sizes& strides : {Sizes{67, 1}, Sizes{1, 5}, Sizes{150, 2}, Sizes{70, 1}}) {
      const Buffer view = room.strided({5, 67}, strides, 3);
      view.upload(values);
      EXPECT_EQ(fingerprint(view.view()), fingerprint(dense.view()));
    }
    const std::uint64_t before = fingerprint(dense.view());
    std::swap(values[0], values[1]);
    dense.upload(values);
    EXPECT_NE(fingerprint(dense.view()), before);
  }
}

TEST(Fingerprints, AreTheSameOnEveryInstructionSetAndNumberOfThreads) {
  std::vector<std::uint64_t> words(300001);
  Random random(2);
  for (std::uint64_t& word : words) word = random.bits();
  const int threads_before = omp_get_max_threads();
  for (const DType dtype : kFloatingTypes) {
    const TensorView view{words.data(), dtype, {std::ssize(words) * 8 / int(size_of(dtype)) - 1}};
    const std::uint64_t expected = fingerprint(view);
    for (const std::string& isa : backends().cpu_available) {
      const ForcedIsa forced(isa);
      for (const int threads : {1, 3}) {
        omp_set_num_threads(threads);
        EXPECT_EQ(fingerprint(view), expected) << isa << threads;
      }
    }
  }
  omp_set_num_threads(threads_before);
}

TEST(Fingerprints, ChangeWithEverySingleBit) {
  std::array<std::uint64_t, 9> words{};
  for (const DType dtype : kFloatingTypes) {
    const TensorView view{words.data(), dtype, {72 / static_cast<int>(size_of(dtype))}};
    const std::uint64_t before = fingerprint(view);
    for (int bit = 0; bit < 64 * 9; ++bit) {
      words.at(bit / 64) = std::uint64_t{1} << bit % 64;
      EXPECT_NE(fingerprint(view), before) << bit;
      words = {};
    }
  }
}

TEST_P(Threads, OneFlippedBitIsFoundAndNamedOnEveryRank) {
  run(6, [](const Rank& rank) {
    const int r = rank->rank();
    const Param dense = param("dense", Values(70, 1)), split = param("split", Values(4, r % 2));
    const Param expert = param("expert", Values(4, r % 3));
    Placement half = slice(8, r % 2 * 4, r % 2 * 4 + 4);
    half.name = "split";
    const auto held = [](const Param& p, const Placement& placement) {
      return Held{placement, {{"weight", p.weight.view()}, {"exp_avg", p.gradient.view()}}};
    };
    const std::vector<Held> all{held(dense, {.name = "dense"}), held(split, half),
                                held(expert, {.name = "expert", .instance = r % 3})};
    EXPECT_TRUE(check_replicas(*rank, all).empty());

    const auto expect_found = [&](int culprit, const Buffer& buffer, const Mismatch& expected) {
      const Values before = buffer.download();
      Values after = before;
      after.back() += 0x1P-23;
      if (r == culprit) buffer.upload(after);
      const std::vector<Mismatch> found = check_replicas(*rank, all);
      buffer.upload(before);
      ASSERT_EQ(found.size(), 1U) << expected.name;
      EXPECT_TRUE(contains(found[0].name, {expected.name}));
      EXPECT_EQ(found[0].label, expected.label);
      EXPECT_EQ(found[0].ranks, expected.ranks);
    };
    expect_found(0, dense.weight, {"dense", "weight", {0}});
    expect_found(3, split.gradient, {"split", "exp_avg", {3}});
    expect_found(5, expert.weight, {"expert", "weight", {2, 5}});  // Two have no majority.
  });
}

}  // namespace
}  // namespace halfstep::test

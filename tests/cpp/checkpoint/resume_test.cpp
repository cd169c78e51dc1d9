// What is saved comes back exactly, in any layout.
#include "common.h"
#include "support/float_modes.h"
#include "support/tilings.h"
#include "support/zero_model.h"

#ifdef HALFSTEP_TESTS_HAVE_CUDA
#include "support/cuda.h"
#endif

namespace halfstep::test {
namespace {

/// One parameter, "w", and its optimizer.
struct Learner {
  Learner(const Target& on, DType dtype, const Sizes& shape, Options options = {.loss_scale = 1.0},
          bool transposed = false)
      : target(on),
        param{"w", weight_of(on, dtype, shape, transposed), {on, dtype, shape}},
        optimizer({{.parameters = {param}}}, tweaked(on, std::move(options))) {}

  static Buffer weight_of(const Target& target, DType dtype, const Sizes& shape, bool transposed) {
    Sizes strides(shape.size(), 1);
    for (std::size_t d = 1; d < shape.size(); ++d) {
      strides[d] = strides[d - 1] * std::max<i64>(shape[d - 1], 1);
    }
    return Buffer(target, dtype, shape).strided(shape, transposed ? strides : Sizes{});
  }
  static Options tweaked(const Target& target, Options options) {
    if (target.tweak) target.tweak(options);
    return options;
  }

  void step(const Values& gradient) {
    param.gradient.upload(scaled(gradient, optimizer.begin_backward()));
    optimizer.set_gradient(0, param.gradient.view());
    optimizer.step({.threads = 1});
  }
  /// The weight, its master and moments, and last its count of steps.
  std::vector<Values> state() {
    const auto read = [this](const Tensor& tensor) { return Buffer(target, tensor).download(); };
    const ParameterState whole = optimizer.whole_state(0).value();
    return {param.weight.download(), read(optimizer.master(0)), read(whole.moments[0]),
            read(whole.moments[1]), read(whole.step)};
  }
  Contents contents() { return {.optimizer = &optimizer, .threads = 1}; }

  Target target;
  Param param;
  Optimizer optimizer;
};

/// Gives each tile of a random tiling to one rank, to two replicas, or to two that share it by
/// ZeRO.
void in_random_layout(const Site& site, Random& random, const Sizes& shape, DType dtype,
                      const std::function<void(Learner&, const Tile&)>& body) {
  const Tiling tiling(random, 3, shape);
  const i64 kind = below(random, 4);
  const int copies = kind == 0 ? 1 : 2;
  const bool transposed = below(random, 2) == 0;
  std::vector<std::vector<Rank>> data(tiling.tiles.size());
  for (auto& ranks : data) ranks = site.ranks(copies);
  run_ranks(site.ranks(copies * std::ssize(data)), [&](const Rank& rank) {
    const Tile& tile = tiling.tiles[rank->rank() / copies];
    Learner learner(site.target, dtype, tile.shape, {.loss_scale = 1.0}, transposed);
    Parallel parallel{rank};
    if (kind >= 2) {
      parallel.data = data[rank->rank() / copies][rank->rank() % copies];
      parallel.zero.stage = 1;
    }
    learner.optimizer.distribute(parallel, {tile.placement});
    body(learner, tile);
  });
}

TEST_P(Checkpoints, AnyLayoutLoadsIntoAnyOther) {
  const int seeds = target().device.type == DeviceType::cpu ? 64 : 4;
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = kFloatingTypes.at(below(random, 4));
    // ZeRO cuts only tensors of several blocks.
    const Sizes shape = seed % 4 == 3 ? Sizes{3, 50 + below(random, 9), 70} : small_shape(random);
    Learner unsplit(cpu_target(), dtype, shape);
    const auto count = static_cast<std::size_t>(unsplit.param.weight.view().elements());
    const Values start = random.uniform(count);
    const Values gradient = random.uniform(count);
    unsplit.param.weight.upload(start);
    unsplit.step(gradient);
    const auto expected = unsplit.state();

    const Scratch folder;
    in_random_layout(GetParam(), random, shape, dtype, [&](Learner& learner, const Tile& tile) {
      learner.param.weight.upload(tile.of(start));
      learner.step(tile.of(gradient));
      save(folder, learner.contents());
    });
    in_random_layout(GetParam(), random, shape, dtype, [&](Learner& learner, const Tile& tile) {
      load(folder, learner.contents());
      const auto state = learner.state();
      for (int i = 0; i < 4; ++i) EXPECT_TRUE(same(state[i], tile.of(expected[i]))) << i;
      EXPECT_TRUE(same(state[4], {1}));
    });
    verify_checkpoint(folder);
    const Path file = folder / "model.safetensors";
    export_model(folder, file);
    EXPECT_TRUE(same(array_in(file, "w"), expected[0]));
    export_model(folder, file, DType::float64);
    EXPECT_TRUE(same(array_in(file, "w"), expected[1]));
  }
}

TEST_P(Checkpoints, ARunGoesOnBitForBitWithAnotherSizeOfZero) {
  static const Values unbroken = [] {
    ZeroModel model(cpu_target(), 0);
    for (int t = 0; t < 2; ++t) {
      model.backward(t, false);
      model.step();
    }
    return model.outcome();
  }();
  const Scratch folder;
  run(3, [&](const Rank& rank) {
    ZeroModel model(target(), 0);
    model.optimizer.distribute({.group = rank, .zero = {.stage = 2, .overlap_gather = true}});
    model.backward(0);
    model.step();
    BackgroundSave pending(folder, {&model.optimizer});
    model.backward(5);
    model.step();
    pending.wait();
    model.optimizer.wait();
  });
  for (const int ranks : {1, 2}) {
    run(ranks, [&](const Rank& rank) {
      ZeroModel model(target(), 7);
      if (ranks > 1) model.optimizer.distribute({.group = rank, .zero = {.stage = 1}});
      load(folder, {&model.optimizer});
      model.backward(1, false);
      model.step();
      EXPECT_TRUE(same(model.outcome(), unbroken)) << ranks;
    });
  }
}

TEST_P(Checkpoints, ARunGoesOnBitForBitAcrossAnOverflow) {
  const auto make = [] {
    const LossScaleSettings settings{.init_scale = 64, .growth_interval = 2, .hysteresis = 2};
    return Learner(target(), DType::float16, {3},
                   {.loss_scale = std::make_shared<DynamicLossScale>(settings)});
  };
  const Scratch folder;
  Learner unbroken = make();
  unbroken.optimizer.set_lr(0.03);
  save(folder, unbroken.contents());
  for (const double first : {0.1, kInf, kInf, 0.2, 0.3, 0.4}) {
    Learner resumed = make();
    load(folder, resumed.contents());
    for (Learner* learner : {&unbroken, &resumed}) learner->step({first, -0.7, 1e-3});
    EXPECT_EQ(resumed.state(), unbroken.state());
    EXPECT_EQ(resumed.optimizer.loss_scale(), unbroken.optimizer.loss_scale());
    EXPECT_EQ(resumed.optimizer.run_state().steps, unbroken.optimizer.run_state().steps);
    save(folder, resumed.contents());
  }
}

TEST_P(Checkpoints, ABackgroundSaveHoldsTheStateAtTheCall) {
  const Scratch folder;
  Learner learner(target(), DType::bfloat16, {2});
  learner.step({1, 2});
  const auto at_call = learner.state();
  BackgroundSave pending(folder, learner.contents());
  learner.step({3, -4});
  pending.wait();
  load(folder, learner.contents());
  EXPECT_EQ(learner.state(), at_call);
}

TEST_P(Checkpoints, WithoutMomentsOnlyMastersChange) {
  const Scratch folder;
  Learner source(target(), DType::bfloat16, {2});
  Learner learner(target(), DType::bfloat16, {2});
  source.step({1, 2});
  for (int t = 0; t < 2; ++t) learner.step({-3, 4});
  auto expected = learner.state();
  save(folder, source.contents(), {.moments = false});
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { load(folder, learner.contents()); }),
                       {"without moments"}));
  EXPECT_EQ(learner.state(), expected);
  load(folder, learner.contents(), {.moments = false});
  std::ranges::copy_n(source.state().begin(), 2, expected.begin());
  EXPECT_EQ(learner.state(), expected);
}

#ifdef HALFSTEP_TESTS_HAVE_CUDA
TEST(Resume, TensorsAreReadAndWrittenBehindTheStreamsWork) {
  if (cuda_devices() == 0) GTEST_SKIP();
  const Scratch folder;
  const Buffer weight(cuda_target(false), DType::float32, {4});
  const Buffer ones(cuda_target(false), DType::float32, {4});
  ones.fill(1);
  const Stream stream = make_stream();
  const Contents contents{.tensors = {{{"w"}, weight.view()}}, .stream = stream.get()};
  must(cudaMemcpyAsync(weight.view().data, ones.view().data, 16, cudaMemcpyDefault, stream.get()));
  save(folder, contents);
  must(cudaMemsetAsync(weight.view().data, 0, 16, stream.get()));
  load(folder, contents);
  EXPECT_TRUE(same(weight.download(), {1, 1, 1, 1}));
}
#endif

TEST(Resume, TheCallersFloatModeChangesNothing) {
  const Scratch folder;
  const Hyperparameters settings{.lr = 0.3, .beta1 = 0.1, .beta2 = 0.7};
  for (const Conditions& conditions : kConditions) {
    Learner source(cpu_target(), DType::float16, {2});
    Learner learner(cpu_target(), DType::float16, {2});
    source.optimizer.set_hyperparameters(0, settings);
    source.step({1, 1e-6});
    {
      const Under under(conditions);
      save(folder, source.contents());
      load(folder, learner.contents());
    }
    EXPECT_EQ(learner.optimizer.hyperparameters(0), settings) << conditions.name;
    EXPECT_EQ(learner.state(), source.state()) << conditions.name;
  }
}

// Its runs of one element take several batches and segments.
TEST(Resume, ColumnsOfALongTensorJoinAgain) {
  constexpr i64 kRows = 140'000;
  const Scratch folder;
  std::vector<float> whole(2 * kRows);
  std::iota(whole.begin(), whole.end(), 0.0F);
  run_ranks(2, [&](const Rank& rank) {
    const i64 column = rank->rank();
    save(folder, {.tensors = {{{"w", Sizes{kRows, 2}, {{}, {{column, column + 1}}}},
                               {&whole[column], DType::float32, {kRows}, {2}}}},
                  .group = rank});
  });
  std::vector<float> loaded(whole.size());
  load(folder, {.tensors = {{{"w"}, {loaded.data(), DType::float32, {kRows, 2}}}}});
  EXPECT_TRUE(loaded == whole);
}

TEST(Resume, ARankThatLacksTheShapeLearnsItFromTheOthers) {
  const Scratch folder;
  Values whole{0, 1, 2, 3, 4, 5, 6, 7};
  save(folder, {.tensors = {{{"w"}, {whole.data(), DType::float64, {2, 4}}}}});
  const auto load_pairs = [&](const std::vector<Placement>& placements) {
    Values all(2 * placements.size());
    run_ranks(std::ssize(placements), [&](const Rank& rank) {
      load(folder,
           {.tensors = {{placements[rank->rank()], {&all[2 * rank->rank()], DType::float64, {2}}}},
            .group = rank});
    });
    return all;
  };
  const auto unknown = [](i64 at) { return Placement{"w", Sizes{-1}, {}, Range{at, at + 2}}; };
  EXPECT_EQ(load_pairs({unknown(0), unknown(2), unknown(4), unknown(6)}), whole);
  EXPECT_EQ(load_pairs({{"w", Sizes{2, 4}, {{}, {{2, 4}}}, Range{0, 2}}, unknown(2)}),
            (Values{2, 3, 6, 7}));
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { load_pairs({unknown(0), unknown(2)}); }),
                       {"[2, 4] there", "[4] here"}));
}

TEST(Resume, BuffersAndExtrasThatDifferStayWithTheirRanks) {
  const Scratch folder;
  run_ranks(2, [&](const Rank& rank) {
    double own = 10 + rank->rank();
    const TensorView view{&own, DType::float64};
    Contents contents{.has_model = true,
                      .tensors = {{{"mean"}, view, TensorKind::buffer},
                                  {{"seed"}, view, TensorKind::extra, "I64", {}, true},
                                  {{"epoch"}, view, TensorKind::extra}},
                      .group = rank};
    save(folder, contents);
    own = 0;
    contents.tensors.resize(1);
    const auto extra = load(folder, contents).extra;
    EXPECT_EQ(own, 10 + rank->rank());
    std::string seen;
    for (const ExtraTensor& e : extra) {
      seen += e.name + " " + e.stored_as + " ";
      EXPECT_EQ(*static_cast<const double*>(e.tensor.data), e.per_rank ? own : 10);
    }
    EXPECT_EQ(seen, "epoch F64 seed I64 ");
    contents.tensors[0].kind = TensorKind::weight;
    EXPECT_TRUE(contains(error_from<ArgumentError>([&] { save(folder, contents); }),
                         {"'mean'", "different values"}));
  });
}

}  // namespace
}  // namespace halfstep::test

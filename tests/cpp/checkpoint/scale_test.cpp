// What a checkpoint costs as ranks and tensors grow, counted in bytes.
#include "common.h"

namespace halfstep::test {
namespace {

struct Cost {
  std::size_t manifest;
  std::size_t traffic;  ///< The most that any rank sends and receives.
};

/// Each rank holds one element of every weight, and a buffer of its own beside each.
Cost save_and_load(int ranks, int tensors) {
  const Scratch folder;
  const auto group = thread_ranks(ranks);
  run_ranks(group, [&](const Rank& rank) {
    std::vector<float> values(tensors, static_cast<float>(rank->rank()));
    Contents contents{.has_model = true, .group = rank, .threads = 1};
    for (int t = 0; t < tensors; ++t) {
      const std::string name = "layers." + std::to_string(t);
      const TensorView view{&values[t], DType::float32, {1}};
      const Range own{rank->rank(), rank->rank() + 1};
      contents.tensors.push_back(t % 2 == 0 ? NamedTensor{{name, Sizes{ranks}, {{own}}}, view}
                                            : NamedTensor{{name}, view, TensorKind::buffer});
    }
    save(folder, contents);
    std::ranges::fill(values, -1);
    load(folder, contents);
    EXPECT_EQ(std::ranges::count(values, rank->rank()), tensors);
  });
  const auto bytes_of = [](const Rank& rank) {
    return rank->traffic.sent + rank->traffic.received;
  };
  return {file_size(folder / "manifest.json"), bytes_of(std::ranges::max(group, {}, bytes_of))};
}

TEST(Scale, NeitherTheManifestNorAnyRanksTrafficGrowsWithTensorsTimesRanks) {
  const Cost few = save_and_load(4, 400);
  const Cost many = save_and_load(32, 400);
  EXPECT_LT(many.manifest, few.manifest + 28 * 128 + 400 * 2);
  EXPECT_LT(many.traffic, 2 * few.traffic);
}

TEST(Scale, ARankWhoseNamesOverflowOneHeaderWritesSeveralFiles) {
  constexpr int kTensors = 4200;
  const Scratch folder;
  std::vector<float> values(kTensors);
  std::iota(values.begin(), values.end(), 0.0F);
  const auto expected = values;
  Contents contents;
  for (int t = 0; t < kTensors; ++t) {
    contents.tensors.push_back(
        {{std::to_string(t) + std::string(4000, 'w')}, {&values[t], DType::float32}});
  }
  save(folder, contents);
  EXPECT_EQ(listing(folder).size(), 3U);
  std::ranges::fill(values, -1);
  load(folder, contents);
  EXPECT_EQ(values, expected);
}

}  // namespace
}  // namespace halfstep::test

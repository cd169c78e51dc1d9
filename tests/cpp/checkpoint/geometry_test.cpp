// The geometry of parts, against lists of their elements.
#include "checkpoint/archive.h"
#include "common.h"
#include "layout/part_index.h"
#include "support/tilings.h"

namespace halfstep::test {
namespace {

using Runs = std::vector<std::array<i64, 3>>;

Runs runs_in(const Part& part, Range span) {
  Runs runs;
  for_each_run(part, span,
               [&](i64 local, i64 global, i64 count) { runs.push_back({local, global, count}); });
  return runs;
}

TEST(Geometry, ASpanPicksTheRunsThatReachIntoIt) {
  for (int seed = 0; seed < 300; ++seed) {
    Random random(seed);
    const Tiling tiling(random, 6);
    for (const Tile& tile : tiling.tiles) {
      const Part part = part_of(tile.placement);
      Runs runs = runs_in(part, {0, tiling.count});
      Sizes elements;
      for (const auto& [local, global, count] : runs) {
        ASSERT_EQ(local, std::ssize(elements)) << seed;
        for (i64 i = 0; i < count; ++i) elements.push_back(global + i);
        ASSERT_TRUE(count >= shortest_run(part) || local == 0 || local == runs.back()[0]) << seed;
      }
      ASSERT_EQ(elements, tile.elements) << seed;
      const i64 begin = below(random, tiling.count);
      const i64 end = begin + 1 + below(random, tiling.count - begin);
      std::erase_if(runs, [&](const auto& r) { return r[1] >= end || r[1] + r[2] <= begin; });
      ASSERT_EQ(runs_in(part, {begin, end}), runs) << seed;

      const Tile other = Tiling(random, 6, tiling.shape).tiles[0];
      ASSERT_EQ(checkpoint::overlap(part, part_of(other.placement)),
                std::ranges::find_first_of(elements, other.elements) != elements.end())
          << seed;
    }
  }
}

TEST(Geometry, TheIndexFindsEveryPartThatOverlaps) {
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const Sizes shape{1 + below(random, 9), 1 + below(random, 9), 1 + below(random, 9)};
    std::vector<Tile> tiles;
    std::vector<Ranges> bounds;
    while (tiles.size() < 40) {
      for (const Tile& tile : Tiling(random, 6, shape).tiles) {
        if (tile.elements.empty()) continue;
        tiles.push_back(tile);
        bounds.push_back(bounds_of(part_of(tile.placement)));
        ASSERT_EQ(bounds.back().back(), (Range{tile.elements.front(), tile.elements.back() + 1}));
      }
    }
    const PartIndex index(bounds);
    for (std::size_t i = 0; i < tiles.size(); i += 8) {
      const auto found = index.near(bounds[i]);
      for (std::size_t j = 0; j < tiles.size(); ++j) {
        const auto& own = tiles[i].elements;
        const bool overlaps = std::ranges::find_first_of(own, tiles[j].elements) != own.end();
        ASSERT_TRUE(!overlaps || std::ranges::binary_search(found, j)) << seed;
      }
    }
  }
}

TEST(Geometry, TheIndexLeavesOutColumnsThatLieApart) {
  const auto column = [](i64 at) {
    return bounds_of(part_of({"w", Sizes{5, 100}, {{}, {{at, at + 1}}}}));
  };
  std::vector<Ranges> bounds(100);
  for (i64 at = 0; at < 100; ++at) bounds[at] = column(at);
  EXPECT_EQ(PartIndex(bounds).near(column(37)), std::vector<std::size_t>{37});
}

TEST(Geometry, BoxesMakeUpARangeInAnyOrder) {
  for (int seed = 0; seed < 300; ++seed) {
    Random random(seed);
    const Sizes shape{1 + below(random, 5), 1 + below(random, 5), 1 + below(random, 5)};
    std::vector<std::size_t> order{0, 1, 2};
    for (int turn = 0; turn < seed % 6; ++turn) std::ranges::next_permutation(order);
    const i64 count = shape[0] * shape[1] * shape[2];
    const i64 begin = below(random, count + 1);
    const i64 end = begin + below(random, count - begin + 1);
    Sizes strides(3);
    strides[order[0]] = 1;
    strides[order[1]] = shape[order[0]];
    strides[order[2]] = shape[order[0]] * shape[order[1]];
    Sizes found;
    for (const Ranges& box : boxes_of(shape, order, {begin, end})) {
      for (i64 i = box[0].begin; i < box[0].end; ++i) {
        for (i64 j = box[1].begin; j < box[1].end; ++j) {
          for (i64 k = box[2].begin; k < box[2].end; ++k) {
            found.push_back(i * strides[0] + j * strides[1] + k * strides[2]);
          }
        }
      }
    }
    std::ranges::sort(found);
    Sizes expected(end - begin);
    std::iota(expected.begin(), expected.end(), begin);
    ASSERT_EQ(found, expected) << seed;
  }
}

}  // namespace
}  // namespace halfstep::test

// Random ways to cut a tensor into parts, each with the elements that it holds written out.
#pragma once

#include <halfstep/placement.h>

#include <numeric>

#include "support/target.h"

namespace halfstep::test {

struct Tile {
  Placement placement;
  Sizes shape;     ///< Of the local tensor.
  Sizes elements;  ///< Its elements' row-major indices in the whole.

  [[nodiscard]] Values of(const Values& whole) const {
    Values part;
    part.reserve(elements.size());
    for (const std::int64_t element : elements) part.push_back(whole[element]);
    return part;
  }
};

inline std::int64_t below(Random& random, std::int64_t limit) {
  return static_cast<std::int64_t>((random.bits() >> 16) % limit);
}

inline Sizes small_shape(Random& random) {
  Sizes shape(below(random, 4));
  for (std::int64_t& size : shape) size = 1 + below(random, 7);
  return shape;
}

class Tiling {
 public:
  /// At most `most` tiles.
  Tiling(Random& random, int most) : Tiling(random, most, small_shape(random)) {}
  Tiling(Random& random, int most, Sizes whole) : shape(std::move(whole)) {
    Box all;
    for (const std::int64_t size : shape) {
      count *= size;
      Sizes& indices = all.emplace_back(size);
      std::iota(indices.begin(), indices.end(), 0);
    }
    cut(random, all, most);
  }

  Sizes shape;
  std::int64_t count = 1;
  std::vector<Tile> tiles;

 private:
  using Box = std::vector<Sizes>;  // The indices along each dimension.

  void cut(Random& random, const Box& box, int most) {
    const std::int64_t kind = below(random, 8);
    if (most == 1 || kind == 0) {
      tiles.push_back(tile(box, below(random, 2) == 0));
    } else if (box.empty() || kind <= 2) {
      cut_flat(random, tile(box, false), most);
    } else {
      const std::size_t d = kind == 3 ? 0 : below(random, std::ssize(box));
      const std::int64_t at = kind == 3 ? 1 : below(random, std::ssize(box[d]) + 1);
      const std::int64_t block = 1 + below(random, 2);
      Box sides[2] = {box, box};
      for (Box& side : sides) side[d].clear();
      for (std::int64_t i = 0; i < std::ssize(box[d]); ++i) {
        sides[kind >= 6 ? i / block % 2 : (i < at ? 0 : 1)][d].push_back(box[d][i]);
      }
      cut(random, sides[0], most / 2);
      cut(random, sides[1], most - most / 2);
    }
  }

  void cut_flat(Random& random, const Tile& whole, int pieces) {
    const std::int64_t size = std::ssize(whole.elements);
    for (std::int64_t begin = 0; pieces-- > 0;) {
      const std::int64_t end = pieces == 0 ? size : begin + below(random, size - begin + 1);
      tiles.push_back({whole.placement,
                       {end - begin},
                       {whole.elements.begin() + begin, whole.elements.begin() + end}});
      tiles.back().placement.flat = Range{begin, end};
      begin = end;
    }
  }

  /// With `squeeze`, one position along the leading axis makes a tensor without that axis.
  [[nodiscard]] Tile tile(const Box& box, bool squeeze) const {
    Tile made{{.global_shape = shape}, {}, {0}};
    for (std::size_t d = 0; d < box.size(); ++d) {
      std::vector<Range>& ranges = made.placement.indices.emplace_back();
      for (const std::int64_t i : box[d]) {
        if (ranges.empty() || ranges.back().end != i) ranges.push_back({i, i});
        ++ranges.back().end;
      }
      if (ranges.empty()) ranges.push_back({0, 0});
      if (d > 0 || !squeeze || box[d].size() != 1) made.shape.push_back(std::ssize(box[d]));
      Sizes elements;
      for (const std::int64_t outer : made.elements) {
        for (const std::int64_t i : box[d]) elements.push_back(outer * shape[d] + i);
      }
      made.elements = elements;
    }
    return made;
  }
};

}  // namespace halfstep::test

#include "layout/part_index.h"

#include <algorithm>
#include <numeric>

namespace halfstep {
namespace {

constexpr std::size_t kPartsInLeaf = 8;

bool meet(const Ranges& a, const Ranges& b) {
  return std::ranges::equal(a, b,
                            [](Range x, Range y) { return x.begin < y.end && y.begin < x.end; });
}

}  // namespace

PartIndex::PartIndex(std::vector<Ranges> bounds)
    : bounds_(std::move(bounds)), order_(bounds_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  build(0, order_);
}

void PartIndex::build(std::size_t node, std::span<std::size_t> parts) {
  if (parts.size() <= kPartsInLeaf) return;
  Ranges hull = bounds_[parts[0]];
  std::size_t best = 0;
  double least_depth = 0;
  for (std::size_t axis = 0; axis < hull.size(); ++axis) {
    double lengths = 0;
    for (const std::size_t part : parts) {
      const Range own = bounds_[part][axis];
      hull[axis] = {std::min(hull[axis].begin, own.begin), std::max(hull[axis].end, own.end)};
      lengths += static_cast<double>(own.size());
    }
    // Split along the axis on which the fewest parts lie on top of each other.
    const double depth = lengths / static_cast<double>(hull[axis].size());
    if (axis > 0 && depth >= least_depth) continue;
    best = axis;
    least_depth = depth;
  }
  hulls_.resize(std::max(hulls_.size(), node + 1));
  hulls_[node] = std::move(hull);
  const std::size_t half = parts.size() / 2;
  std::ranges::nth_element(parts, parts.begin() + static_cast<std::ptrdiff_t>(half), {},
                           [&](std::size_t part) { return bounds_[part][best].begin; });
  build(2 * node + 1, parts.first(half));
  build(2 * node + 2, parts.subspan(half));
}

void PartIndex::search(std::size_t node, std::span<const std::size_t> parts, const Ranges& bounds,
                       std::vector<std::size_t>& found) const {
  if (parts.size() <= kPartsInLeaf) {
    std::ranges::copy_if(parts, std::back_inserter(found),
                         [&](std::size_t part) { return meet(bounds_[part], bounds); });
  } else if (meet(hulls_[node], bounds)) {
    search(2 * node + 1, parts.first(parts.size() / 2), bounds, found);
    search(2 * node + 2, parts.subspan(parts.size() / 2), bounds, found);
  }
}

std::vector<std::size_t> PartIndex::near(const Ranges& bounds) const {
  std::vector<std::size_t> found;
  search(0, order_, bounds, found);
  std::ranges::sort(found);
  return found;
}

}  // namespace halfstep

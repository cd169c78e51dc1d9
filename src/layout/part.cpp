#include "layout/part.h"

#include <algorithm>
#include <limits>
#include <map>

#include "comm/wire.h"
#include "core/text.h"

namespace halfstep {
namespace {

using Product = std::vector<Ranges>;
using Corners = std::map<std::vector<i64>, i64>;

// The check of a cover takes time in proportion to the corners of a part's boxes.
constexpr double kMostCorners = 1 << 20;

i64 size_of(const Ranges& ranges) {
  i64 size = 0;
  for (const Range& range : ranges) size += range.size();
  return size;
}

i64 elements_from(const Product& product, std::size_t first) {
  i64 count = 1;
  for (std::size_t d = first; d < product.size(); ++d) count *= size_of(product[d]);
  return count;
}

bool is_whole(const Part& part, std::size_t d) { return size_of(part.indices[d]) == part.shape[d]; }

/// The number of dimensions up to and including the last one that is split.
std::size_t split_dims(const Part& part) {
  std::size_t split = part.indices.size();
  while (split > 0 && is_whole(part, split - 1)) --split;
  return split;
}

Ranges checked_and_joined(const Ranges& given, i64 size, const std::string& name, std::size_t d) {
  Ranges joined;
  i64 reached = 0;
  for (const Range& range : given) {
    require(range.begin >= reached && range.size() >= 0 && range.end <= size, "The placement of '",
            name, "' holds indices ", range.begin, " to ", range.end, " of dimension ", d,
            ", whose size is ", size, ". Ranges must rise, and lie inside.");
    reached = range.end;
    if (range.size() == 0) continue;
    if (!joined.empty() && joined.back().end == range.begin) {
      joined.back().end = range.end;
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

/// The global indices of local indices [begin, end).
Ranges slice(const Ranges& ranges, i64 begin, i64 end) {
  Ranges sliced;
  i64 start = 0;
  for (const Range& range : ranges) {
    const i64 low = std::max<i64>(begin - start, 0);
    const i64 high = std::min(end - start, range.size());
    if (low < high) sliced.push_back({range.begin + low, range.begin + high});
    start += range.size();
  }
  return sliced;
}

/// Cuts a flat range within dimensions `d` and later into products: a head, whole rows, a tail.
void cut_flat(const Product& product, std::size_t d, Range flat, std::vector<Product>& out) {
  const i64 row = elements_from(product, d + 1);
  if (flat.size() == 0 || row == 0) return;
  const auto rows = [&](i64 begin, i64 end) {
    Product fewer = product;
    fewer[d] = slice(product[d], begin, end);
    return fewer;
  };
  const i64 first = divide_up(flat.begin, row);
  const i64 last = flat.end / row;
  if (first > last) {
    return cut_flat(rows(last, first), d + 1, {flat.begin % row, flat.end % row}, out);
  }
  if (flat.begin % row != 0) cut_flat(rows(first - 1, first), d + 1, {flat.begin % row, row}, out);
  if (first < last) out.push_back(rows(first, last));
  if (flat.end % row != 0) cut_flat(rows(last, last + 1), d + 1, {0, flat.end % row}, out);
}

std::vector<Product> products_of(const Part& part) {
  if (part.elements() == 0) return {};
  if (!part.flat) return {part.indices};
  std::vector<Product> products;
  cut_flat(part.indices, 0, *part.flat, products);
  return products;
}

/// A box is a signed sum of the orthants at its corners. Those on the far border hold nothing.
void add_corners(const Product& product, const std::vector<i64>& shape, std::vector<i64>& corner,
                 i64 sign, Corners& corners) {
  const std::size_t d = corner.size();
  if (d == shape.size()) {
    corners[corner] += sign;
    return;
  }
  for (const Range& range : product[d]) {
    corner.push_back(range.begin);
    add_corners(product, shape, corner, sign, corners);
    corner.back() = range.end;
    if (range.end < shape[d]) add_corners(product, shape, corner, -sign, corners);
    corner.pop_back();
  }
}

bool holds(const Part& part, const std::vector<i64>& index) {
  return std::ranges::any_of(products_of(part), [&](const Product& product) {
    return std::ranges::equal(product, index, [](const Ranges& ranges, i64 i) {
      return std::ranges::any_of(ranges, [i](Range r) { return r.begin <= i && i < r.end; });
    });
  });
}

Part without_needless_flat(Part part) {
  if (part.shape_known() && part.flat == Range{0, elements_from(part.indices, 0)})
    part.flat.reset();
  return part;
}

}  // namespace

i64 Part::elements() const { return flat ? flat->size() : elements_from(indices, 0); }

Part part_of(const Placement& placement) {
  const std::string& name = placement.name;
  Part part{placement.global_shape.value(), {}, placement.flat};
  i64 room = i64{1} << 56;
  if (part.shape != std::vector<i64>{-1} || !part.flat || !placement.indices.empty()) {
    require(placement.indices.empty() || placement.indices.size() == part.shape.size(),
            "The placement of '", name, "' has the global shape ", part.shape, " but indices for ",
            placement.indices.size(), " dimensions.");
    double corners = 1;
    for (std::size_t d = 0; d < part.shape.size(); ++d) {
      const i64 size = part.shape[d];
      require(size >= 0 && size <= room, "The placement of '", name, "' has the global shape ",
              part.shape, ": sizes must be >= 0, with at most 2^56 elements.");
      room /= std::max<i64>(size, 1);
      const bool all = placement.indices.empty() || placement.indices[d].empty();
      part.indices.push_back(
          checked_and_joined(all ? Ranges{{0, size}} : placement.indices[d], size, name, d));
      if (size > 1 && (part.flat || !is_whole(part, d))) corners *= 2.0 * part.indices[d].size();
    }
    require(corners <= kMostCorners, "The placement of '", name, "' is cut too finely: its boxes ",
            "have more than 2^20 corners.");
    room = elements_from(part.indices, 0);
  }
  if (const auto flat = part.flat) {
    require(flat->begin >= 0 && flat->size() >= 0 && flat->end <= room, "The placement of '", name,
            "' has the flat range ", flat->begin, " to ", flat->end, ", of ", room, " elements.");
  }
  return without_needless_flat(std::move(part));
}

Part part_of(const Placement& placement, const TensorView& local) {
  Placement shaped = placement;
  if (!shaped.global_shape) shaped.global_shape = local.shape;
  Part part = part_of(shaped);
  require(part.elements() == local.elements(), "The placement of '", placement.name, "' describes ",
          part.elements(), " elements, but this rank's tensor has the shape ", local.shape, ".");
  return part;
}

Part whole_part(const std::vector<i64>& shape) { return part_of({.global_shape = shape}); }

Part flat_range_of(Part part, Range elements) {
  const i64 start = part.flat ? part.flat->begin : 0;
  part.flat = Range{start + elements.begin, start + elements.end};
  return without_needless_flat(std::move(part));
}

std::vector<Ranges> boxes_of(const std::vector<i64>& shape, const std::vector<std::size_t>& order,
                             Range elements) {
  std::vector<i64> as_read;
  for (auto d = order.rbegin(); d != order.rend(); ++d) as_read.push_back(shape[*d]);
  std::vector<Ranges> boxes;
  for (const Product& product : products_of(flat_range_of(whole_part(as_read), elements))) {
    Ranges& box = boxes.emplace_back(shape.size());
    for (std::size_t k = 0; k < order.size(); ++k) box[order[order.size() - 1 - k]] = product[k][0];
  }
  return boxes;
}

std::optional<Part> box_of(Part part, const std::vector<i64>& local_shape, const Ranges& box) {
  if (part.flat) return std::nullopt;
  std::size_t local = 0;
  for (Ranges& ranges : part.indices) {
    if (size_of(ranges) == 1) continue;
    while (local < local_shape.size() && local_shape[local] == 1) ++local;
    if (local == local_shape.size() || local_shape[local] != size_of(ranges)) return std::nullopt;
    ranges = slice(ranges, box[local].begin, box[local].end);
    ++local;
  }
  return part;
}

Part with_product_of(const Part& part, const Part& known) {
  return without_needless_flat({known.shape, known.indices, part.flat});
}

std::vector<Slice> slices_of(const Part& part, std::size_t leading_dims) {
  if (part.elements() == 0) return {};
  const auto cut = static_cast<std::ptrdiff_t>(leading_dims);
  const Part leading{{part.shape.begin(), part.shape.begin() + cut},
                     {part.indices.begin(), part.indices.begin() + cut},
                     {}};
  const Part rest{{part.shape.begin() + cut, part.shape.end()},
                  {part.indices.begin() + cut, part.indices.end()},
                  {}};
  const Range held = part.flat.value_or(Range{0, part.elements()});
  std::vector<Slice> slices;
  for_each_run(leading, [&](i64 local, i64 global, i64 count) {
    for (i64 i = 0; i < count; ++i) {
      const i64 start = (local + i) * rest.elements();
      const Range own{std::max(start, held.begin), std::min(start + rest.elements(), held.end)};
      if (own.size() <= 0) continue;
      slices.push_back({global + i,
                        flat_range_of(rest, {own.begin - start, own.end - start}),
                        {own.begin - held.begin, own.end - held.begin}});
    }
  });
  return slices;
}

std::string encode(const Part& part) {
  Writer writer;
  const auto write = [&writer](const Ranges& ranges) {
    writer.number(std::ssize(ranges));
    for (const Range& range : ranges) {
      writer.number(range.begin);
      writer.number(range.end);
    }
  };
  write(part.flat ? Ranges{*part.flat} : Ranges{});
  for (std::size_t d = 0; d < part.shape.size(); ++d) {
    writer.number(part.shape[d]);
    if (part.shape_known()) write(part.indices[d]);
  }
  return writer.bytes();
}

Part decode_part(std::string_view bytes) {
  Reader reader(bytes);
  const auto read = [&reader] {
    Ranges ranges;
    for (i64 count = reader.number(); count > 0; --count) {
      ranges.push_back({reader.number(), reader.number()});
    }
    return ranges;
  };
  Part part;
  if (const Ranges flat = read(); !flat.empty()) part.flat = flat[0];
  while (!reader.done()) {
    part.shape.push_back(reader.number());
    if (part.shape_known()) part.indices.push_back(read());
  }
  return part;
}

void for_each_run(const Part& part, const std::function<void(i64, i64, i64)>& visit) {
  for_each_run(part, {0, std::numeric_limits<i64>::max()}, visit);
}

void for_each_run(const Part& part, Range span, const std::function<void(i64, i64, i64)>& visit) {
  if (part.elements() == 0) return;
  const Range held = part.flat.value_or(Range{0, part.elements()});
  const auto visit_held = [&](i64 position, i64 global, i64 count) {
    const i64 low = std::max(position, held.begin);
    const i64 high = std::min(position + count, held.end);
    global += low - position;
    if (low < high && global < span.end && global + high - low > span.begin) {
      visit(low - held.begin, global, high - low);
    }
  };
  const std::size_t split = split_dims(part);
  if (split == 0) return visit_held(0, 0, held.end);

  // The elements under one index of each dimension, of the part and of the whole.
  std::vector<i64> own_rows(split, elements_from(part.indices, split));
  std::vector<i64> rows = own_rows;
  for (std::size_t d = split - 1; d > 0; --d) {
    own_rows[d - 1] = own_rows[d] * size_of(part.indices[d]);
    rows[d - 1] = rows[d] * part.shape[d];
  }
  const std::function<void(std::size_t, i64, i64)> descend = [&](std::size_t d, i64 position,
                                                                 i64 origin) {
    for (const Range& range : part.indices[d]) {
      const i64 global = origin + range.begin * rows[d];
      if (d + 1 == split) {
        visit_held(position, global, range.size() * rows[d]);
      } else {
        const i64 first = std::max(
            {i64{0}, (held.begin - position) / own_rows[d], (span.begin - global) / rows[d]});
        for (i64 i = first; i < range.size() && position + i * own_rows[d] < held.end &&
                            global + i * rows[d] < span.end;
             ++i) {
          descend(d + 1, position + i * own_rows[d], global + i * rows[d]);
        }
      }
      position += range.size() * own_rows[d];
    }
  };
  descend(0, 0, 0);
}

i64 shortest_run(const Part& part) {
  const std::size_t split = split_dims(part);
  if (split == 0 || part.elements() == 0) return std::max<i64>(part.elements(), 1);
  const auto shortest = std::ranges::min(part.indices[split - 1], {}, &Range::size);
  return shortest.size() * elements_from(part.indices, split);
}

Ranges bounds_of(const Part& part) {
  Ranges bounds(part.shape.size() + 1, {std::numeric_limits<i64>::max(), 0});
  const auto include = [&bounds](std::size_t axis, i64 begin, i64 end) {
    bounds[axis] = {std::min(bounds[axis].begin, begin), std::max(bounds[axis].end, end)};
  };
  for (const Product& product : products_of(part)) {
    i64 first = 0;
    i64 last = 0;
    for (std::size_t d = 0; d < product.size(); ++d) {
      include(d, product[d].front().begin, product[d].back().end);
      first = first * part.shape[d] + product[d].front().begin;
      last = last * part.shape[d] + product[d].back().end - 1;
    }
    include(product.size(), first, last + 1);
  }
  return bounds;
}

// The parts cover the whole once exactly if all their corners cancel against its origin. At the
// first corner that is left over, its count is by how much the cover is off.
std::optional<Miscovered> find_miscovered(const std::vector<i64>& shape,
                                          std::span<const Part> parts) {
  if (std::ranges::count(shape, 0) > 0) return std::nullopt;
  Corners corners{{std::vector<i64>(shape.size()), -1}};
  std::vector<i64> corner;
  for (const Part& part : parts) {
    for (const Product& product : products_of(part))
      add_corners(product, shape, corner, 1, corners);
  }
  const auto first = std::ranges::find_if(corners, [](const auto& c) { return c.second != 0; });
  if (first == corners.end()) return std::nullopt;
  Miscovered found{first->first, {}};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (holds(parts[i], found.index)) found.parts.push_back(i);
  }
  return found;
}

}  // namespace halfstep

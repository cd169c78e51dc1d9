// A back end's input for one step. Plain data, so that it can be copied to a device.
#pragma once

#include <halfstep/options.h>
#include <halfstep/placement.h>
#include <halfstep/tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "core/portable.h"
#include "core/strides.h"
#include "math/decision.h"
#include "math/formulas.h"
#include "math/low_precision.h"

namespace halfstep {

inline constexpr i32 kContiguous = -1;

/// A weight or gradient, where its owner keeps it.
struct Operand {
  void* data = nullptr;       ///< The whole tensor's start. Null for an absent gradient.
  i32 strided = kContiguous;  ///< An index into the strided layouts, or kContiguous.
  DType dtype = DType::float32;
  bool present = false;  ///< A gradient of no elements may be present and have no data.
  bool on_host = false;  ///< Whether a gradient is on the host, though its weight is on a GPU.

  bool operator==(const Operand&) const = default;
};

/// A tensor whose elements are taken in `order`. Appends to `layouts` if the tensor is strided.
inline Operand operand_of(const TensorView& tensor, const DimOrder& order, std::string_view name,
                          std::vector<StridedLayout>& layouts) {
  Operand operand{.data = tensor.data, .dtype = tensor.dtype, .present = true};
  if (const auto strided = strided_layout(tensor, order, name)) {
    operand.strided = static_cast<i32>(layouts.size());
    layouts.push_back(*strided);
  }
  return operand;
}

/// An operand that is indexed like the whole tensor, of which only `shard` exists, at `memory`.
inline Operand shard_operand(void* memory, DType dtype, Range shard) {
  const auto start = reinterpret_cast<std::uintptr_t>(memory) - shard.begin * size_of(dtype);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it lies outside the allocation.
  return {.data = reinterpret_cast<void*>(start), .dtype = dtype, .present = true};
}

HALFSTEP_INLINE math::Settings with_lr_from(math::Settings values, const Operand& source) {
  if (!source.present) return values;
  math::with_element(source.dtype, [&]<class T>(T) {
    values.lr = math::Lanes<double>::load(static_cast<const T*>(source.data));
  });
  return values;
}

/// The unit of work: a range of one parameter, with the state for that range.
struct Segment {
  i64 begin = 0;  ///< In the state's order of elements; a multiple of the block size.
  i64 count = 0;
  Operand weight{};
  void* extra = nullptr;  ///< See math/master.h.
  void* moments[math::kMostMoments] = {};
  double* step = nullptr;
  i32 group = 0;
  bool counted = true;        ///< Whether this rank counts the segment in the norm.
  bool whole_master = false;  ///< See math::with_master.
  std::uint8_t formula = 0;   ///< The index in math::Formulas.
  /// Whether the moments have a low-precision `format`, or the weight is bfloat16 with no `extra`.
  bool low_precision = false;
  Moments format = Moments::fp32;
  bool deferred = false;  ///< The step only measures it and counts it. Passes then update it.
  void* scales[math::kMostMoments] = {};
  u64 key = 0;
  void* average = nullptr;

  bool operator==(const Segment&) const = default;
};

/// Whether a pass moves the segment's average. It does not if a later one changes the weight.
HALFSTEP_INLINE bool is_averaged(const Segment& segment, const Operand& gradient) {
  return segment.average != nullptr &&
         !(gradient.present && segment.formula == math::kExternalFormula);
}

/// The type of a weight's moments and master.
inline DType real_dtype(DType weight) {
  return weight == DType::float64 ? DType::float64 : DType::float32;
}

inline DType moment_dtype(DType weight, Moments format) {
  if (format == Moments::fp32) return real_dtype(weight);
  return format == Moments::bf16 ? DType::bfloat16 : DType::uint8;
}

/// The type of a weight's extra state, if it has any.
inline std::optional<DType> extra_dtype(DType weight, bool whole = false) {
  if (weight == DType::float16) return DType::float32;
  if (weight == DType::bfloat16) return whole ? DType::float32 : DType::int16;
  return std::nullopt;
}

inline std::size_t extra_size(DType weight, bool whole = false) {
  const auto dtype = extra_dtype(weight, whole);
  return dtype ? size_of(*dtype) : 0;
}

/// Whether the segment's extra state is the master itself.
inline bool keeps_whole(const Segment& segment) {
  return extra_dtype(segment.weight.dtype, segment.whole_master) == DType::float32;
}

inline std::size_t master_bytes(const Segment& segment) {
  return static_cast<std::size_t>(segment.count) * size_of(real_dtype(segment.weight.dtype));
}

/// Calls `visit(array, size, per)` on the pointer to each array of the segment's state. An element
/// of the array has `size` bytes, and serves `per` elements of the weight.
template <class SegmentType, class Visit>
void for_each_array(SegmentType& segment, const Visit& visit) {
  const DType dtype = segment.weight.dtype;
  const auto if_there = [&](auto& array, std::size_t size, i64 per) {
    if (array != nullptr) visit(array, size, per);
  };
  if_there(segment.extra, extra_size(dtype, segment.whole_master), 1);
  if_there(segment.average, size_of(real_dtype(dtype)), 1);
  for (auto& moment : segment.moments)
    if_there(moment, size_of(moment_dtype(dtype, segment.format)), 1);
  for (auto& scales : segment.scales) if_there(scales, sizeof(u16), math::kGroup);
}

/// A range of the segment, which must begin where an 8-bit scale does.
inline Segment narrowed(Segment segment, Range range) {
  for_each_array(segment, [&](void*& array, std::size_t size, i64 per) {
    array = static_cast<char*>(array) + (range.begin - segment.begin) / per * size;
  });
  segment.begin = range.begin;
  segment.count = range.size();
  return segment;
}

struct Work {
  math::StepSettings settings{};
  std::span<const math::Settings> group_settings;  ///< One for each group.
  /// For each group, the tensor that a GPU reads the learning rate from, if present.
  std::span<const Operand> lr_sources{};
  std::span<const Segment> segments;
  std::span<const StridedLayout> layouts;
  u64 revision = 0;  ///< Changes whenever the segments or layouts do.
  /// Each segment's gradient, kept apart from the segments since only these change in every step.
  std::span<const Operand> gradients;
  /// Empty, or for each segment the `sum` and `largest` of its gradient, where those are known
  /// already. Only the host is given any.
  std::span<const math::Totals* const> measured{};
  math::RankHeader header{};  ///< The back end adds what only the device knows.
  int threads = 0;
  math::StatsDepth stats = math::StatsDepth::none;
  bool only_decides = false;  ///< Whether `update` leaves the weights and the state to the caller.
};

/// An update of segments that are made for it, after a step's decision to update. Those without a
/// gradient only move their averages.
struct Pass {
  std::vector<Segment> segments{};
  std::vector<Operand> gradients{};
  std::vector<StridedLayout> layouts{};
  /// Empty, or for each segment the step's segment to whose weight stats it adds.
  std::vector<std::size_t> stats{};
  std::span<const math::Settings> settings{};  ///< For each group, as is `groups`.
  std::span<const math::GroupDecision> groups{};
};

/// The most elements in a chunk.
inline constexpr i64 kChunk = 8 * math::kBlock;

/// A piece of a segment for one thread or thread block.
struct Chunk {
  i64 first;  ///< Counted from the segment's start.
  i32 count;
  i32 segment;
};

/// The result takes over the memory of `chunks`.
inline std::vector<Chunk> cut_into_chunks(std::span<const Segment> segments,
                                          std::vector<Chunk> chunks = {}) {
  chunks.clear();
  for (std::size_t s = 0; s < segments.size(); ++s) {
    for (i64 first = 0; first < segments[s].count; first += kChunk) {
      const auto count = static_cast<i32>(smaller(kChunk, segments[s].count - first));
      chunks.push_back({first, count, static_cast<i32>(s)});
    }
  }
  return chunks;
}

}  // namespace halfstep

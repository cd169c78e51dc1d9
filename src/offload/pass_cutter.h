// Cuts a pass into batches that each fit a buffer.
#pragma once

#include <functional>

#include "backend/work.h"

namespace halfstep::offload {

/// What a stage does with each batch. A batch's `stats` name the segments that it is cut from.
using VisitBatch = std::function<void(const Pass&)>;

class PassCutter {
 public:
  /// Segments are cut at multiples of this, where every array of state has a page's border.
  static constexpr i64 kGranule = 2 * kChunk;

  explicit PassCutter(const Pass& whole) : whole_(whole) { skip_finished(); }

  [[nodiscard]] bool done() const { return index_ == whole_.segments.size(); }

  /// Fills `batch`, but for its layouts. `bytes_of(segment, gradient)` is the room that a piece
  /// takes, and `room` must be enough for a granule.
  template <class BytesOf>
  void next(Pass& batch, std::size_t room, const BytesOf& bytes_of) {
    batch.segments.clear();
    batch.gradients.clear();
    batch.stats.clear();
    batch.settings = whole_.settings;
    batch.groups = whole_.groups;
    while (!done()) {
      const Segment& segment = whole_.segments[index_];
      const Operand& gradient = whole_.gradients[index_];
      const auto piece = [&](i64 count) {
        return narrowed(segment, {segment.begin + taken_, segment.begin + taken_ + count});
      };
      i64 count = segment.count - taken_;
      if (bytes_of(piece(count), gradient) > room) {
        const std::size_t each = bytes_of(piece(smaller(count, kGranule)), gradient);
        count = smaller(count, static_cast<i64>(room / each) * kGranule);
      }
      if (count == 0) return;
      room -= bytes_of(batch.segments.emplace_back(piece(count)), gradient);
      batch.gradients.push_back(gradient);
      batch.stats.push_back(whole_.stats.empty() ? index_ : whole_.stats[index_]);
      taken_ += count;
      skip_finished();
    }
  }

 private:
  void skip_finished() {
    for (; !done() && taken_ == whole_.segments[index_].count; taken_ = 0) ++index_;
  }

  const Pass& whole_;
  std::size_t index_ = 0;
  i64 taken_ = 0;  // The elements of segment `index_` that are in earlier batches.
};

}  // namespace halfstep::offload

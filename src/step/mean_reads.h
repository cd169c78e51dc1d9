// Tracks how this rank's gradients depend on means that were read since the last step.
//
// A gradient that was computed from the mean is right only if every rank computed it from the same
// mean. Each rank keeps this record, and the ranks compare theirs before they average again.
#pragma once

#include <map>
#include <utility>

#include "comm/wire.h"
#include "core/text.h"
#include "zero/header.h"

namespace halfstep {

class MeanReads {
 public:
  struct Dependence {
    u64 edits = 0;            ///< A hash of the reads that the gradient was replaced after, or 0.
    bool read_early = false;  ///< A backward pass followed a read that took in later passes.
  };

  void note_pass() {
    ++passes_.all;
    ++passes_.since_discard;
    is_leftover_ = false;
    for (auto& [parameter, track] : tracks_) track.dependence.read_early |= track.was_behind;
  }
  void note_discard() {
    ++passes_.discards;
    passes_.since_discard = 0;
  }
  /// Call this for each exchange.
  NewPasses take_passes() { return std::exchange(passes_, {}); }
  /// Whether nothing has happened to the gradients since a step.
  [[nodiscard]] bool is_leftover() const { return is_leftover_; }

  /// This rank asks about the means after fewer passes than another. That is right if it has fewer
  /// micro-batches, which shows only when it adds no more to this gradient.
  void note_behind(std::size_t parameter) { tracks_[parameter].was_behind = true; }
  /// On all ranks, when any reads the mean's elements. It sees them times its own `factor`.
  void note_read(std::size_t parameter, double factor) {
    tracks_[parameter].last_read = hash_of(cat(++reads_[parameter], " ", bit_cast<u64>(factor)));
  }
  void note_replaced(std::size_t parameter) {
    is_leftover_ = false;
    const auto found = tracks_.find(parameter);
    if (found == tracks_.end() || found->second.last_read == 0) return;
    u64& edits = found->second.dependence.edits;
    edits = hash_of(cat(edits, " ", found->second.last_read));
  }
  /// The read still counts, since the caller may have kept a copy to assign.
  void note_cleared(std::size_t parameter) {
    is_leftover_ = false;
    if (const auto found = tracks_.find(parameter); found != tracks_.end())
      found->second = {.last_read = found->second.last_read};
  }
  /// After a refusal, what was read is given up, and must not count against new gradients.
  void forget_reads() {
    for (auto& [parameter, track] : tracks_) track.last_read = 0;
  }
  void end_step() {
    *this = {};
    is_leftover_ = true;
  }

  [[nodiscard]] Dependence of(std::size_t parameter) const {
    const auto found = tracks_.find(parameter);
    return found == tracks_.end() ? Dependence{} : found->second.dependence;
  }

 private:
  struct Track {
    Dependence dependence{};
    u64 last_read = 0;
    bool was_behind = false;
  };

  std::map<std::size_t, Track> tracks_;
  std::map<std::size_t, u64> reads_;  // Equal on all ranks, whatever one of them clears.
  NewPasses passes_;
  bool is_leftover_ = false;
};

}  // namespace halfstep

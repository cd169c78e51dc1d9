// Tracks how this rank's gradients depend on means that were read since the last step.
//
// A gradient that was computed from the mean is right only if every rank computed it from the same
// mean. Each rank keeps this record, and the ranks compare theirs before they average again.
#pragma once

#include <map>
#include <span>
#include <utility>

#include "comm/wire.h"
#include "core/text.h"

namespace halfstep {

class MeanReads {
 public:
  struct Dependence {
    u64 edits = 0;            ///< A hash of the reads that the gradient was replaced after, or 0.
    bool read_early = false;  ///< A backward pass followed a read that took in later passes.
  };

  void note_pass() {
    ++passes_;
    for (auto& [parameter, track] : tracks_) track.dependence.read_early |= track.was_behind;
  }
  /// The backward passes since the last call, which comes with each exchange.
  u64 take_passes() { return std::exchange(passes_, 0); }

  /// This rank asks about these means after fewer passes than another. That is right if it has
  /// fewer micro-batches, which shows only when it runs no more.
  void note_behind(std::span<const std::size_t> parameters) {
    for (const std::size_t parameter : parameters) tracks_[parameter].was_behind = true;
  }
  /// On all ranks, when any reads the mean's elements. It sees them times its own `factor`.
  void note_read(std::size_t parameter, double factor) {
    tracks_[parameter].last_read = hash_of(cat(++reads_[parameter], " ", bit_cast<u64>(factor)));
  }
  void note_replaced(std::size_t parameter) {
    const auto found = tracks_.find(parameter);
    if (found == tracks_.end() || found->second.last_read == 0) return;
    u64& edits = found->second.dependence.edits;
    edits = hash_of(cat(edits, " ", found->second.last_read));
  }
  void note_cleared(std::size_t parameter) { tracks_.erase(parameter); }

  [[nodiscard]] Dependence of(std::size_t parameter) const {
    const auto found = tracks_.find(parameter);
    return found == tracks_.end() ? Dependence{} : found->second.dependence;
  }

 private:
  struct Track {
    Dependence dependence;
    u64 last_read = 0;
    bool was_behind = false;
  };

  std::map<std::size_t, Track> tracks_;
  std::map<std::size_t, u64> reads_;  // Equal on all ranks, whatever one of them clears.
  u64 passes_ = 0;
};

}  // namespace halfstep

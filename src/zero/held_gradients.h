// Keeps gradients alive until the side stream has packed them.
//
// A gradient is released by making the caller's stream wait for its pack. Its memory can then be
// reused on that stream at once. Torch's `record_stream` would need no wait, but it frees a block
// only when the GPU has got there, and the host is often a whole backward pass ahead.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "backend/side_stream.h"

namespace halfstep::zero {

class HeldGradients {
 public:
  explicit HeldGradients(SideStream& side) : side_(side) {}

  /// `owners` has an entry for each of a bucket's gradients, which is null if it was not lent.
  void hold(Marker packed, std::vector<std::shared_ptr<void>> owners);
  /// Releases all but the newest `kept` buckets.
  void release(std::size_t kept = 0);
  /// Releases the gradients that were not lent, since nothing here keeps their memory alive.
  void release_unowned();

 private:
  struct Held {
    Marker packed;
    std::vector<std::shared_ptr<void>> owners;
  };

  SideStream& side_;
  std::deque<Held> buckets_;  // Oldest first.
};

}  // namespace halfstep::zero

// Passes GPU weights, and gradients that are still there, through the host in batches. While the
// CPU works on one batch, the next comes down and the last goes up. The host keeps no copy of the
// weights: they are half of a bfloat16 master, and the user may have edited them.
#pragma once

#include <array>

#include "offload/pass_cutter.h"
#include "offload/pinned_pool.h"

namespace halfstep::offload {

class WeightStager {
 public:
  WeightStager(Device device, i64 window_bytes) : pool_(device, kBuffers, window_bytes) {}

  /// Allocates the buffers for these segments now, and not in `run`.
  void reserve(std::span<const Segment> segments, std::span<const Operand> gradients);
  /// The GPU must have finished all work on the tensors. `visit` gets batches whose tensors are on
  /// the host. If `landed` is set, the weights go back, and it gets each batch once they are there.
  void run(const Pass& pass, const VisitBatch& visit, const VisitBatch& landed);
  void release() { pool_.release(); }
  [[nodiscard]] std::size_t bytes() const { return pool_.bytes(); }

 private:
  static constexpr std::size_t kBuffers = 3;

  struct Staged {
    Pass batch;
    std::vector<Transfer> weights;
  };

  void download(PassCutter& cutter, const Pass& pass, std::size_t turn);

  PinnedPool pool_;
  std::array<Staged, kBuffers> staged_;
};

}  // namespace halfstep::offload

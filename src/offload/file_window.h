// Streams the state of a pass through a bounded window of memory. One thread reads batches ahead,
// and another writes them behind, while the caller works on the batch between.
#pragma once

#include "offload/pass_cutter.h"
#include "offload/state_file.h"

namespace halfstep::offload {

class FileWindow {
 public:
  FileWindow(const StateFile& file, i64 window_bytes);

  /// `visit` gets batches whose state is in memory. With `writes` that goes back to the file. After
  /// an error, which this throws, only some of it may have.
  void run(const Pass& pass, bool writes, const VisitBatch& visit);
  void release();
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  /// Whole pages of the file, and their place in a batch's buffer.
  struct Extent {
    u64 begin;
    u64 end;
    std::size_t place = 0;
  };
  struct Batch {
    Pass pass;
    std::vector<Extent> extents;
    std::size_t bytes = 0;
    std::size_t after = 0;  ///< How many batches must be written before this one is read.
  };

  [[nodiscard]] std::vector<Batch> plan(const Pass& pass) const;
  void find_extents(Batch& batch) const;
  /// Points the batch's segments at `buffer`.
  void relocate(Batch& batch, char* buffer) const;

  const StateFile& file_;
  std::size_t batch_bytes_;
  std::size_t buffers_;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace halfstep::offload

// The file that one rank writes.
#pragma once

#include "checkpoint/safetensors.h"
#include "checkpoint/save_plan.h"

namespace halfstep::checkpoint {

class RankFile {
 public:
  RankFile(const std::vector<Assignment>& assignments, const std::vector<LocalPart>& local_parts,
           const Contents& contents);

  /// Copies all the data to be written, after which the caller's tensors may change.
  void snapshot(StagerPool& stagers);
  /// The header gives each array's fingerprint under the array's key.
  void write(const Path& path, const Path& draft, StagerPool& stagers);

 private:
  struct Source {
    std::string key;
    Part part;
    std::optional<ElementView> window;  // Empty means zeros.
    std::optional<ElementView> extra;
  };
  struct Batch {
    std::size_t source;
    const Array* array;
    i64 first;
    i64 count;
    u64 offset;
  };

  /// Returns the batch's bytes as the file stores them: in place if possible, else in `room`.
  const void* produce(const Batch& batch, HostStager& stager, void* room) const;

  Header header_;
  u64 data_bytes_ = 0;
  std::vector<Source> sources_;
  std::vector<Batch> batches_;
  std::shared_ptr<void> snapshot_;
};

}  // namespace halfstep::checkpoint

// The file that one rank writes.
#pragma once

#include "checkpoint/safetensors.h"
#include "checkpoint/save_plan.h"

namespace halfstep::checkpoint {

class RankFile {
 public:
  RankFile(const std::vector<Assignment>& assignments, const std::vector<LocalPart>& local_parts,
           const Contents& contents);

  /// Copies all that it will write, after which the caller's tensors may change.
  void snapshot(StagerPool& stagers);
  /// The header gives each array's fingerprint under the array's key.
  void write(const Path& path, const Path& draft, StagerPool& stagers);

 private:
  struct Source {
    std::string key;
    Part part;
    std::optional<ElementView> window;  // Without one, zeros.
    std::optional<ElementView> extra;
  };
  struct Batch {
    std::size_t source;
    const Array* array;
    i64 first;
    i64 count;
    u64 offset;
  };

  /// The batch as the file holds it: at `room`, unless it is somewhere already.
  const void* produce(const Batch& batch, HostStager& stager, void* room) const;

  Header header_;
  u64 data_bytes_ = 0;
  std::vector<Source> sources_;
  std::vector<Batch> batches_;
  std::shared_ptr<void> snapshot_;
};

}  // namespace halfstep::checkpoint

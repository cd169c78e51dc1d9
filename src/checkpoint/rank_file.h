// The file that one rank writes.
#pragma once

#include "checkpoint/safetensors.h"
#include "checkpoint/save_plan.h"

namespace halfstep::checkpoint {

class RankFile {
 public:
  RankFile(const std::vector<Assignment>& assignments, const std::vector<Portion>& portions,
           const Contents& contents);

  /// Copies all that it will write, after which the caller's tensors may change.
  void snapshot(Crew& crew);
  /// The header gives each array's fingerprint under the array's key.
  void write(const Path& path, const Path& draft, Crew& crew);

 private:
  struct Source {
    std::string key;
    Part part;
    std::optional<Window> window;  // Without one, zeros.
    std::optional<Window> extra;
  };
  struct Batch {
    std::size_t source;
    const Array* array;
    i64 first;
    i64 count;
    u64 offset;
  };

  /// The batch as the file holds it: at `room`, unless it is somewhere already.
  const void* produce(const Batch& batch, Porter& porter, void* room) const;

  Header header_;
  u64 data_bytes_ = 0;
  std::vector<Source> sources_;
  std::vector<Batch> batches_;
  std::shared_ptr<void> snapshot_;
};

}  // namespace halfstep::checkpoint

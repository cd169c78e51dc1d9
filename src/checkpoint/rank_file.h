// The files that one rank writes: one, unless that would be too large.
#pragma once

#include "checkpoint/folder.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/save_plan.h"

namespace halfstep::checkpoint {

class RankFile {
 public:
  /// Lays out a file for as many of the assignments as it has room for, and drops those.
  RankFile(const SaveId& id, int rank, int number, std::span<const Assignment>& assignments,
           const std::vector<LocalPart>& local_parts, const Contents& contents);

  /// The manifest's entry, all of which is known before anything is written.
  [[nodiscard]] const StoredFile& entry() const { return entry_; }
  /// Copies all the data to be written, after which the caller's tensors may change.
  void snapshot(const Contents& contents, StagerPool& stagers);
  void write(const Volume& volume, StagerPool& stagers);

 private:
  struct Source {
    Array array;
    Part part;
    std::optional<ElementView> window{};  // Empty means zeros.
    std::optional<ElementView> extra{};
    u64 fingerprint = 0;
  };
  struct Batch {
    Source* source;
    i64 first;
    i64 count;
    u64 offset;
  };

  void add(const Assignment& assignment, const LocalPart& local_part, const Contents& contents);
  /// Returns the batch's bytes as the file stores them: in place if possible, else in `room`.
  const void* produce(const Batch& batch, HostStager& stager, void* room) const;

  StoredFile entry_;
  std::string header_;
  u64 data_bytes_ = 0;
  std::map<std::string, Source> sources_;
  std::vector<Batch> batches_;
  std::shared_ptr<void> snapshot_;
};

}  // namespace halfstep::checkpoint

// Reads parts of tensors from the pieces that hold them.
#pragma once

#include <set>

#include "checkpoint/catalog.h"
#include "checkpoint/file_bytes.h"
#include "checkpoint/host_stager.h"

namespace halfstep::checkpoint {

/// Elements that are adjacent in a file, in a part, and in the unsplit tensor.
struct Move {
  i64 local;
  i64 global;
  i64 count;
  const char* source;
  const MappedFile* file;
  // Set for an 8-bit moment. Element i has the scale (place + i) / kGroup.
  const u16* scales = nullptr;
  i64 place = 0;
};

/// The moves that fill at most kBatch adjacent elements of a part.
struct Batch {
  i64 first;
  i64 count;
  std::span<const Move> moves;
};

class Archive {
 public:
  Archive(const Volume& volume, const Manifest& manifest)
      : volume_(volume), manifest_(manifest), bytes_(volume, manifest) {}

  /// From a store, a part can be read only after `will_read` and `download`.
  void will_read(const StoredTensor& tensor, std::size_t slot, const Part& part);
  /// The same for `verify`.
  void will_verify(const StoredTensor& tensor, std::size_t slot);
  void download() { bytes_.download(); }

  /// Calls `visit` on batches that together fill `part`, on all threads. The mapped pages are
  /// resident only during the visit.
  void read(const StoredTensor& tensor, std::size_t slot, const Part& part, StagerPool& stagers,
            const std::function<void(const Batch&, HostStager&)>& visit);
  u64 fingerprint(const StoredTensor& tensor, std::size_t slot, const Part& part,
                  StagerPool& stagers);
  /// Reads each of the pieces whole, and names the file of a damaged one.
  void verify(const StoredTensor& tensor, std::size_t slot, StagerPool& stagers);
  /// Throws for a tensor whose fingerprint is wrong, naming the damaged file if there is one.
  [[noreturn]] void blame(const StoredTensor& tensor, std::size_t slot, StagerPool& stagers);

 private:
  /// A piece's 8-bit scales, verified on first use.
  const u16* scales_of(const Record& record, std::size_t slot, const Piece& piece);
  std::vector<Move> moves_into(const StoredTensor& tensor, std::size_t slot, const Part& part);
  [[noreturn]] void damaged(const Record& record, const std::string& array,
                            const Piece& piece) const;

  const Volume& volume_;
  const Manifest& manifest_;
  FileBytes bytes_;
  std::set<const char*> sound_scales_;
};

/// Whether two parts have an element in common.
bool overlap(const Part& a, const Part& b);

}  // namespace halfstep::checkpoint

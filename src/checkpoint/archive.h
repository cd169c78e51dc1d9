// A checkpoint, open for reading. A file is checked and mapped when it is first needed.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "checkpoint/host_stager.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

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
  explicit Archive(const Path& folder);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const Path& folder() const { return folder_; }
  /// A hash that tells one manifest from another.
  [[nodiscard]] u64 identity() const { return identity_; }

  /// Throws unless every file is there, with its size.
  void check_sizes() const;
  /// Throws unless the file and its header are the ones that the manifest describes.
  void check_file(std::size_t file) { open(file); }
  /// Throws unless the files have the arrays of these pieces, so that their size can be trusted.
  void check_arrays(const Record& record);

  /// Calls `visit` on batches that together fill `part`, on all threads. The mapped pages are
  /// resident only during the visit.
  void read(const Record& record, const Slot& slot, const Part& part, StagerPool& stagers,
            const std::function<void(const Batch&, HostStager&)>& visit);
  u64 fingerprint(const Record& record, const Slot& slot, const Part& part, StagerPool& stagers);
  /// Reads the whole piece, and names its file if it is damaged. Returns its fingerprint.
  u64 verify(const Record& record, const Slot& slot, const StoredPiece& piece, StagerPool& stagers);
  /// Throws for a tensor whose fingerprint is wrong, naming the damaged file if there is one.
  [[noreturn]] void blame(const Record& record, const Slot& slot, StagerPool& stagers);

 private:
  struct OpenFile {
    Header header;
    u64 start;
    std::unique_ptr<MappedFile> mapped;
  };

  const OpenFile& open(std::size_t file);
  const char* array_of(const Record& record, const Slot& slot, const StoredPiece& piece);
  /// A piece's 8-bit scales, verified on first use.
  const u16* scales_of(const Record& record, const Slot& slot, const StoredPiece& piece);
  const char* find_array(std::size_t file, const std::string& key, const ElementType& type,
                         i64 elements);
  std::vector<Move> moves_into(const Record& record, const Slot& slot, const Part& part);
  [[nodiscard]] std::string path_of(std::size_t file) const;

  Path folder_;
  Manifest manifest_;
  u64 identity_;
  std::map<std::size_t, OpenFile> files_;
  std::set<const char*> sound_scales_;
};

/// Whether two parts have an element in common.
bool overlap(const Part& a, const Part& b);

}  // namespace halfstep::checkpoint

// A checkpoint's files as memory. Mounted files are mapped. From a store, the ranges that are
// needed are downloaded once to a temporary file, so that what was verified is what is then loaded.
#pragma once

#include <map>

#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// The bytes of a file from `begin` to `end`, at `data`.
struct MappedRange {
  u64 begin = 0;
  u64 end = 0;
  const char* data = nullptr;
  const MappedFile* mapping = nullptr;

  [[nodiscard]] bool holds(ByteRange range) const {
    return data != nullptr && begin <= range.offset && range.offset + range.bytes <= end;
  }
};

class FileBytes {
 public:
  FileBytes(const Volume& volume, const Manifest& manifest)
      : volume_(volume), manifest_(manifest) {}

  [[nodiscard]] bool needs_download() const { return !volume_.is_mounted(); }
  void want(std::size_t file, ByteRange range);
  /// Fetches all that was wanted since the last call.
  void download();
  /// The mapped range that holds these bytes, which a store must have been asked for.
  MappedRange around(std::size_t file, ByteRange range);

 private:
  [[nodiscard]] const MappedRange* find(std::size_t file, ByteRange range) const;

  /// For each file, ranges that do not overlap, in rising order.
  struct Source {
    std::unique_ptr<MappedFile> mapping;
    std::map<std::size_t, std::vector<MappedRange>> ranges;
  };

  const Volume& volume_;
  const Manifest& manifest_;
  std::map<std::size_t, std::vector<ByteRange>> wanted_;
  std::vector<Source> downloads_;
  std::map<std::size_t, std::unique_ptr<MappedFile>> mounted_;
};

}  // namespace halfstep::checkpoint

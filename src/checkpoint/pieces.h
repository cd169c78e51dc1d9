// The pieces in one file, as its header describes them.
#pragma once

#include <map>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

namespace halfstep::checkpoint {

/// A file's last array: the fingerprints of all others, in the order of their keys.
inline constexpr const char* kFingerprints = "fingerprints";
/// The key of the save's id in a file's metadata.
inline constexpr const char* kSaveKey = "halfstep_save";

/// The array's name in its file.
std::string key_of(std::string_view tensor, std::string_view slot, i64 id);
/// The key and the text that describe a piece in its file's metadata.
std::pair<std::string, std::string> describe(const Record& record, const Piece& piece);

/// Finds the pieces of a manifest's tensors in its files.
class PieceReader {
 public:
  explicit PieceReader(const Manifest& manifest);

  /// Reads the header of a file and its fingerprints. Throws unless they are the manifest's.
  [[nodiscard]] std::vector<Piece> read(const Volume& volume, std::size_t file) const;
  /// `start` is the header's length, and `fingerprints` that array's bytes. `path` is for errors.
  [[nodiscard]] std::vector<Piece> parse(std::size_t file, const Header& header, u64 start,
                                         std::string_view fingerprints,
                                         const std::string& path) const;

 private:
  [[nodiscard]] std::vector<Piece> described(std::size_t file, const Header& header,
                                             const std::string& path) const;

  const Manifest& manifest_;
  std::map<Record::Key, std::size_t> records_;
};

/// Throws unless the file is there, with its size.
void check_size(const Volume& volume, const StoredFile& file);

}  // namespace halfstep::checkpoint

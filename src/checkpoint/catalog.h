// Which pieces a checkpoint's tensors have. The ranks share the reading of the files' headers, and
// each keeps the pieces of a few tensors, so that none handles tensors times ranks.
#pragma once

#include <halfstep/communicator.h>

#include <set>

#include "checkpoint/manifest.h"
#include "comm/wire.h"

namespace halfstep::checkpoint {

/// A tensor, or one rank's copy of it, with some or all of its pieces.
struct StoredTensor {
  std::size_t index = 0;  ///< The record's place in the manifest.
  Record record{};  ///< For a copy, with its shape, type and notes, and its rank as the first.
  std::vector<Piece> pieces{};
  std::vector<u64> fingerprints{};  ///< The whole tensor's, for each slot.
  /// The step counts and groups of the pieces in question.
  std::set<std::pair<i64, std::optional<std::size_t>>> histories{};
  bool one_history = true;  ///< Whether all of the tensor's pieces have the same.
};

struct Query {
  std::size_t record = 0;
  std::optional<Part> part{};  ///< Empty for the whole tensor, whatever its shape.
  Part uncut{};                ///< The part whose histories are asked for.
};

class Catalog {
 public:
  /// Collective. Reads rank 0's manifest and the headers. Throws CheckpointError on all ranks.
  Catalog(Communicator& group, const Volume& volume);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// Collective. For each query, the pieces that may overlap its part. Where ranks saved copies, a
  /// rank gets its own if as many ranks load, and else the lowest rank's.
  std::vector<StoredTensor> find(std::span<const Query> queries);
  /// Collective. All ranks' copies of the records that `wanted` picks.
  std::vector<StoredTensor> all_copies(const std::function<bool(const Record&)>& wanted);
  /// A record with all of its pieces, or each copy of it by rising rank. Only for the rank that is
  /// in charge of the record, which a single rank always is.
  [[nodiscard]] std::vector<StoredTensor> whole(std::size_t record) const;

 private:
  void answer(const std::vector<std::string>& questions, std::vector<Writer>& replies) const;
  void check(const StoredTensor& tensor) const;

  Communicator& group_;
  std::string path_;
  Manifest manifest_;
  std::vector<std::string> pieces_;  // Encoded, for every `size`-th record from this rank's number.
};

}  // namespace halfstep::checkpoint

// Finds each rank's tensors in a checkpoint, by name.
#pragma once

#include "checkpoint/manifest.h"
#include "checkpoint/portions.h"

namespace halfstep::checkpoint {

struct Matches {
  /// For each portion, its record if it has one.
  std::vector<std::optional<std::size_t>> records;
  /// Lists all that is missing, unexpected or of another shape, on any rank.
  std::string unmatched;
};

/// Collective.
Matches match(Communicator& group, const Manifest& manifest, const std::vector<Portion>& portions,
              bool has_model);

}  // namespace halfstep::checkpoint

// Finds each rank's tensors in a checkpoint, by name.
#pragma once

#include "checkpoint/manifest.h"
#include "checkpoint/portions.h"

namespace halfstep::checkpoint {

/// A portion, and what it is loaded from.
struct Target {
  const Portion* portion;
  const Record* record;
  Part part;  ///< The portion's two parts, with a shape where only other ranks knew it.
  Part uncut;
};

struct Matches {
  std::vector<Target> targets;
  /// Lists all that is missing, unexpected or of another shape, on any rank.
  std::string unmatched;
};

/// Collective.
Matches match(Communicator& group, const Manifest& manifest, const std::vector<Portion>& portions,
              bool has_model);

}  // namespace halfstep::checkpoint

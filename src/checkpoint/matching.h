// Finds each rank's tensors in a checkpoint, by name.
#pragma once

#include "checkpoint/local_parts.h"
#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// A local part, and the record that it is loaded from.
struct Target {
  const LocalPart* local_part;
  const Record* record;
  Part part;  ///< The local `part` and `uncut`, with any unknown shape filled in.
  Part uncut;
};

struct Matches {
  std::vector<Target> targets;
  /// Lists all that is missing, unexpected or of another shape, on any rank.
  std::string unmatched;
};

/// Collective.
Matches match(Communicator& group, const Manifest& manifest,
              const std::vector<LocalPart>& local_parts, bool has_model);

}  // namespace halfstep::checkpoint

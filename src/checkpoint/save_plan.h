// Rank 0 hears what all ranks hold, and decides who writes what.
#pragma once

#include "checkpoint/local_parts.h"
#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// A portion that this rank is to write. Its number among all of the rank's is its id.
struct Assignment {
  std::size_t local_part;
  std::string name;
  Part part;
  std::vector<Slot> slots;  ///< With no fingerprints.
};

struct SavePlan {
  /// On rank 0. It lacks the files and the fingerprints.
  Manifest manifest;
  std::vector<Assignment> assignments;
};

/// Collective. Throws ArgumentError on all ranks if their portions do not make one model.
SavePlan plan_save(Communicator& group, const Contents& contents, const SaveOptions& options,
                   const std::vector<LocalPart>& local_parts, HostStager& stager);

}  // namespace halfstep::checkpoint

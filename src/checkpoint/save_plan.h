// Plans a save: rank 0 collects what all ranks hold, and decides who writes what.
#pragma once

#include "checkpoint/local_parts.h"
#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// A local part that this rank writes. Its index among the rank's local parts is the piece's id.
struct Assignment {
  std::size_t local_part;
  std::string name;
  Part part;
  std::vector<Slot> slots;  ///< The fingerprints are not filled in.
};

struct SavePlan {
  /// Set on rank 0, without the files and the fingerprints.
  Manifest manifest;
  std::vector<Assignment> assignments;
};

/// Collective. Throws ArgumentError on all ranks if their parts do not make one model.
SavePlan plan_save(Communicator& group, const Contents& contents, const SaveOptions& options,
                   const std::vector<LocalPart>& local_parts, HostStager& stager);

}  // namespace halfstep::checkpoint

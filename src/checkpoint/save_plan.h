// Plans a save. Each tensor's name has one rank in charge, which hears who holds which part, checks
// that they make one tensor, and describes it to rank 0. Replicas then share out the writing.
#pragma once

#include "checkpoint/local_parts.h"
#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// A local part that this rank writes. Its index among the rank's local parts is the piece's id.
struct Assignment {
  Record record;
  Piece piece;
};

struct SavePlan {
  Manifest manifest;  ///< Without the files. Only rank 0 has the records.
  std::vector<Assignment> assignments;
};

/// Collective. Throws ArgumentError on all ranks if their parts do not make one model.
SavePlan plan_save(Communicator& group, const Contents& contents, const SaveOptions& options,
                   const std::vector<LocalPart>& local_parts, HostStager& stager);

}  // namespace halfstep::checkpoint

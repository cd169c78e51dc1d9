// Verifies what a load is about to copy, with each rank reading only its own part.
//
// Fingerprints add up. So if those of the ranks' parts give the manifest's, the files are sound,
// and every element has been found in the right place.
#pragma once

#include "checkpoint/archive.h"
#include "checkpoint/matching.h"

namespace halfstep::checkpoint {

/// Collective. Throws CheckpointError on all ranks, naming a damaged file. `moments` says
/// whether the parameters' moments are loaded too.
void prove(Communicator& group, Archive& archive, std::span<const Target> targets, bool moments,
           StagerPool& stagers);

}  // namespace halfstep::checkpoint

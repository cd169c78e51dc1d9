// Verifies what a load is about to copy, with each rank reading only its own part.
//
// Fingerprints add up. So if those of the ranks' parts give the manifest's, the files are sound,
// and every element has been found in the right place.
#pragma once

#include "checkpoint/archive.h"

namespace halfstep::checkpoint {

struct Reading {
  std::size_t record;
  Part part;
  std::size_t slots;  ///< How many of the record's first slots are read.
};

/// Collective. Throws CheckpointError on all ranks, naming a damaged file.
void prove(Communicator& group, Archive& archive, const std::vector<Reading>& readings,
           StagerPool& stagers);

}  // namespace halfstep::checkpoint

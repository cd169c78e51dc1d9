// The run and the groups of all ranks' optimizers, as one manifest holds them.
#pragma once

#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// Collective. Sets the manifest's run and groups, of which equal ones are stored once. Returns
/// where each of this rank's groups is. Throws ArgumentError on all ranks if the runs differ.
std::vector<std::size_t> share_settings(Communicator& group, Optimizer* optimizer,
                                        const SaveOptions& options, Manifest& manifest);

}  // namespace halfstep::checkpoint

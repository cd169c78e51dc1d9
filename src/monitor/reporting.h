// Tells what a step found: as a report, as messages, and as an error if it was refused.
#pragma once

#include <halfstep/options.h>
#include <halfstep/report.h>

#include "backend/backend.h"
#include "step/parameters.h"

namespace halfstep {

Report make_report(const StepRecord& record, const Parameters& parameters, int rank);

/// The parameters that have any.
std::vector<NonFinite> name_faults(std::span<const math::Faults> faults,
                                   const Parameters& parameters, int rank);
/// A NaN or infinity in a shard of a mean is laid at the door of the rank that sent it.
std::vector<math::Faults> by_sender(std::vector<math::Faults> found,
                                    std::span<const math::Faults> sent,
                                    const Parameters& parameters);

/// Collective. Adds the faulty tensors of the others, as many of each rank's as fit a note.
void add_other_ranks(std::vector<NonFinite>& tensors, Communicator& group);

/// Logs a skip or a change of scale. Throws if the decision was to refuse.
void announce(const Report& report, const math::Decision& decision, const Options& options,
              bool with_rank);

}  // namespace halfstep

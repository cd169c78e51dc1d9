// Turns a step's record into a report, log messages, and an error if the step was refused.
#pragma once

#include <halfstep/options.h>
#include <halfstep/report.h>

#include "backend/backend.h"
#include "step/parameters.h"

namespace halfstep {

Report make_report(const StepRecord& record, const Parameters& parameters, int rank);

/// Attributes each NaN or inf in a shard of a mean to the rank that sent it.
std::vector<NonFinite> by_sender(std::vector<math::Faults> found,
                                 std::span<const math::Faults> sent, const Parameters& parameters,
                                 int rank);

/// Collective. Adds the other ranks' non-finite tensors, as many per rank as fit `note_limit`.
void add_other_ranks(std::vector<NonFinite>& tensors, Communicator& group);

/// The tensors that a spike came from. Joins the parts of each name, and keeps the few whose norms
/// rose by the most. The rise is absolute, since a tensor with a tiny gradient can grow a
/// thousandfold without moving the total.
std::vector<Growth> most_grown(const std::vector<Growth>& parts);
/// `most_grown` over all ranks' parts. Collective; every rank gets the same list.
std::vector<Growth> most_grown(const std::vector<Growth>& parts, Communicator& group);

/// Logs a skip or a change of scale. Throws if the decision was to refuse.
void announce(const Report& report, const math::Decision& decision, const Options& options,
              bool with_rank);

}  // namespace halfstep

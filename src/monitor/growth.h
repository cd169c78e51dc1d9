// Which tensors a spike came from.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/report.h>

#include <vector>

namespace halfstep::monitor {

/// Joins the parts of each name, and keeps the few whose norms rose by the most. The rise is
/// absolute, since a tensor with a tiny gradient can grow a thousandfold without moving the total.
std::vector<Growth> most_grown(const std::vector<Growth>& parts);
/// `most_grown` over all ranks' parts. Collective; every rank gets the same list.
std::vector<Growth> most_grown(const std::vector<Growth>& parts, Communicator& group);

}  // namespace halfstep::monitor

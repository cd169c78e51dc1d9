// Which tensors a spike came from.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/report.h>

#include <vector>

namespace halfstep::monitor {

/// Joins the parts of each name, and keeps the few whose norms rose by the most. By amount, since a
/// tensor with a tiny gradient can grow a thousandfold without moving the total.
std::vector<Growth> most_grown(const std::vector<Growth>& parts);
/// The same over all ranks' parts. It is collective, and all get one list.
std::vector<Growth> most_grown(const std::vector<Growth>& parts, Communicator& group);

}  // namespace halfstep::monitor

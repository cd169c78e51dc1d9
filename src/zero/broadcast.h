// Gives the ranks of a data group their rank 0's weights, as DDP does when it is built.
#pragma once

#include <functional>

#include "backend/tools.h"
#include "zero/sharing.h"

namespace halfstep::zero {

/// Collective over the pool. It sends the weights that are new on its rank 0.
void broadcast_weights(const Pool& pool, Entries entries,
                       const std::function<bool(std::size_t)>& is_new, i64 bucket_bytes,
                       Tools& tools, int threads);

}  // namespace halfstep::zero

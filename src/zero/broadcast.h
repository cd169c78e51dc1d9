// Broadcasts rank 0's weights over a data-parallel group, as DDP does when it is built.
#pragma once

#include <functional>

#include "backend/device_ops.h"
#include "zero/shard_plan.h"

namespace halfstep::zero {

/// Collective over the group. Sends the weights for which `is_new` holds on its rank 0.
void broadcast_weights(const DataGroup& data_group, Entries entries,
                       const std::function<bool(std::size_t)>& is_new, i64 bucket_bytes,
                       DeviceOps& ops, int threads);

}  // namespace halfstep::zero

// The GradientSync for ZeRO: reduces gradients to their owners, and all-gathers the weights.
#pragma once

#include <memory>

#include "step/gradient_sync.h"

namespace halfstep {

/// `plan` must have a shard group.
std::unique_ptr<GradientSync> make_zero_sync(zero::ShardPlan plan, Entries entries,
                                             const Allocator& allocator, void* stream);

}  // namespace halfstep

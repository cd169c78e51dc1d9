// The step on the host. Each phase has finished when its call returns.
#pragma once

#include <memory>
#include <span>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/device_ops.h"

namespace halfstep::cpu {

std::unique_ptr<Backend> make_backend(const Kernels& kernels);
std::unique_ptr<DeviceOps> make_device_ops(const Kernels& kernels);

// The parts of the step that offload shares.

/// Counts a step for each segment that has a gradient. Call it before the updates.
void count_steps(const Work& work);
/// Updates a segment's elements from `first` on, whose gradient and weight are at hand. Adds the
/// masters and their change to `stats`, unless that is null. Threads may share `stats`.
void update_part(const Kernels& kernels, const Segment& segment, i64 first,
                 const ElementSpan& gradient, void* weight, const math::Settings& settings,
                 const math::GroupDecision& group, math::TensorStats* stats);

/// The host versions of Backend::copy_master and Backend::reset_master.
void read_master(const Segment& segment, std::span<const StridedLayout> layouts, void* out);
void reset_master(const Segment& segment, std::span<const StridedLayout> layouts);

}  // namespace halfstep::cpu

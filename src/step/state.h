// Parameters' state in the back end's memory: laying it out, and reading it whole.
#pragma once

#include "step/parallel_context.h"

namespace halfstep {

/// Whether the parameter has no state, or fewer moments than its formula needs.
bool lacks_state(const Entry& entry);

/// Gives these parameters the state that they lack, zeroed, or none of them. A step count
/// starts with the first moment. `moments`, if given, overrides each formula's number of moments.
void allocate_state(Parameters& parameters, Indices indices, Backend& backend, Paging paging,
                    int threads, Indices moments = {});

/// A tensor with the weight's shape in the state's order, at `offset` bytes into `memory`.
Tensor tensor_like(const Entry& entry, DType dtype, Device device,
                   const std::shared_ptr<void>& memory, std::size_t offset);

Tensor flat_tensor(i64 count, DType dtype, Device device, const std::shared_ptr<void>& memory,
                   std::size_t offset);

// See Optimizer's `make_state`, `refresh_masters`, `master`, `whole_state` and `memory`.

void make_state(Parameters& parameters, Indices indices, bool all_moments, DeviceContext& device);
void refresh_masters(const Parameters& parameters, Backend& backend);
Tensor master_of(const Parameters& parameters, std::size_t index, const ParallelContext& parallel,
                 Backend& backend);
std::optional<ParameterState> whole_state(const Parameters& parameters, std::size_t index,
                                          const ParallelContext& parallel, Backend& backend);
void add_memory(const Parameters& parameters, MemoryUse& use);

}  // namespace halfstep

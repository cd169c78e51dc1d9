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

/// Like `allocate_state` with `moments`. Those that the settings leave unused get memory of their
/// own, so that they can be freed.
void allocate_with_spares(Parameters& parameters, Indices indices, Backend& backend,
                          Indices moments);

/// Gives these parameters' state averages that are zero.
void allocate_averages(Parameters& parameters, Indices indices, Backend& backend, int threads);

/// The size of the state that the parameters still lack, unless they are frozen.
std::size_t bytes_to_come(const Parameters& parameters, bool with_averages, const Backend& backend);

/// An array for the elements that this rank steps: flat under ZeRO, and else like the weight.
Tensor state_array(const Entry& entry, DType dtype, Device device,
                   const std::shared_ptr<void>& memory, std::size_t offset);

/// A tensor with the weight's shape in the state's order, at `offset` bytes into `memory`.
Tensor tensor_like(const Entry& entry, DType dtype, Device device,
                   const std::shared_ptr<void>& memory, std::size_t offset);

Tensor flat_tensor(i64 count, DType dtype, Device device, const std::shared_ptr<void>& memory,
                   std::size_t offset);

// See Optimizer's methods of these or like names.

void make_state(Parameters& parameters, Indices indices, bool all_moments, DeviceContext& device);
void keep_spare_moments(Parameters& parameters, Indices indices, bool keep, DeviceContext& device);
void start_averages(Parameters& parameters, Indices indices, Backend& backend, int threads);
std::optional<Tensor> average_of(const Parameters& parameters, std::size_t index,
                                 const ParallelContext& parallel, Backend& backend);
void refresh_masters(const Parameters& parameters, Backend& backend);
Tensor master_of(const Parameters& parameters, std::size_t index, const ParallelContext& parallel,
                 Backend& backend);
std::optional<ParameterState> whole_state(const Parameters& parameters, std::size_t index,
                                          const ParallelContext& parallel, Backend& backend);
void add_memory(const Parameters& parameters, MemoryUse& use);

}  // namespace halfstep

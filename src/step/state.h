// Lays out parameters' state in the back end's memory.
#pragma once

#include <span>

#include "backend/backend.h"
#include "step/parameters.h"
#include "zero/shards.h"

namespace halfstep {

/// Whether it has no state, or fewer moments than its formula needs.
bool lacks_state(const Entry& entry);

/// Gives these parameters the state that they lack, zeroed, all in one allocation. A step count
/// starts with the first moment. `moments` says how many each gets, in place of its formula.
void allocate_state(Parameters& parameters, std::span<const std::size_t> indices, Backend& backend,
                    Paging paging, int threads, std::span<const std::size_t> moments = {});

/// A tensor with the weight's shape in the state's order, at `offset` bytes into `memory`.
Tensor tensor_like(const Entry& entry, DType dtype, Device device,
                   const std::shared_ptr<void>& memory, std::size_t offset);

/// Collective over the parameter's data group. All ranks' flat shards as such a tensor, or as a
/// flat one if each of their elements stands for `per` of the parameter's.
Tensor whole_of(zero::Shards& shards, const Entry& entry, std::size_t parameter,
                const TensorView& shard, i64 per = 1);

}  // namespace halfstep

// Loading moments from 8 bits, into 8 bits, or both.
#pragma once

#include "checkpoint/archive.h"
#include "checkpoint/matching.h"

namespace halfstep::checkpoint {

/// Decodes a move of 8-bit codes into values of a floating type.
void decode_move(const Move& move, bool square, void* values, DType dtype);

/// Fills a parameter's 8-bit moment number `moment` from its `targets`. A group whose elements had
/// one scale keeps its codes; any other is re-encoded, rounding to nearest.
void fill_codes(Archive& archive, const Contents& contents, std::span<const Target* const> targets,
                std::size_t moment, StagerPool& stagers);

}  // namespace halfstep::checkpoint

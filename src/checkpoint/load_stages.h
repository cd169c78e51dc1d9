// The stages of a load: matching tensors by name, proving the files sound, and recoding moments.
#pragma once

#include "checkpoint/archive.h"
#include "checkpoint/local_parts.h"
#include "checkpoint/manifest.h"

namespace halfstep::checkpoint {

/// A local part, and the tensor that it is loaded from.
struct Target {
  LocalPart local;  ///< With any unknown shape filled in.
  StoredTensor stored{};

  /// The slots that are loaded: the first, and with `moments` those of a parameter's state.
  [[nodiscard]] std::size_t slots(bool moments) const {
    return moments && local.parameter ? stored.record.slots.size() : 1;
  }
};

struct Matches {
  std::vector<Target> targets;
  /// Lists all that is missing, unexpected or of another shape, on any rank.
  std::string unmatched;
};

/// Collective.
Matches match(Communicator& group, Catalog& catalog, std::vector<LocalPart> local_parts,
              bool has_model);

/// Collective. Each rank reads only its own part: fingerprints add up, so if the parts' give the
/// pieces', the files are sound and every element was found in the right place. Throws
/// CheckpointError on all ranks, naming a damaged file. `moments` says whether those load too.
void prove(Communicator& group, Archive& archive, std::span<const Target> targets, bool moments,
           StagerPool& stagers);

/// Decodes a move of 8-bit codes into values of a floating type.
void decode_move(const Move& move, bool square, void* values, DType dtype);

/// Fills a parameter's 8-bit moment number `moment` from its `targets`. A group whose elements had
/// one scale keeps its codes; any other is re-encoded, rounding to nearest.
void fill_codes(Archive& archive, const Contents& contents, std::span<const Target* const> targets,
                std::size_t moment, StagerPool& stagers);

}  // namespace halfstep::checkpoint

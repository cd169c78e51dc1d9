// One rank's part in the assignments, as a list of phases and the scratch memory that they use.
// While a wave is orthogonalised, the next one's pieces are on their way in, and the last one's on
// their way back.
#pragma once

#include "muon/assignment.h"

namespace halfstep::muon {

/// An address in the scratch memory.
struct ScratchAddress {
  std::size_t buffer = 0;
  std::size_t offset = 0;
};

/// A range of a local tensor that both passes take at once. The first pass writes its directions to
/// `at`, results replace them there, and the second pass reads those.
struct Job {
  std::size_t holding;
  Range elements;
  ScratchAddress at{};
};

/// A part of a row-major tensor, and its place in a message.
struct Packing {
  ScratchAddress tensor;
  Part part;
  DType dtype;
  ScratchAddress message;
};

struct Message {
  int rank;
  ScratchAddress at;
  std::size_t bytes;
};

struct WholeMatrix {
  std::size_t holding;
  ScratchAddress at;
  bool has_gaps;  ///< Whether some piece has no gradient, and counts as zeros.
};

/// Its fields are in the order in which they take effect.
struct Phase {
  std::optional<std::size_t> awaits{};  ///< The phase whose exchange must have ended.
  std::vector<Job> first_passes{};
  std::vector<WholeMatrix>
      matrices{};  ///< Cleared here if need be, and orthogonalised once filled.
  std::vector<Packing> unpacks{};
  std::vector<Packing> packs{};
  bool exchanges = false;
  std::vector<Message> to{};
  std::vector<Message> from{};
  std::vector<Job> second_passes{};
};

struct Schedule {
  std::vector<Phase> phases;
  std::vector<std::size_t> buffer_offsets;
  std::size_t bytes = 0;

  [[nodiscard]] std::size_t offset_of(ScratchAddress address) const {
    return buffer_offsets[address.buffer] + address.offset;
  }
};

Schedule schedule(const Assignments& assignments, std::span<const Holding> holdings, int own_rank);

}  // namespace halfstep::muon

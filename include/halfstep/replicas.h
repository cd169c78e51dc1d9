// Finds replicas that have drifted apart.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/placement.h>
#include <halfstep/tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace halfstep {

/// The sum, modulo 2^64, of a mix of each element's bits and its index in the unsplit tensor.
/// The fingerprints of the parts thus add up to that of the whole, in any layout. One changed
/// bit always changes it. GPU memory is read on `stream`.
std::uint64_t fingerprint(const TensorView& tensor, const Placement& placement = {},
                          void* stream = nullptr);

struct LabelledTensor {
  std::string label;  ///< Such as "weight" or "exp_avg".
  TensorView tensor;
};

/// A parameter, and the tensors that go with it. The first is what the placement describes. The
/// others have its shape, or are scalars.
struct Held {
  Placement placement;
  std::vector<LabelledTensor> tensors;
};

struct Mismatch {
  std::string name;
  std::string label;
  std::vector<int> ranks;  ///< The ranks outside the majority; all if there is none.

  bool operator==(const Mismatch&) const = default;
};

/// Collective. Every rank gets the same list, which is empty when all replicas agree.
std::vector<Mismatch> check_replicas(Communicator& group, std::span<const Held> held,
                                     void* stream = nullptr);

}  // namespace halfstep

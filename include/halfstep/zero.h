// ZeRO: ranks that average gradients each keep, and update, a part of the state.
#pragma once

#include <halfstep/placement.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace halfstep {

struct Zero {
  /// 1 shards the state, and 2 the gradients too. 0 is off.
  int stage = 0;
  /// Shard within sets of this many consecutive data-parallel ranks, and replicate across the sets.
  std::optional<int> group_size{};
  /// `step` returns while the weights are still on their way. `Optimizer::wait` brings them in.
  bool overlap_gather = false;
  /// Use the communicator's own reduce-scatter and all-gather. The communicator then sums in the
  /// gradients' dtype and in an order of its own.
  bool reduce_scatter = false;
  /// The most bytes of gradients that are sent together: by default 8 MiB, and on a GPU 128 MiB.
  std::optional<std::int64_t> bucket_bytes{};
  /// The parameters in the order in which forward uses them. Empty is the order of their numbers.
  std::vector<std::size_t> order{};
  /// Ranks with one name sum their gradients before these cross to other nodes, and pass on the
  /// weights that come back. Defaults to the host name.
  std::optional<std::string> node{};
};

/// Throws ArgumentError for a value out of range.
void validate(const Zero& zero);

/// A rank's part of one parameter's state.
struct Shard {
  int rank = 0;    ///< The rank in `Parallel::group`.
  Range elements;  ///< Counted in the order in which the weight lay in memory at set-up.

  bool operator==(const Shard&) const = default;
};

}  // namespace halfstep

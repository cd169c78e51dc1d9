// Which ranks shard each parameter's state, and which range each owns.
#pragma once

#include <halfstep/communicator.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "layout/entry.h"
#include "layout/partition.h"
#include "zero/nodes.h"

namespace halfstep {

using Entries = std::span<const Entry>;
using Indices = std::span<const std::size_t>;
/// Called with the parameters whose weights are about to be gathered.
using BeforeSending = std::function<void(Indices)>;

/// The parameters that are averaged over one data-parallel group.
struct DataGroup {
  std::shared_ptr<Communicator> ranks;
  std::vector<std::size_t> parameters;  ///< In ascending order.

  [[nodiscard]] std::size_t place_of(std::size_t parameter) const {
    return std::ranges::lower_bound(parameters, parameter) - parameters.begin();
  }
};

namespace zero {

// The defaults of `bucket_bytes`. A message costs the host about 0.1 ms, in which a GPU's links
// move tens of megabytes.
inline constexpr i64 kHostBucketBytes = i64{8} << 20;
inline constexpr i64 kGpuBucketBytes = i64{128} << 20;

/// A data-parallel group split into sets. Ranks at one position of all sets hold the same shards.
struct ShardGroup : DataGroup {
  int set_size = 1;
  std::vector<int> ranks_in_group{};
  bool only = true;  ///< None of the ranks is in another shard group.
  /// The nodes of this rank's set. If the shards go through relays, all ranks have this.
  std::optional<Nodes> nodes{};

  [[nodiscard]] int sets() const { return ranks->size() / set_size; }
  [[nodiscard]] int set() const { return ranks->rank() / set_size; }
  [[nodiscard]] int position() const { return ranks->rank() % set_size; }
  /// The rank at this position of this rank's set.
  [[nodiscard]] int peer(int position) const { return set() * set_size + position; }
  /// The rank at this rank's position of that set.
  [[nodiscard]] int replica(int set) const { return set * set_size + position(); }
};

struct Member {
  int shard_group = -1;  ///< Negative for a parameter that stays whole.
  DType gradient_dtype = DType::float32;
  i64 elements = 0;
  std::vector<OwnedShard> shares{};
  Range own{};
  bool counted = false;  ///< Whether this rank's set counts it in the norm.
};

struct ShardPlan {
  /// Collective over `group`. `owned` says which parameters the layout has this rank count.
  /// Throws ArgumentError on all ranks.
  ShardPlan(Communicator& group, const Zero& zero, const std::vector<DataGroup>& data_groups,
            Entries entries, const std::vector<bool>& owned);

  /// A hash that is equal on two ranks exactly when their shards are interchangeable.
  [[nodiscard]] u64 signature(Entries entries) const;

  Zero options;                ///< `order` lists every parameter.
  i64 bucket_bytes;            ///< The option, or the device's default.
  bool means_on_host = false;  ///< Whether a GPU writes its shards of the means to host memory.
  std::vector<ShardGroup> shard_groups;
  std::vector<Member> members;  ///< One for each parameter.

 private:
  void assign(const DataGroup& data_group, Entries entries);
  void compare(Communicator& group, Entries entries, const std::vector<bool>& owned);
};

}  // namespace zero
}  // namespace halfstep

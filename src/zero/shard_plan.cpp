#include "zero/shard_plan.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "comm/collectives.h"
#include "comm/wire.h"

namespace halfstep {

void validate(const Zero& zero) {
  require(zero.stage >= 0 && zero.stage <= 2, "The ZeRO stage must be 0, 1 or 2, not ", zero.stage,
          ". To shard the weights too, use PyTorch's FSDP, which halfstep steps.");
  require(zero.group_size.value_or(1) >= 1, "group_size must be at least 1, not ",
          zero.group_size.value_or(1), ".");
  const i64 bucket_bytes = zero.bucket_bytes.value_or(zero::kHostBucketBytes);
  require(bucket_bytes >= 1024 && bucket_bytes <= i64{1} << 30,
          "bucket_bytes must be from 1024 to 2^30, not ", bucket_bytes, ".");
}

namespace zero {
namespace {

std::vector<std::size_t> whole_order(std::vector<std::size_t> order, std::size_t count) {
  std::vector<std::size_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  if (order.empty()) return all;
  auto sorted = order;
  std::ranges::sort(sorted);
  require(sorted == all, "Zero::order must list each of the ", count, " parameters once.");
  return order;
}

i64 default_bucket_bytes(Entries entries) {
  const bool on_gpu = !entries.empty() && entries[0].weight.device.type != DeviceType::cpu;
  return on_gpu ? kGpuBucketBytes : kHostBucketBytes;
}

/// Empty if there is none. Any name is safe, since it only chooses routes.
std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "";
}

/// Collective. All sets make the same calls, so all use relays if these pay for any.
std::optional<Nodes> find_nodes(const ShardGroup& shard_group, const std::string& own_name) {
  const std::vector<u64> names = gather_values(*shard_group.ranks, hash_of(own_name));
  const auto nodes_of = [&](std::size_t set) {
    return Nodes(std::span(names).subspan(set * shard_group.set_size, shard_group.set_size));
  };
  for (int set = 0; set < shard_group.sets(); ++set) {
    if (nodes_of(set).relays_pay()) return nodes_of(shard_group.set());
  }
  return std::nullopt;
}

}  // namespace

ShardPlan::ShardPlan(Communicator& group, const Zero& zero,
                     const std::vector<DataGroup>& data_groups, Entries entries,
                     const std::vector<bool>& owned)
    : options(zero),
      bucket_bytes(zero.bucket_bytes.value_or(default_bucket_bytes(entries))),
      members(entries.size()) {
  raise_on_all_ranks(group, [&] {
    options.order = whole_order(zero.order, entries.size());
    for (const DataGroup& data_group : data_groups) {
      if (!data_group.parameters.empty()) assign(data_group, entries);
    }
  });
  raise_on_all_ranks(group, [&] { compare(group, entries, owned); });
}

void ShardPlan::assign(const DataGroup& data_group, Entries entries) {
  const int size = data_group.ranks->size();
  // An expert group may be smaller than the data-parallel group that `group_size` was meant for.
  const ShardGroup& shard_group = shard_groups.emplace_back(
      ShardGroup{data_group, std::gcd(options.group_size.value_or(size), size)});
  if (options.reduce_scatter) {
    require(data_group.ranks->has_reduce_scatter(),
            "reduce_scatter is on, but this communicator has ", "no reduce-scatter.");
    require(shard_group.sets() == 1, "reduce_scatter works on whole data groups, and group_size ",
            shard_group.set_size, " cuts one of ", size, " ranks. Leave out one of the two.");
  }
  Partitioner partitioner(shard_group.set_size);
  // Muon's matrices are balanced by their work, which dwarfs that of all other parameters.
  Partitioner of_matrices(shard_group.set_size);
  const auto load_of = [](const Entry& entry) {
    return entry.rule->update.matrices ? static_cast<i64>(std::ceil(entry.cost / 1024))
                                       : entry.weight.elements();
  };
  // Largest first balances whole tensors best. Sorting by group keeps earlier groups' shards fixed.
  auto order = data_group.parameters;
  std::ranges::stable_sort(order, {}, [&](std::size_t i) {
    const Entry& entry = entries[i];
    return std::pair(entry.group, entry.rule->update.whole_tensors ? -load_of(entry) : 0);
  });
  for (const std::size_t index : order) {
    const Entry& entry = entries[index];
    Member& member = members[index];
    member.shard_group = static_cast<int>(shard_groups.size()) - 1;
    member.gradient_dtype =
        entry.gradient_dtype.value_or(entry.gradient ? entry.gradient->dtype : entry.weight.dtype);
    require(member.gradient_dtype <= DType::float64, "The gradient_dtype of '", entry.name, "' is ",
            member.gradient_dtype, ", not a floating type.");
    member.elements = entry.weight.elements();
    Partitioner& chosen = entry.rule->update.matrices ? of_matrices : partitioner;
    member.shares = entry.rule->update.whole_tensors
                        ? chosen.assign_whole(member.elements, load_of(entry))
                        : chosen.assign(member.elements);
    const auto own =
        std::ranges::find(member.shares, shard_group.position(), &OwnedShard::position);
    if (own != member.shares.end()) member.own = own->elements;
  }
}

void ShardPlan::compare(Communicator& group, Entries entries, const std::vector<bool>& owned) {
  std::string problem;
  for (ShardGroup& shard_group : shard_groups) {
    Writer list;
    for (const std::size_t index : options.order) {
      if (members[index].shard_group != &shard_group - shard_groups.data()) continue;
      const Entry& entry = entries[index];
      list.text(cat("'", entry.name, "' (", entry.frozen ? "frozen" : "trained", ", with ",
                    members[index].gradient_dtype, " gradients, on ",
                    entry.weight.device.type == DeviceType::cpu ? "the host" : "a GPU", ")"));
    }
    if (const auto difference = first_difference(*shard_group.ranks, list.bytes())) {
      problem = cat("Ranks that shard state must train the same parameters alike, but rank 0 of a ",
                    "data group has ", difference->first, " where its rank ", difference->rank,
                    " has ", difference->other, ".");
    }
    shard_group.ranks_in_group = gather_values(*shard_group.ranks, group.rank());
    shard_group.only =
        std::ranges::max(gather_values(*shard_group.ranks, shard_groups.size())) == 1;
    if (!options.reduce_scatter) {
      shard_group.nodes = find_nodes(shard_group, options.node.value_or(host_name()));
    }

    // The set of the rank that the layout picked counts the parameter.
    std::string flags;
    for (const std::size_t index : shard_group.parameters) flags += owned[index] ? '1' : '0';
    std::vector<std::string> out(shard_group.ranks->size());
    for (int position = 0; position < shard_group.set_size; ++position) {
      if (flags.find('1') != std::string::npos) out[shard_group.peer(position)] = flags;
    }
    for (const std::string& theirs : exchange_texts(*shard_group.ranks, out)) {
      for (std::size_t i = 0; i < theirs.size(); ++i) {
        if (theirs[i] == '1') members[shard_group.parameters.at(i)].counted = true;
      }
    }
  }
  require(problem.empty(), problem);
}

u64 ShardPlan::signature(Entries entries) const {
  std::string text;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i].shard_group < 0) continue;
    const ShardGroup& shard_group = shard_groups[members[i].shard_group];
    const auto& shape = entries[i].weight.shape;
    text += cat(i, " ", shard_group.set_size, " ", members[i].own.begin, " ", members[i].own.end,
                shape, dense_strides(shape, entries[i].order));
  }
  return hash_of(text);
}

}  // namespace zero
}  // namespace halfstep

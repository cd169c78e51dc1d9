#include "zero/sharing.h"

#include <algorithm>
#include <numeric>

#include "comm/collectives.h"
#include "comm/wire.h"

namespace halfstep {

void validate(const Zero& zero) {
  require(zero.stage >= 0 && zero.stage <= 2, "The ZeRO stage must be 0, 1 or 2, not ", zero.stage,
          ". To shard the weights too, use PyTorch's FSDP, which halfstep steps.");
  require(zero.group_size.value_or(1) >= 1, "group_size must be at least 1, not ",
          zero.group_size.value_or(1), ".");
  require(zero.bucket_bytes >= 1024 && zero.bucket_bytes <= i64{1} << 30,
          "bucket_bytes must be from 1024 to 2^30, not ", zero.bucket_bytes, ".");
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

}  // namespace

Sharing::Sharing(Communicator& group, const Zero& zero, const std::vector<Pool>& pools,
                 Entries entries, const std::vector<bool>& owned, bool uncut)
    : options(zero), members(entries.size()) {
  together(group, [&] {
    options.order = whole_order(zero.order, entries.size());
    for (const Pool& pool : pools) {
      if (!pool.parameters.empty()) deal(pool, entries, uncut);
    }
  });
  together(group, [&] { compare(group, entries, owned); });
}

void Sharing::deal(const Pool& pool, Entries entries, bool uncut) {
  const int size = pool.ranks->size();
  // A group of experts may be smaller than the data group that `group_size` was meant for.
  const Circle& circle =
      circles.emplace_back(Circle{pool, std::gcd(options.group_size.value_or(size), size)});
  if (options.reduce_scatter) {
    require(pool.ranks->has_reduce_scatter(), "reduce_scatter is on, but this communicator has ",
            "no reduce-scatter.");
    require(circle.sets() == 1, "reduce_scatter works on whole data groups, and group_size ",
            circle.set_size, " cuts one of ", size, " ranks. Leave out one of the two.");
  }
  Dealer dealer(circle.set_size);
  // Whole tensors come out most even with the largest first. A later group never moves an earlier.
  auto order = pool.parameters;
  if (uncut) {
    std::ranges::stable_sort(order, {}, [&](std::size_t i) {
      return std::pair(entries[i].group, -entries[i].weight.elements());
    });
  }
  for (const std::size_t index : order) {
    const Entry& entry = entries[index];
    Member& member = members[index];
    member.circle = static_cast<int>(circles.size()) - 1;
    member.gradient_dtype =
        entry.gradient_dtype.value_or(entry.gradient ? entry.gradient->dtype : entry.weight.dtype);
    require(member.gradient_dtype <= DType::float64, "The gradient_dtype of '", entry.name, "' is ",
            member.gradient_dtype, ", not a floating type.");
    member.elements = entry.weight.elements();
    member.shares = uncut ? dealer.deal_whole(member.elements) : dealer.deal(member.elements);
    const auto own = std::ranges::find(member.shares, circle.position(), &Share::position);
    if (own != member.shares.end()) member.own = own->elements;
  }
}

void Sharing::compare(Communicator& group, Entries entries, const std::vector<bool>& owned) {
  std::string problem;
  for (Circle& circle : circles) {
    Writer list;
    for (const std::size_t index : options.order) {
      if (members[index].circle != &circle - circles.data()) continue;
      const Entry& entry = entries[index];
      list.text(cat("'", entry.name, "' (", entry.frozen ? "frozen" : "trained", ", with ",
                    members[index].gradient_dtype, " gradients, on ",
                    entry.weight.device.type == DeviceType::cpu ? "the host" : "a GPU", ")"));
    }
    if (const auto difference = first_difference(*circle.ranks, list.bytes())) {
      problem = cat("Ranks that shard state must train the same parameters alike, but rank 0 of a ",
                    "data group has ", difference->first, " where its rank ", difference->rank,
                    " has ", difference->other, ".");
    }
    circle.ranks_in_group = gather_values(*circle.ranks, group.rank());
    circle.only = std::ranges::max(gather_values(*circle.ranks, circles.size())) == 1;

    // The set of the rank that the layout picked counts the parameter.
    std::string flags;
    for (const std::size_t index : circle.parameters) flags += owned[index] ? '1' : '0';
    std::vector<std::string> out(circle.ranks->size());
    for (int position = 0; position < circle.set_size; ++position) {
      if (flags.find('1') != std::string::npos) out[circle.peer(position)] = flags;
    }
    for (const std::string& theirs : exchange_texts(*circle.ranks, out)) {
      for (std::size_t i = 0; i < theirs.size(); ++i) {
        if (theirs[i] == '1') members[circle.parameters.at(i)].counted = true;
      }
    }
  }
  require(problem.empty(), problem);
}

u64 Sharing::signature(Entries entries) const {
  std::string text;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i].circle < 0) continue;
    const Circle& circle = circles[members[i].circle];
    const auto& shape = entries[i].weight.shape;
    text += cat(i, " ", circle.set_size, " ", members[i].own.begin, " ", members[i].own.end, shape,
                dense_strides(shape, entries[i].order));
  }
  return hash_of(text);
}

}  // namespace zero
}  // namespace halfstep

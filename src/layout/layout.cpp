#include "layout/layout.h"

#include <algorithm>
#include <numeric>

#include "comm/collectives.h"

namespace halfstep {

Layout::Layout(Communicator& group, std::span<const Holding> holdings)
    : order_(holdings.size()), tensors_by_rank_(group.size()) {
  std::vector<Part> parts;
  raise_on_all_ranks(group, [&] {
    for (const Holding& held : holdings) parts.push_back(part_of(held.placement, *held.local));
  });

  std::vector<std::size_t> in_charge;
  std::vector<std::string> messages(group.size());
  for (std::size_t i = 0; i < holdings.size(); ++i) {
    const std::size_t rank =
        in_charge.emplace_back(coordinator_of(holdings[i].placement.name, messages.size()));
    Writer writer;
    write_entry(writer, holdings[i].placement, parts[i], holdings[i].traits);
    messages[rank] += writer.bytes();
    ++tensors_by_rank_[rank];
  }
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](std::size_t i) { return in_charge[i]; });

  messages = exchange_texts(group, messages);
  raise_on_all_ranks(group, [&] { directory_ = read_directory(messages); }, false);
  std::vector<char> owners;
  owners.reserve(directory_.holders.size());
  for (const Holder& holder : directory_.holders) owners.push_back(holder.owner ? 1 : 0);
  owned_ = from_directory(group, owners);
}

std::vector<std::string> Layout::texts_to_directory(Communicator& group,
                                                    const std::vector<std::string>& texts) const {
  std::vector<std::string> messages;
  auto next = order_.begin();
  for (const std::size_t count : tensors_by_rank_) {
    Writer writer;
    for (std::size_t i = 0; i < count; ++i) writer.text(texts[*next++]);
    messages.push_back(writer.bytes());
  }
  std::vector<std::string> arrived;
  for (const std::string& message : exchange_texts(group, messages)) {
    for (Reader reader(message); !reader.done();) arrived.emplace_back(reader.text());
  }
  return arrived;
}

void Layout::swap(Communicator& group, const void* send, std::vector<std::size_t> send_counts,
                  void* receive, std::vector<std::size_t> receive_counts, std::size_t size) {
  for (auto& count : send_counts) count *= size;
  for (auto& count : receive_counts) count *= size;
  group.all_to_all({send, send_counts, receive, receive_counts});
}

}  // namespace halfstep

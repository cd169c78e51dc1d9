#include "comm/collectives.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "core/text.h"

namespace halfstep {

std::vector<std::string> gather_cut(Communicator& group, std::string_view own, std::size_t limit) {
  const u64 size = std::min(own.size(), limit);
  const std::size_t slot = sizeof size + limit;
  std::string slots(slot * group.size(), '\0');
  std::memcpy(&slots[slot * group.rank()], &size, sizeof size);
  own.copy(&slots[slot * group.rank() + sizeof size], size);
  group.all_gather({slots.data(), slot});

  std::vector<std::string> texts;
  for (int rank = 0; rank < group.size(); ++rank) {
    u64 sent = 0;
    std::memcpy(&sent, &slots[slot * rank], sizeof sent);
    texts.push_back(slots.substr(slot * rank + sizeof sent, std::min<u64>(sent, limit)));
  }
  return texts;
}

std::vector<std::string> gather_texts(Communicator& group, std::string_view own) {
  constexpr u64 kMostPadding = u64{1} << 20;
  const auto sizes = gather_values<u64>(group, own.size());
  const u64 longest = std::ranges::max(sizes);
  const u64 total = std::reduce(sizes.begin(), sizes.end());
  if (longest == 0) return std::vector<std::string>(group.size());
  if (longest * sizes.size() <= 2 * total + kMostPadding) return gather_cut(group, own, longest);

  std::string joined;
  for (const std::string& text : texts_on_rank_0(group, std::string(own))) joined += text;
  joined = broadcast_text(group, joined);
  std::vector<std::string> texts;
  for (u64 start = 0; const u64 size : sizes) {
    texts.push_back(joined.substr(start, size));
    start += size;
  }
  return texts;
}

std::vector<std::string> texts_on_rank_0(Communicator& group, std::string own) {
  std::vector<std::string> texts(group.size());
  texts[0] = std::move(own);
  return exchange_texts(group, texts);
}

std::string broadcast_text(Communicator& group, std::string_view text) {
  const auto ranks = static_cast<std::size_t>(group.size());
  const u64 size = gather_values<u64>(group, text.size())[0];
  if (size == 0) return {};
  // Rank 0 deals the text out in shares, and all ranks then gather those.
  const std::size_t share = (size + ranks - 1) / ranks;
  std::string dealt(group.rank() == 0 ? text : "");
  dealt.resize(group.rank() == 0 ? share * ranks : 0);
  const std::vector<std::size_t> send_bytes(ranks, dealt.size() / ranks);
  std::vector<std::size_t> receive_bytes(ranks);
  receive_bytes[0] = share;
  std::string all(share * ranks, '\0');
  group.all_to_all({dealt.data(), send_bytes, &all[share * group.rank()], receive_bytes});
  group.all_gather({all.data(), share});
  all.resize(size);
  return all;
}

DistinctTexts distinct_texts(Communicator& group, std::string_view own) {
  const auto hashes = gather_values(group, hash_of(own));
  DistinctTexts distinct;
  std::map<u64, std::size_t> places;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (places.emplace(hashes[rank], places.size()).second) distinct.first_ranks.push_back(rank);
  }
  distinct.own = places[hashes[group.rank()]];
  if (places.size() == 1) {
    distinct.texts = {std::string(own)};
    return distinct;
  }
  auto all = gather_texts(group, distinct.first_ranks[distinct.own] == group.rank() ? own : "");
  for (const int rank : distinct.first_ranks) distinct.texts.push_back(std::move(all[rank]));
  return distinct;
}

std::vector<std::string> exchange_texts(Communicator& group, const std::vector<std::string>& out) {
  const auto ranks = static_cast<std::size_t>(group.size());
  require(out.size() == ranks, "There are ", out.size(), " messages for ", ranks, " ranks.");
  std::vector<std::size_t> send_bytes;
  std::string send;
  for (const auto& text : out) {
    send_bytes.push_back(text.size());
    send += text;
  }
  const std::vector<std::size_t> one_size_each(ranks, sizeof(std::size_t));
  std::vector<std::size_t> receive_bytes(ranks);
  group.all_to_all({send_bytes.data(), one_size_each, receive_bytes.data(), one_size_each});

  std::string received(std::reduce(receive_bytes.begin(), receive_bytes.end()), '\0');
  group.all_to_all({send.data(), send_bytes, received.data(), receive_bytes});
  std::vector<std::string> texts;
  std::size_t start = 0;
  for (const std::size_t size : receive_bytes) {
    texts.push_back(received.substr(start, size));
    start += size;
  }
  return texts;
}

std::vector<std::string> exchange_texts(Communicator& group, const std::vector<Writer>& out) {
  std::vector<std::string> texts(out.size());
  std::ranges::transform(out, texts.begin(), &Writer::bytes);
  return exchange_texts(group, texts);
}

std::optional<Difference> first_difference(Communicator& group, const std::string& list) {
  const auto hashes = gather_values(group, hash_of(list));
  const auto odd = std::ranges::find_if(hashes, [&](u64 hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return std::nullopt;
  const auto rank = static_cast<int>(odd - hashes.begin());
  const bool speaks = group.rank() == 0 || group.rank() == rank;
  const auto lists =
      exchange_texts(group, std::vector<std::string>(group.size(), speaks ? list : ""));
  Difference found{"", rank, ""};
  for (Reader a(lists[0]), b(lists[rank]); found.first == found.other && !(a.done() && b.done());) {
    found.first = a.done() ? "nothing more" : a.text();
    found.other = b.done() ? "nothing more" : b.text();
  }
  return found;
}

namespace {

const char* kind_of(const Error& error) {
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) return "A";
  return dynamic_cast<const CheckpointError*>(&error) != nullptr ? "C" : "S";
}

}  // namespace

Failure::Failure(const Error& error) : bytes(cat(kind_of(error), error.what())) {}

Failure::Failure(std::string_view sent, int rank)
    : bytes(cat(sent.empty() ? "S" : sent.substr(0, 1), rank < 0 ? "" : cat("On rank ", rank, ": "),
                sent.substr(sent.empty() ? 0 : 1))) {}

void Failure::raise() const {
  if (bytes.starts_with('A')) throw ArgumentError(bytes.substr(1));
  if (bytes.starts_with('C')) throw CheckpointError(bytes.substr(1));
  throw StepError(bytes.substr(1));
}

std::size_t note_limit(const Communicator& group) { return group.size() <= 256 ? 4096 : 1024; }

void agree(Communicator& group, const std::optional<Failure>& own, bool located) {
  const auto failed = gather_values<char>(group, own ? 1 : 0);
  const auto first = std::ranges::find(failed, 1);
  if (first == failed.end()) return;
  const auto rank = static_cast<int>(first - failed.begin());
  const auto notes = gather_cut(group, own ? own->bytes : "", note_limit(group));
  Failure(notes[rank], located && group.size() > 1 ? rank : -1).raise();
}

void raise_on_all_ranks(Communicator& group, const std::function<void()>& work, bool located) {
  std::optional<Failure> failure;
  try {
    work();
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error& error) {
    failure.emplace(error);
  } catch (const std::bad_alloc&) {
    if (group.size() == 1) throw;
    failure.emplace(StepError("There is not enough memory."));
  }
  agree(group, failure, located);
}

std::vector<std::string> ask_ranks(Communicator& group, const std::vector<Writer>& questions,
                                   const Answer& answer) {
  const auto heard = exchange_texts(group, questions);
  std::vector<Writer> replies(heard.size());
  raise_on_all_ranks(group, [&] { answer(heard, replies); }, false);
  return exchange_texts(group, replies);
}

}  // namespace halfstep

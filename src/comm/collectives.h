// Exchanges of host data, built from a communicator's two operations.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/error.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/wire.h"

namespace halfstep {

/// Gathers every rank's trivially copyable value, in one collective.
template <class T>
std::vector<T> gather_values(Communicator& group, const T& own) {
  std::vector<T> all(group.size(), own);
  group.all_gather({all.data(), sizeof(T)});
  return all;
}

/// Gathers every rank's text, cut to `limit` bytes, in one collective.
std::vector<std::string> gather_cut(Communicator& group, std::string_view own, std::size_t limit);
/// Gathers every rank's whole text. Takes one collective if all are empty.
std::vector<std::string> gather_texts(Communicator& group, std::string_view own);
/// Sends `out[r]` to rank r, and returns what each rank sent here.
std::vector<std::string> exchange_texts(Communicator& group, const std::vector<std::string>& out);
std::vector<std::string> exchange_texts(Communicator& group, const std::vector<Writer>& out);
/// Every rank's text on rank 0. The others get empty ones.
std::vector<std::string> texts_on_rank_0(Communicator& group, std::string own);
/// Rank 0's text on all ranks. No rank sends more than its length, however many there are.
std::string broadcast_text(Communicator& group, std::string_view text);

struct DistinctTexts {
  std::vector<std::string> texts;
  std::vector<int> first_ranks;  ///< The lowest rank that has each text.
  std::size_t own = 0;           ///< The index of this rank's text.
};
/// Gathers each different text once, for texts that most ranks have in common.
DistinctTexts distinct_texts(Communicator& group, std::string_view own);

struct Difference {
  std::string first;  ///< Rank 0's item.
  int rank;
  std::string other;
};
/// Compares all ranks' lists, made of Writer::text. Only hashes travel if they are equal.
std::optional<Difference> first_difference(Communicator& group, const std::string& list);

/// An error on its way to the other ranks.
struct Failure {
  explicit Failure(const Error& error);
  /// Rebuilds a failure from the `bytes` that `rank` sent.
  Failure(std::string_view sent, int rank);

  [[noreturn]] void raise() const;

  std::string bytes;  ///< The error's kind, then its message.
};

/// The most bytes of an error message, or of a list of faulty tensors, that a rank sends.
std::size_t note_limit(const Communicator& group);

/// If any rank has a failure, all throw the lowest such rank's. `located` adds which rank that is.
void agree(Communicator& group, const std::optional<Failure>& own, bool located = true);
/// Runs the local work, and throws on all ranks if it throws on any.
void raise_on_all_ranks(Communicator& group, const std::function<void()>& work,
                        bool located = true);

/// Is given each rank's question, and writes each rank's reply.
using Answer = std::function<void(const std::vector<std::string>&, std::vector<Writer>&)>;
/// Sends `questions[r]` to rank r, and returns its reply. If `answer` throws on any rank, all do.
std::vector<std::string> ask_ranks(Communicator& group, const std::vector<Writer>& questions,
                                   const Answer& answer);

/// The communicator of a process that steps by itself.
class Alone final : public Communicator {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  /// The only slot is this rank's own, wherever it lies.
  void all_gather(const Slots& /*slots*/) override {}
  void all_to_all(const Pieces& pieces) override {
    std::copy_n(static_cast<const char*>(pieces.send), pieces.send_bytes[0],
                static_cast<char*>(pieces.receive));
  }
};

}  // namespace halfstep

// Helpers shared by the MPI and NCCL communicators.
#pragma once

#include <halfstep/communicator.h>

#include <chrono>
#include <numeric>
#include <thread>

#include "core/text.h"

namespace halfstep::comm {

using Seconds = std::chrono::duration<double>;

inline void check_timeout(Seconds timeout) {
  require(timeout.count() > 0, "A communicator's timeout must be positive, not ", timeout.count(),
          " s.");
}

inline std::size_t total(std::span<const std::size_t> bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), std::size_t{0});
}

inline std::vector<Bytes> back_to_back(const void* start, std::span<const std::size_t> sizes) {
  std::vector<Bytes> pieces;
  auto* next = static_cast<std::byte*>(const_cast<void*>(start));
  for (const std::size_t size : sizes) {
    pieces.push_back({next, size});
    next += size;
  }
  return pieces;
}

inline void check_pieces(const Pieces& pieces, int rank, int size) {
  require(std::ssize(pieces.send_bytes) == size && std::ssize(pieces.receive_bytes) == size,
          "all_to_all needs a size for each of ", size, " ranks, but got ",
          pieces.send_bytes.size(), " to send and ", pieces.receive_bytes.size(), " to receive.");
  require(pieces.send_bytes[rank] == pieces.receive_bytes[rank], "all_to_all: rank ", rank,
          " sends itself ", pieces.send_bytes[rank], " bytes, but expects ",
          pieces.receive_bytes[rank], ".");
}

inline void check_exchange(const Exchange& exchange, int rank, int size) {
  require(std::ssize(exchange.to) == size && std::ssize(exchange.from) == size,
          "An exchange needs a piece for each of ", size, " ranks, but got ", exchange.to.size(),
          " to send and ", exchange.from.size(), " to receive.");
  require(exchange.to[rank].bytes == 0 && exchange.from[rank].bytes == 0, "In an exchange, rank ",
          rank, " has a piece for itself.");
  require(exchange.tag == 0 || exchange.tag == 1, "An exchange's tag must be 0 or 1, not ",
          exchange.tag, ".");
}

/// Polls `done` until it is true. Never sleeps, since a transport may move data only when polled.
template <class Done>
void poll(Seconds timeout, const char* what, int rank, Done done) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    require<CommunicationError>(std::chrono::steady_clock::now() - start < timeout, what,
                                " has not ended on rank ", rank, " after ", timeout.count(),
                                " s. Another rank has died, is late, or makes other calls.");
    std::this_thread::yield();
  }
}

/// Refuses every exchange after one that failed, since the ranks are then out of step.
class Fuse {
 public:
  template <class Exchange>
  void run(Exchange exchange) {
    require<CommunicationError>(!blown_, "This communicator failed earlier: ", cause_);
    blown_ = true;
    try {
      exchange();
    } catch (const std::exception& error) {
      cause_ = error.what();
      throw CommunicationError(cause_);
    }
    blown_ = false;
  }

  [[nodiscard]] bool blown() const { return blown_; }

 private:
  bool blown_ = false;
  std::string cause_;
};

}  // namespace halfstep::comm

// How the ranks that take a step together exchange their totals.
#pragma once

#include <halfstep/tensor.h>

#include <cstddef>

namespace halfstep {

/// One slot of `bytes_per_rank` for each rank, back to back.
struct Slots {
  void* data = nullptr;
  std::size_t bytes_per_rank = 0;
  Device device{};
  void* stream = nullptr;  ///< On a GPU, the cudaStream_t on which to queue the exchange.
};

class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Each rank has filled its own slot. Afterwards all slots are filled on every rank.
  virtual void all_gather(const Slots& slots) = 0;
};

}  // namespace halfstep

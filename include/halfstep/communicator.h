// How the ranks that take a step together exchange bytes.
#pragma once

#include <halfstep/tensor.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace halfstep {

/// One slot of `bytes_per_rank` for each rank, back to back.
struct Slots {
  void* data = nullptr;
  std::size_t bytes_per_rank = 0;
  Device device{};
  void* stream = nullptr;  ///< On a GPU, the cudaStream_t on which to queue the exchange.
};

/// One piece for each rank and one from each, back to back in rank order. Any may be empty.
struct Pieces {
  const void* send = nullptr;
  std::span<const std::size_t> send_bytes{};
  void* receive = nullptr;  ///< Apart from `send`.
  std::span<const std::size_t> receive_bytes{};
  Device device{};
  void* stream = nullptr;
};

/// All ranks make the same calls in the same order. A call on host memory has finished when it
/// returns; one on a GPU's need only be queued. A failure or timeout throws CommunicationError.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// Every communicator takes host memory. What it cannot reach, halfstep copies there first.
  [[nodiscard]] virtual bool reaches(Device device) const { return device.type == DeviceType::cpu; }

  /// Each rank has filled its own slot. Afterwards all slots are filled on every rank.
  virtual void all_gather(const Slots& slots) = 0;
  virtual void all_to_all(const Pieces& pieces) = 0;
};

struct Parallel {
  /// All ranks that take the step together. Without one, this rank is alone.
  std::shared_ptr<Communicator> group{};
  /// The ranks over which halfstep averages gradients. Without one, they come averaged. Every data
  /// group lies within `group`, and all its ranks name it.
  std::shared_ptr<Communicator> data{};
  /// Where entry g is set, it takes the place of `data` for parameter group g.
  std::vector<std::shared_ptr<Communicator>> group_data{};
};

}  // namespace halfstep

// The interface through which the ranks that step together exchange bytes.
#pragma once

#include <halfstep/tensor.h>
#include <halfstep/zero.h>

#include <chrono>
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
  void* receive = nullptr;  ///< Must not overlap `send`.
  std::span<const std::size_t> receive_bytes{};
  Device device{};
  void* stream = nullptr;
};

struct Bytes {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// One piece for each rank and one from each, anywhere in memory. Any may be empty, and this rank's
/// own are. Outgoing pieces may overlap.
struct Exchange {
  std::span<const Bytes> to{};
  std::span<const Bytes> from{};
  Device device{};
  void* stream = nullptr;
  int tag = 0;  ///< 0, or 1 where the communicator `has_tags`.
};

/// Each rank sends one array for each rank, back to back, and receives the sum of those for it.
struct Sums {
  const void* send = nullptr;
  void* receive = nullptr;
  std::size_t count = 0;  ///< The elements in one array.
  DType dtype = DType::float32;
  Device device{};
  void* stream = nullptr;
};

/// A call that has been started. Several may be under way, and be waited for in any order.
class Pending {
 public:
  virtual ~Pending() = default;

  /// Drives a transport that moves data only when polled. Does not block.
  virtual void poll() {}
  /// Waits up to `limit`, and says whether `wait` would now return at once. With the default,
  /// backward waits for a rank that lags, and so hangs if that one is inside another collective.
  virtual bool wait_for(std::chrono::milliseconds /*limit*/) { return true; }
  /// Called once. On host memory it blocks; on a GPU's it need only make `stream` wait.
  virtual void wait(void* stream) = 0;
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

  // The async calls that ZeRO uses. On a GPU they come after the work on the given stream, and
  // should not hold up later work there. A null result, which the defaults always give, means that
  // there is nothing to wait for. Whatever may touch the data after a failure must keep `memory`.

  virtual std::unique_ptr<Pending> start_exchange(const Exchange& exchange,
                                                  const std::shared_ptr<void>& memory);
  /// Whether exchanges of `device`'s memory with tag 1 pair only with each other, so that ranks may
  /// start them at different points among their other calls. Without tags, backward waits for the
  /// other ranks of its node, as `Pending::wait` does.
  [[nodiscard]] virtual bool has_tags(Device /*device*/) const { return false; }
  virtual std::unique_ptr<Pending> start_all_gather(const Slots& slots,
                                                    const std::shared_ptr<void>& memory);
  [[nodiscard]] virtual bool has_reduce_scatter() const { return false; }
  virtual std::unique_ptr<Pending> start_reduce_scatter(const Sums& sums,
                                                        const std::shared_ptr<void>& memory);
};

struct Parallel {
  /// All ranks that take the step together. Null means a single rank.
  std::shared_ptr<Communicator> group{};
  /// The data-parallel group, over which halfstep averages gradients. If null, they arrive
  /// averaged. Every data-parallel group lies within `group`, and all its ranks name it.
  std::shared_ptr<Communicator> data{};
  /// Where entry g is set, it takes the place of `data` for parameter group g.
  std::vector<std::shared_ptr<Communicator>> group_data{};
  /// Shards the state over the data-parallel groups. With ZeRO, `data` defaults to `group`.
  Zero zero{};
  /// All ranks of a data-parallel group start from its rank 0's weights.
  bool broadcast_weights = true;
};

}  // namespace halfstep

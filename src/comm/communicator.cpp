// The default async calls, for communicators that implement only the blocking ones.
#include <halfstep/communicator.h>

#include "comm/engine.h"

namespace halfstep {

std::unique_ptr<Pending> Communicator::start_exchange(const Exchange& exchange,
                                                      const std::shared_ptr<void>& /*memory*/) {
  comm::check_exchange(exchange, rank(), size());
  // With one piece each way, `all_to_all` takes them where they lie.
  for (int distance = 1; distance < size(); ++distance) {
    const int to = (rank() + distance) % size();
    const int from = (rank() + size() - distance) % size();
    std::vector<std::size_t> send_bytes(size());
    std::vector<std::size_t> receive_bytes(size());
    send_bytes[to] = exchange.to[to].bytes;
    receive_bytes[from] = exchange.from[from].bytes;
    all_to_all({exchange.to[to].data, send_bytes, exchange.from[from].data, receive_bytes,
                exchange.device, exchange.stream});
  }
  return nullptr;
}

std::unique_ptr<Pending> Communicator::start_all_gather(const Slots& slots,
                                                        const std::shared_ptr<void>& /*memory*/) {
  all_gather(slots);
  return nullptr;
}

std::unique_ptr<Pending> Communicator::start_reduce_scatter(
    const Sums& /*sums*/, const std::shared_ptr<void>& /*memory*/) {
  throw ArgumentError("This communicator has no reduce-scatter.");
}

}  // namespace halfstep

// Collectives on a device's memory, through the host where the communicator cannot reach it.
#pragma once

#include <halfstep/communicator.h>

#include <functional>
#include <numeric>
#include <vector>

#include "backend/device_ops.h"

namespace halfstep {

/// `ops` is called only if copies are needed.
inline void all_gather_on(Communicator& group, const Slots& slots,
                          const std::function<DeviceOps&()>& ops) {
  if (group.reaches(slots.device)) return group.all_gather(slots);
  std::vector<char> host(slots.bytes_per_rank * group.size());
  const std::size_t own = slots.bytes_per_rank * group.rank();
  ops().download(host.data() + own, static_cast<char*>(slots.data) + own, slots.bytes_per_rank);
  group.all_gather({host.data(), slots.bytes_per_rank});
  ops().upload(slots.data, host.data(), host.size());
}

inline void all_to_all_on(Communicator& group, const Pieces& pieces, DeviceOps& ops) {
  if (group.reaches(pieces.device)) return group.all_to_all(pieces);
  std::vector<char> send(std::reduce(pieces.send_bytes.begin(), pieces.send_bytes.end()));
  std::vector<char> receive(std::reduce(pieces.receive_bytes.begin(), pieces.receive_bytes.end()));
  ops.download(send.data(), pieces.send, send.size());
  group.all_to_all({send.data(), pieces.send_bytes, receive.data(), pieces.receive_bytes});
  ops.upload(pieces.receive, receive.data(), receive.size());
}

}  // namespace halfstep

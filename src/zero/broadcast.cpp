#include "zero/broadcast.h"

#include <algorithm>
#include <utility>

#include "comm/collectives.h"
#include "zero/async_collective.h"

namespace halfstep::zero {
namespace {

// A tree broadcast: each turn doubles the number of ranks that have the values.
void broadcast_bucket(Communicator& ranks, ChunkList& list, std::size_t size, Device device,
                      DeviceOps& ops) {
  const int rank = ranks.rank();
  const auto memory = ops.allocate(size);
  const Bytes bytes{memory.get(), size};
  if (rank == 0) ops.pack(list, memory.get(), nullptr);
  for (int have = 1; have < ranks.size(); have *= 2) {
    std::vector<Bytes> to(ranks.size());
    std::vector<Bytes> from(ranks.size());
    if (rank < have && rank + have < ranks.size()) to[rank + have] = bytes;
    if (rank >= have && rank < 2 * have) from[rank - have] = bytes;
    AsyncCollective collective(ranks, device, ops, memory);
    collective.exchange(std::move(to), std::move(from));
    collective.finish();
  }
  if (rank != 0) ops.unpack(list, memory.get());
  ops.finish();
  list.chunks.clear();
}

}  // namespace

void broadcast_weights(const DataGroup& data_group, Entries entries,
                       const std::function<bool(std::size_t)>& is_new, i64 bucket_bytes,
                       DeviceOps& ops, int threads) {
  Communicator& ranks = *data_group.ranks;
  std::string own;
  for (const std::size_t parameter : data_group.parameters) own += is_new(parameter) ? '1' : '0';
  const std::vector<std::string> out(ranks.size(), ranks.rank() == 0 ? own : "");
  const std::string chosen = exchange_texts(ranks, out)[0];

  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    const i64 capacity = bucket_bytes / static_cast<i64>(size_of(dtype));
    ChunkList list{.chunks = {}, .layouts = {}, .threads = threads};
    i64 filled = 0;
    const auto send = [&] {
      broadcast_bucket(ranks, list, std::exchange(filled, 0) * size_of(dtype),
                       entries[0].weight.device, ops);
    };
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      const Entry& entry = entries[data_group.parameters.at(i)];
      if (chosen[i] == '0' || entry.weight.dtype != dtype) continue;
      const Operand weight = operand_of(entry.weight, entry.order, entry.name, list.layouts);
      for (i64 first = 0; first < entry.weight.elements();) {
        const i64 count = std::min(entry.weight.elements() - first, capacity - filled);
        add_chunks(list.chunks, {weight, first, count, filled});
        first += count;
        filled += count;
        if (filled == capacity) send();
      }
    }
    if (filled > 0) send();
  }
}

}  // namespace halfstep::zero

#include "monitor/stats_gather.h"

#include <cstring>
#include <map>

#include "backend/cpu/cpu_backend.h"
#include "comm/collectives.h"
#include "comm/device_link.h"
#include "comm/wire.h"

namespace halfstep {

StatsGather::StatsGather(const ParallelContext& parallel, const Parameters& parameters, int writer)
    : writer_(writer), send_bytes_(parallel.group().size()) {
  Writer list;
  for (std::size_t i = 0; i < parameters.entries().size(); ++i) {
    list.text(parallel.name_of(parameters, i));
    list.number(parameters.at(i).counted ? 1 : 0);
  }
  std::vector<std::string> out(parallel.group().size());
  out[writer] = list.bytes();
  send_bytes_[writer] = parameters.entries().size() * sizeof(math::TensorStats);

  std::map<std::string, std::size_t> numbers;
  for (const std::string& message : exchange_texts(parallel.group(), out)) {
    std::size_t& bytes = receive_bytes_.emplace_back();
    for (Reader reader(message); !reader.done(); bytes += sizeof(math::TensorStats)) {
      const auto [found, fresh] = numbers.emplace(reader.text(), names_.size());
      if (fresh) names_.push_back(found->first);
      rows_.push_back(reader.number() != 0 ? found->second : kUncounted);
    }
  }
}

Later StatsGather::collect(Communicator& group, const void* tensor_stats, DeviceContext& device) {
  const Device where = device.backend().state_device();
  const bool on_host = where.type == DeviceType::cpu;
  const std::size_t bytes = rows_.size() * sizeof(math::TensorStats);
  if (group.size() > 1) {
    const std::size_t room = bytes + send_bytes_[writer_] + 1;
    if (!buffer_ && on_host) buffer_ = cpu::allocate_host(room, Paging::on_write, 0);
    if (!buffer_) device.ops().clear((buffer_ = device.ops().allocate(room)).get(), room);
    if (tensor_stats == nullptr) tensor_stats = static_cast<char*>(buffer_.get()) + bytes;
    Pieces chunks{tensor_stats, send_bytes_, buffer_.get(), receive_bytes_, where};
    if (on_host) {
      group.all_to_all(chunks);
    } else {
      device.ops().join();
      chunks.stream = device.ops().stream();
      all_to_all_on(group, chunks, device.ops());
      device.ops().join();
    }
    tensor_stats = buffer_.get();
  }
  if (bytes == 0 || tensor_stats == nullptr) return {};
  if (on_host) return at_hand(tensor_stats, bytes);
  return device.ops().download_later(tensor_stats, bytes);
}

std::vector<math::TensorStats> StatsGather::sum(std::string_view collected) const {
  std::vector<math::TensorStats> sums(names_.size());
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    if (rows_[i] == kUncounted) continue;
    math::TensorStats part{};
    std::memcpy(&part, collected.data() + i * sizeof part, sizeof part);
    for (const auto field : math::kStatsFields) sums[rows_[i]].*field += part.*field;
  }
  return sums;
}

}  // namespace halfstep

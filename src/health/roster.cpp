#include "health/roster.h"

#include <cstring>
#include <map>

#include "backend/cpu/host_memory.h"
#include "comm/collectives.h"
#include "comm/device_link.h"
#include "comm/wire.h"

namespace halfstep::health {

Roster::Roster(Communicator& group, int writer, std::span<const Listed> own)
    : writer_(writer), send_bytes_(group.size()) {
  Writer list;
  for (const auto& [name, counted] : own) {
    list.text(name);
    list.number(counted ? 1 : 0);
  }
  std::vector<std::string> out(group.size());
  out[writer] = list.bytes();
  send_bytes_[writer] = own.size() * sizeof(math::Survey);

  std::map<std::string, std::size_t> numbers;
  for (const std::string& message : exchange_texts(group, out)) {
    std::size_t& bytes = receive_bytes_.emplace_back();
    for (Reader reader(message); !reader.done(); bytes += sizeof(math::Survey)) {
      const auto [found, fresh] = numbers.emplace(reader.text(), names_.size());
      if (fresh) names_.push_back(found->first);
      rows_.push_back(reader.number() != 0 ? found->second : kUncounted);
    }
  }
}

Later Roster::collect(Communicator& group, const void* surveys, Device device,
                      const std::function<Tools&()>& tools) {
  const bool on_host = device.type == DeviceType::cpu;
  const std::size_t bytes = rows_.size() * sizeof(math::Survey);
  if (group.size() > 1) {
    const std::size_t room = bytes + send_bytes_[writer_] + 1;
    if (!buffer_ && on_host) buffer_ = cpu::allocate_host(room, Paging::on_write, 0);
    if (!buffer_) tools().clear((buffer_ = tools().allocate(room)).get(), room);
    if (surveys == nullptr) surveys = static_cast<char*>(buffer_.get()) + bytes;
    Pieces pieces{surveys, send_bytes_, buffer_.get(), receive_bytes_, device};
    if (on_host) {
      group.all_to_all(pieces);
    } else {
      tools().join();
      pieces.stream = tools().stream();
      all_to_all_on(group, pieces, tools());
      tools().join();
    }
    surveys = buffer_.get();
  }
  if (bytes == 0 || surveys == nullptr) return {};
  if (on_host) return at_hand(surveys, bytes);
  return tools().download_later(surveys, bytes);
}

std::vector<math::Survey> Roster::sum(std::string_view collected) const {
  std::vector<math::Survey> sums(names_.size());
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    if (rows_[i] == kUncounted) continue;
    math::Survey part{};
    std::memcpy(&part, collected.data() + i * sizeof part, sizeof part);
    for (const auto field : math::kSurveyFields) sums[rows_[i]].*field += part.*field;
  }
  return sums;
}

}  // namespace halfstep::health

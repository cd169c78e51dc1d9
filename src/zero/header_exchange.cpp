#include "zero/header_exchange.h"

#include "core/cursor.h"

namespace halfstep::zero {

HeaderExchange::HeaderExchange(Communicator& ranks, const std::string& usual, Device device,
                               DeviceOps& ops)
    : ranks_(ranks),
      ops_(ops),
      slot_bytes_(usual.size()),
      // Use the GPU where possible, since a GPU transport must synchronize to send host memory.
      device_(ranks.reaches(device) ? device : Device{}),
      memory_(device_.type == DeviceType::cpu ? *host_ : ops),
      usual_(allocate()),
      posted_(allocate()) {
  write(usual_.get(), usual);
}

void HeaderExchange::write(void* slots, const std::string& header) {
  memory_.upload(at_offset<char>(slots, slot_bytes_ * ranks_.rank()), header.data(), slot_bytes_);
}

void HeaderExchange::start(const std::shared_ptr<void>& slots) {
  in_flight_.emplace_back(ranks_, device_, ops_, slots).all_gather(slots.get(), slot_bytes_);
}

void HeaderExchange::post_usual(AdaptiveTimeout& timeout) {
  constexpr std::size_t kMostInFlight = 32;
  while (in_flight_.size() >= kMostInFlight && timeout.wait_for(in_flight_.front())) {
    in_flight_.front().finish();
    in_flight_.pop_front();
  }
  start(usual_);
}

void HeaderExchange::post(const std::string& header) {
  if (posted_.use_count() > 1) posted_ = allocate();  // The last header is in flight.
  write(posted_.get(), header);
  start(posted_);
}

bool HeaderExchange::arrived(AdaptiveTimeout& timeout) const {
  return in_flight_.empty() || timeout.wait_for(in_flight_.back());
}

void HeaderExchange::finish() {
  for (; !in_flight_.empty(); in_flight_.pop_front()) in_flight_.front().finish();
}

Headers HeaderExchange::collect() {
  finish();
  std::string all(slot_bytes_ * ranks_.size(), 0);
  memory_.download(all.data(), posted_.get(), all.size());
  std::vector<std::string> slots;
  for (std::size_t start = 0; start < all.size(); start += slot_bytes_) {
    slots.push_back(all.substr(start, slot_bytes_));
  }
  return Headers(std::move(slots));
}

}  // namespace halfstep::zero

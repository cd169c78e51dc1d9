#include "zero/parcel.h"

#include <utility>

namespace halfstep::zero {

Parcel::Parcel(Communicator& ranks, Device device, Tools& tools, std::shared_ptr<void> memory)
    : ranks_(ranks),
      tools_(tools),
      through_host_(!ranks.reaches(device)),
      device_(through_host_ ? Device{} : device),
      cargo_(std::make_shared<Cargo>(Cargo{std::move(memory), {}})) {}

Parcel::~Parcel() {
  try {
    if (pending_) pending_->wait(stream());
  } catch (...) {  // NOLINT(bugprone-empty-catch): whoever needs the result has heard of it.
  }
}

void* Parcel::stream() {
  if (device_.type == DeviceType::cpu) return nullptr;
  tools_.join();
  return tools_.stream();
}

void* Parcel::carried(Bytes bytes, bool leaves, bool arrives) {
  if (!through_host_ || bytes.bytes == 0) return bytes.data;
  void* copy = cargo_->copies.emplace_back(bytes.bytes).data();
  if (leaves) tools_.download(copy, bytes.data, bytes.bytes);
  if (arrives) arrivals_.emplace_back(bytes, copy);
  return copy;
}

void Parcel::exchange(std::vector<Bytes> to, std::vector<Bytes> from) {
  Bytes last{};
  void* copy = nullptr;
  for (Bytes& piece : to) {
    if (piece.bytes == 0) continue;
    // A shard of weights goes to many ranks, and needs one copy.
    if (piece.data != last.data || piece.bytes != last.bytes) copy = carried(piece, true, false);
    last = std::exchange(piece, {copy, piece.bytes});
  }
  for (Bytes& piece : from) piece.data = carried(piece, false, true);
  pending_ = ranks_.start_exchange({to, from, device_, stream()}, cargo_);
}

void Parcel::all_gather(void* slots, std::size_t bytes_per_rank) {
  void* data = carried({slots, bytes_per_rank * ranks_.size()}, true, true);
  pending_ = ranks_.start_all_gather({data, bytes_per_rank, device_, stream()}, cargo_);
}

void Parcel::reduce_scatter(Sums sums) {
  const std::size_t bytes = sums.count * size_of(sums.dtype);
  sums.send = carried({const_cast<void*>(sums.send), bytes * ranks_.size()}, true, false);
  sums.receive = carried({sums.receive, bytes}, false, true);
  sums.device = device_;
  sums.stream = stream();
  pending_ = ranks_.start_reduce_scatter(sums, cargo_);
}

void Parcel::poll() const {
  if (pending_) pending_->poll();
}

bool Parcel::wait_for(std::chrono::milliseconds limit) const {
  return !pending_ || pending_->wait_for(limit);
}

void Parcel::finish() {
  if (const auto pending = std::move(pending_)) pending->wait(stream());
  for (const auto& [home, copy] : std::exchange(arrivals_, {})) {
    tools_.upload(home.data, copy, home.bytes);
  }
  tools_.join();
}

}  // namespace halfstep::zero

#include "zero/async_collective.h"

#include <utility>

namespace halfstep::zero {

AsyncCollective::AsyncCollective(Communicator& ranks, Device device, DeviceOps& ops,
                                 std::shared_ptr<void> memory)
    : ranks_(ranks),
      ops_(ops),
      through_host_(!ranks.reaches(device)),
      device_(through_host_ ? Device{} : device),
      staging_(std::make_shared<StagingBuffers>(StagingBuffers{std::move(memory), {}})) {}

AsyncCollective::~AsyncCollective() {
  try {
    if (pending_) pending_->wait(stream());
  } catch (...) {  // NOLINT(bugprone-empty-catch): whoever needs the result has heard of it.
  }
}

void* AsyncCollective::stream() {
  if (device_.type == DeviceType::cpu) return nullptr;
  ops_.join();
  return ops_.stream();
}

void* AsyncCollective::carried(Bytes bytes, bool leaves, bool arrives) {
  if (!through_host_ || bytes.bytes == 0) return bytes.data;
  void* copy = staging_->copies.emplace_back(bytes.bytes).data();
  if (leaves) ops_.download(copy, bytes.data, bytes.bytes);
  if (arrives) arrivals_.emplace_back(bytes, copy);
  return copy;
}

void AsyncCollective::exchange(std::vector<Bytes> to, std::vector<Bytes> from, int tag) {
  Bytes last{};
  void* copy = nullptr;
  for (Bytes& chunk : to) {
    if (chunk.bytes == 0) continue;
    // A shard of weights goes to many ranks, and needs one copy.
    if (chunk.data != last.data || chunk.bytes != last.bytes) copy = carried(chunk, true, false);
    last = std::exchange(chunk, {copy, chunk.bytes});
  }
  for (Bytes& chunk : from) chunk.data = carried(chunk, false, true);
  pending_ = ranks_.start_exchange({to, from, device_, stream(), has_tags() ? tag : 0}, staging_);
}

void AsyncCollective::all_gather(void* slots, std::size_t bytes_per_rank) {
  void* data = carried({slots, bytes_per_rank * ranks_.size()}, true, true);
  pending_ = ranks_.start_all_gather({data, bytes_per_rank, device_, stream()}, staging_);
}

void AsyncCollective::reduce_scatter(Sums sums) {
  const std::size_t bytes = sums.count * size_of(sums.dtype);
  sums.send = carried({const_cast<void*>(sums.send), bytes * ranks_.size()}, true, false);
  sums.receive = carried({sums.receive, bytes}, false, true);
  sums.device = device_;
  sums.stream = stream();
  pending_ = ranks_.start_reduce_scatter(sums, staging_);
}

void AsyncCollective::poll() const {
  if (pending_) pending_->poll();
}

bool AsyncCollective::wait_for(std::chrono::milliseconds limit) const {
  return !pending_ || pending_->wait_for(limit);
}

void AsyncCollective::finish() {
  if (const auto pending = std::move(pending_)) pending->wait(stream());
  for (const auto& [home, copy] : std::exchange(arrivals_, {})) {
    ops_.upload(home.data, copy, home.bytes);
  }
  ops_.join();
}

}  // namespace halfstep::zero

// Ranks on threads that move bytes as NCCL does: on streams of their own, ordered only by events.
#pragma once

#include <array>

#include "backend/device_ops.h"
#include "comm/engine.h"
#include "support/cuda.h"
#include "support/thread_ranks.h"

namespace halfstep::test {

class StreamRank final : public Communicator {
 public:
  /// The threads meet through `host`. All share one GPU.
  explicit StreamRank(Rank host, bool reaches_gpu = true)
      : host_(std::move(host)), reaches_gpu_(reaches_gpu) {}

  [[nodiscard]] int rank() const override { return host_->rank(); }
  [[nodiscard]] int size() const override { return host_->size(); }
  [[nodiscard]] bool reaches(Device device) const override {
    return reaches_gpu_ || device.type == DeviceType::cpu;
  }

  void all_gather(const Slots& slots) override {
    finish(start_all_gather(slots, {}), slots.stream);
  }

  void all_to_all(const Pieces& pieces) override {
    move(comm::back_to_back(pieces.send, pieces.send_bytes),
         comm::back_to_back(pieces.receive, pieces.receive_bytes), pieces.device, pieces.stream);
    finish(pending(pieces.device), pieces.stream);
  }

  std::unique_ptr<Pending> start_exchange(const Exchange& exchange,
                                          const std::shared_ptr<void>& /*memory*/) override {
    comm::check_exchange(exchange, rank(), size());
    move(exchange.to, exchange.from, exchange.device, exchange.stream);
    return pending(exchange.device);
  }

  std::unique_ptr<Pending> start_all_gather(const Slots& slots,
                                            const std::shared_ptr<void>& /*memory*/) override {
    List from = equal_parts(slots.data, slots.bytes_per_rank);
    List to(size(), from[rank()]);
    to[rank()] = from[rank()] = {};
    move(to, from, slots.device, slots.stream);
    return pending(slots.device);
  }

  /// Its sum is a mean times the ranks, which is exact for two.
  [[nodiscard]] bool has_reduce_scatter() const override { return size() == 2; }

  std::unique_ptr<Pending> start_reduce_scatter(const Sums& sums,
                                                const std::shared_ptr<void>& /*memory*/) override {
    const std::size_t bytes = sums.count * size_of(sums.dtype);
    const auto count = static_cast<i64>(sums.count);
    auto& ops = ops_[sums.device.type == DeviceType::cpu ? 0 : 1];
    if (!ops) ops = make_device_ops(sums.device, {});
    ops->set_stream(aside_.get());
    void* parts = scratch_.emplace_back(ops->allocate(bytes * size())).get();
    move(equal_parts(sums.send, bytes), equal_parts(parts, bytes), sums.device, sums.stream);
    ops->mean(parts, size(), count, sums.dtype, sums.receive, 1);
    ChunkList mean;
    const Start start{{.data = sums.receive, .dtype = sums.dtype, .present = true}, 0};
    add_copy(mean, start, start, count);
    ops->copy(mean, math::Copy::scaled, size());
    return pending(sums.device);
  }

 private:
  using List = std::vector<halfstep::Bytes>;

  struct Queued final : Pending {
    void wait(void* stream) override {
      must(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), done.get(), 0));
    }
    Event done = make_event();
  };

  static void finish(const std::unique_ptr<Pending>& call, void* stream) {
    if (call) call->wait(stream);
  }

  [[nodiscard]] List equal_parts(const void* start, std::size_t bytes) const {
    return comm::back_to_back(start, std::vector<std::size_t>(size(), bytes));
  }

  void move(std::span<const halfstep::Bytes> to, std::span<const halfstep::Bytes> from,
            Device device, void* stream) {
    if (!reaches(device)) throw CommunicationError("It was given memory that it cannot reach.");
    const bool on_host = device.type == DeviceType::cpu;
    struct Offer {
      const halfstep::Bytes* to;
      cudaEvent_t ready, read;
    };
    std::vector<Offer> offers(size());
    offers[rank()] = {to.data(), ready_.get(), read_.get()};
    must(cudaEventRecord(ready_.get(), on_host ? aside_.get() : static_cast<cudaStream_t>(stream)));
    host_->all_gather({offers.data(), sizeof(Offer)});
    for (const Offer& offer : offers) must(cudaStreamWaitEvent(aside_.get(), offer.ready, 0));
    for (int peer = 0; peer < size(); ++peer) {
      const auto [data, bytes] = offers[peer].to[rank()];
      if (bytes != from[peer].bytes) throw CommunicationError("The ranks' calls do not fit.");
      must(cudaMemcpyAsync(from[peer].data, data, bytes, cudaMemcpyDefault, aside_.get()));
    }
    must(cudaEventRecord(read_.get(), aside_.get()));
    host_->all_gather({});
    for (const Offer& offer : offers) must(cudaStreamWaitEvent(aside_.get(), offer.read, 0));
    host_->all_gather({});  // Only now may a rank record its events anew, or destroy them.
    if (on_host) must(cudaStreamSynchronize(aside_.get()));
  }

  std::unique_ptr<Pending> pending(Device device) {
    if (device.type == DeviceType::cpu) return nullptr;
    auto queued = std::make_unique<Queued>();
    must(cudaEventRecord(queued->done.get(), aside_.get()));
    return queued;
  }

  Rank host_;
  bool reaches_gpu_;
  Stream aside_ = make_stream();
  Event ready_ = make_event();
  Event read_ = make_event();
  std::vector<std::shared_ptr<void>> scratch_;
  std::array<std::unique_ptr<DeviceOps>, 2>
      ops_;  // Destroyed first, since they wait for their work.
};

}  // namespace halfstep::test

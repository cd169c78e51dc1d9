#include <halfstep/nccl.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "backend/cuda/runtime.h"
#include "comm/engine.h"

namespace halfstep {
namespace {

/// Device buffers for staging host memory. Freeing waits for the whole device, which a lost rank
/// would block for ever, so outgrown buffers are kept. Each is at least twice the one before.
struct Staging {
  cuda::Stream stream;
  cuda::Stream aside;  // For the calls that must not hold up the caller's stream.
  std::vector<std::shared_ptr<void>> buffers;
  std::size_t capacity = 0;
};

class Queued final : public Pending {
 public:
  explicit Queued(int device) : device_(device) {}
  void wait(void* stream) override {
    const cuda::DeviceScope scope(device_);
    event.wait_on(static_cast<cudaStream_t>(stream));
  }

  cuda::Event event;

 private:
  int device_;
};

class Nccl final : public Communicator {
 public:
  Nccl(ncclComm_t comm, int device, comm::Seconds timeout)
      : comm_(comm), device_(device), timeout_(timeout) {
    wait_queued(ncclInProgress, "Setting up NCCL");
    int actual = 0;
    check(ncclCommCuDevice(comm_, &actual), "ncclCommCuDevice");
    require(actual == device, "nccl_communicator was given device ", device,
            ", but the communicator is on device ", actual, ".");
    check(ncclCommUserRank(comm_, &rank_), "ncclCommUserRank");
    check(ncclCommCount(comm_, &size_), "ncclCommCount");
    const cuda::DeviceScope scope(device_);
    staging_ = std::make_unique<Staging>();
  }

  ~Nccl() override {
    // NOLINTNEXTLINE(bugprone-unused-return-value): a kernel that is stuck still uses it.
    if (fuse_.blown()) std::ignore = staging_.release();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool reaches(Device device) const override {
    return device.type == DeviceType::cpu || device.index == device_;
  }

  void all_gather(const Slots& slots) override {
    const std::size_t bytes = slots.bytes_per_rank;
    auto* data = static_cast<std::byte*>(slots.data);
    exchange(slots.device, [&] {
      if (bytes == 0) return;
      if (slots.device.type == DeviceType::cuda) {
        queue_gather(data, bytes, static_cast<cudaStream_t>(slots.stream));
        return;
      }
      std::byte* staged = room(bytes * size_);
      upload(staged + rank_ * bytes, data + rank_ * bytes, bytes);
      queue_gather(staged, bytes, staging_->stream.get());
      download(data, staged, bytes * size_, "all_gather over NCCL");
    });
  }

  void all_to_all(const Pieces& pieces) override {
    comm::check_pieces(pieces, rank_, size_);
    exchange(pieces.device, [&] {
      if (pieces.device.type == DeviceType::cuda) {
        queue_pieces(pieces);
        return;
      }
      const std::size_t incoming = comm::total(pieces.receive_bytes);
      const std::size_t outgoing = comm::total(pieces.send_bytes);
      std::byte* in = room(incoming + outgoing);
      upload(in + incoming, pieces.send, outgoing);
      queue_pieces({.send = in + incoming,
                    .send_bytes = pieces.send_bytes,
                    .receive = in,
                    .receive_bytes = pieces.receive_bytes,
                    .stream = staging_->stream.get()});
      download(pieces.receive, in, incoming, "all_to_all over NCCL");
    });
  }

  std::unique_ptr<Pending> start_exchange(const Exchange& pieces,
                                          const std::shared_ptr<void>& memory) override {
    if (pieces.device.type == DeviceType::cpu) return Communicator::start_exchange(pieces, memory);
    comm::check_exchange(pieces, rank_, size_);
    return start(pieces.device, pieces.stream,
                 [&](cudaStream_t aside) { queue_pieces(pieces.to, pieces.from, aside); });
  }

  std::unique_ptr<Pending> start_all_gather(const Slots& slots,
                                            const std::shared_ptr<void>& memory) override {
    if (slots.device.type == DeviceType::cpu || slots.bytes_per_rank == 0) {
      return Communicator::start_all_gather(slots, memory);
    }
    return start(slots.device, slots.stream, [&](cudaStream_t aside) {
      queue_gather(static_cast<std::byte*>(slots.data), slots.bytes_per_rank, aside);
    });
  }

  [[nodiscard]] bool has_reduce_scatter() const override { return true; }

  std::unique_ptr<Pending> start_reduce_scatter(const Sums& sums,
                                                const std::shared_ptr<void>& /*memory*/) override {
    // The NCCL types, in the order of DType.
    constexpr std::array kTypes{ncclFloat16, ncclBfloat16, ncclFloat32, ncclFloat64};
    require(sums.dtype <= DType::float64, "NCCL cannot sum ", sums.dtype, " here.");
    const auto queue = [&](const void* send, void* receive, cudaStream_t stream) {
      wait_queued(
          ncclReduceScatter(send, receive, sums.count, kTypes.at(static_cast<int>(sums.dtype)),
                            ncclSum, comm_, stream),
          "ncclReduceScatter");
    };
    if (sums.device.type == DeviceType::cuda) {
      return start(sums.device, sums.stream,
                   [&](cudaStream_t aside) { queue(sums.send, sums.receive, aside); });
    }
    exchange(sums.device, [&] {
      const std::size_t bytes = sums.count * size_of(sums.dtype);
      std::byte* staged = room(bytes * (size_ + 1));
      upload(staged + bytes, sums.send, bytes * size_);
      queue(staged + bytes, staged, staging_->stream.get());
      download(sums.receive, staged, bytes, "reduce_scatter over NCCL");
    });
    return nullptr;
  }

 private:
  /// Calls `queue` with a side stream, ordered after the work now on the caller's stream.
  template <class Queue>
  std::unique_ptr<Pending> start(Device device, void* stream, Queue queue) {
    std::unique_ptr<Queued> queued;
    exchange(device, [&] {
      queued = std::make_unique<Queued>(device_);
      cudaStream_t aside = staging_->aside.get();
      queued->event.record(static_cast<cudaStream_t>(stream));
      queued->event.wait_on(aside);
      queue(aside);
      queued->event.record(aside);
    });
    return queued;
  }

  template <class Body>
  void exchange(Device device, Body body) {
    require(reaches(device), "This NCCL communicator is on device ", device_,
            ", and cannot reach memory on ", device, ".");
    fuse_.run([&] {
      const cuda::DeviceScope scope(device_);
      wait_queued(ncclInProgress, "An earlier exchange over NCCL");
      body();
    });
  }

  void check(ncclResult_t result, const char* what) const {
    if (result == ncclSuccess) return;
    throw CommunicationError(
        cat(what, " failed: ", ncclGetErrorString(result), ". ", ncclGetLastError(comm_)));
  }

  [[nodiscard]] ncclResult_t state() const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
    return state;
  }

  /// Waits until a non-blocking communicator has put its work on the stream, but not for the GPU.
  void wait_queued(ncclResult_t result, const char* what) const {
    comm::poll(timeout_, what, rank_, [&] {
      if (result == ncclInProgress) result = state();
      return result != ncclInProgress;
    });
    check(result, what);
  }

  void queue_gather(std::byte* slots, std::size_t bytes, cudaStream_t stream) const {
    wait_queued(ncclAllGather(slots + rank_ * bytes, slots, bytes, ncclUint8, comm_, stream),
                "ncclAllGather");
  }

  void queue_pieces(const Pieces& pieces) const {
    queue_pieces(comm::back_to_back(pieces.send, pieces.send_bytes),
                 comm::back_to_back(pieces.receive, pieces.receive_bytes),
                 static_cast<cudaStream_t>(pieces.stream));
  }

  /// Both sides know that a piece is empty, so both leave it out.
  void queue_pieces(std::span<const Bytes> to, std::span<const Bytes> from,
                    cudaStream_t stream) const {
    ncclResult_t failure = ncclSuccess;  // The group must be closed before anything is thrown.
    const auto note = [&failure](ncclResult_t result) {
      if (failure == ncclSuccess && result != ncclInProgress) failure = result;
    };
    check(ncclGroupStart(), "ncclGroupStart");
    for (int peer = 0; peer < size_; ++peer) {
      const auto [out, outgoing] = to[peer];
      const auto [in, incoming] = from[peer];
      if (outgoing > 0) note(ncclSend(out, outgoing, ncclUint8, peer, comm_, stream));
      if (incoming > 0) note(ncclRecv(in, incoming, ncclUint8, peer, comm_, stream));
    }
    const ncclResult_t ended = ncclGroupEnd();
    check(failure, "ncclSend or ncclRecv");
    wait_queued(ended, "ncclGroupEnd");
  }

  std::byte* room(std::size_t bytes) {
    if (staging_->capacity < std::max<std::size_t>(bytes, 1)) {
      const std::size_t capacity = std::max({bytes, 2 * staging_->capacity, std::size_t{1} << 16});
      staging_->buffers.push_back(cuda::allocate_device(capacity));
      staging_->capacity = capacity;
    }
    return static_cast<std::byte*>(staging_->buffers.back().get());
  }

  void upload(void* to, const void* from, std::size_t bytes) const {
    if (bytes == 0) return;
    HALFSTEP_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, staging_->stream.get()));
  }

  /// A copy to pageable memory would block with no timeout, so it starts only on an idle stream.
  void download(void* to, const void* from, std::size_t bytes, const char* what) const {
    cudaStream_t stream = staging_->stream.get();
    comm::poll(timeout_, what, rank_, [&] {
      const cudaError_t status = cudaStreamQuery(stream);
      if (status != cudaErrorNotReady) cuda::check(status, "cudaStreamQuery");
      wait_queued(ncclInProgress, what);
      return status == cudaSuccess;
    });
    if (bytes == 0) return;
    HALFSTEP_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream));
    HALFSTEP_CUDA(cudaStreamSynchronize(stream));
  }

  ncclComm_t comm_;
  int device_;
  comm::Seconds timeout_;
  int rank_ = 0;
  int size_ = 0;
  std::unique_ptr<Staging> staging_;
  comm::Fuse fuse_;
};

}  // namespace

std::shared_ptr<Communicator> nccl_communicator(ncclComm_t comm, int device,
                                                comm::Seconds timeout) {
  comm::check_timeout(timeout);
  require(comm != nullptr, "nccl_communicator was given a null ncclComm_t.");
  return std::make_shared<Nccl>(comm, device, timeout);
}

}  // namespace halfstep

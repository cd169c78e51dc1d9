#include <halfstep/mpi.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>
#include <tuple>
#include <vector>

#include "comm/engine.h"
#include "math/elementwise.h"

namespace halfstep {
namespace {

// MPI counts in int, so longer pieces go as several messages, and longer slots in several rounds.
constexpr std::size_t kMessageBytes = std::size_t{1} << 24;
constexpr std::size_t kRoundBytes = std::size_t{1} << 30;

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw CommunicationError(cat(call, " failed: ", text.data()));
}

bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

/// The messages of one call. The first ones are receives of the `expected` sizes.
struct Requests {
  MPI_Request* add() { return &handles.emplace_back(MPI_REQUEST_NULL); }

  std::vector<MPI_Request> handles;
  std::vector<int> expected;
};

/// Everything that MPI may still read or write after a call was abandoned. For the same reason, the
/// blocking calls never pass MPI the caller's memory.
struct Lent {
  MPI_Comm comm = MPI_COMM_NULL;
  std::vector<std::byte> bytes;
  Requests requests;
  std::vector<std::shared_ptr<void>> abandoned;
};

template <class T>
void add_16_bits(void* in, void* inout, int* count, MPI_Datatype* /*type*/) {
  using Lanes = math::Lanes<float>;
  T* sums = static_cast<T*>(inout);
  for (int i = 0; i < *count; ++i) {
    math::store_rounded(sums + i, Lanes::load(static_cast<T*>(in) + i) + Lanes::load(sums + i));
  }
}

class Mpi final : public Communicator, public std::enable_shared_from_this<Mpi> {
 public:
  Mpi(MPI_Comm parent, comm::Seconds timeout) : timeout_(timeout) {
    check(MPI_Comm_rank(parent, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(parent, &size_), "MPI_Comm_size");
  }

  ~Mpi() override {
    if (fuse_.blown()) {
      std::ignore = lent_.release();  // NOLINT(bugprone-unused-return-value): MPI keeps it.
    } else if (lent_->comm != MPI_COMM_NULL && mpi_is_running()) {
      MPI_Comm_free(&lent_->comm);
      for (MPI_Op& sum : sums_) {
        if (sum != MPI_OP_NULL) MPI_Op_free(&sum);
      }
    }
  }

  void join(MPI_Comm parent) {
    fuse_.run([&] {
      check(MPI_Comm_idup(parent, &lent_->comm, lent_->requests.add()), "MPI_Comm_idup");
      finish(lent_->requests, "MPI_Comm_idup");
      check(MPI_Comm_set_errhandler(lent_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    });
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(const Slots& slots) override {
    require_host(slots.device);
    fuse_.run([&] {
      const std::size_t most = most_slot_bytes();
      for (std::size_t done = 0; done < slots.bytes_per_rank; done += most) {
        gather(static_cast<std::byte*>(slots.data) + done, slots.bytes_per_rank,
               std::min(most, slots.bytes_per_rank - done));
      }
    });
  }

  void all_to_all(const Pieces& pieces) override {
    require_host(pieces.device);
    comm::check_pieces(pieces, rank_, size_);
    fuse_.run([&] {
      const std::size_t incoming = comm::total(pieces.receive_bytes);
      const std::size_t outgoing = comm::total(pieces.send_bytes);
      std::byte* in = room(incoming + outgoing);
      std::byte* out = in + incoming;
      std::copy_n(static_cast<const std::byte*>(pieces.send), outgoing, out);

      post_messages(comm::back_to_back(out, pieces.send_bytes),
                    comm::back_to_back(in, pieces.receive_bytes), 0, lent_->requests);
      finish(lent_->requests, "all_to_all over MPI");
      std::copy_n(in, incoming, static_cast<std::byte*>(pieces.receive));
    });
  }

  std::unique_ptr<Pending> start_exchange(const Exchange& exchange,
                                          const std::shared_ptr<void>& memory) override {
    require_host(exchange.device);
    comm::check_exchange(exchange, rank_, size_);
    return start("An exchange over MPI", memory, [&](Requests& requests) {
      post_messages(exchange.to, exchange.from, 1 + exchange.tag, requests);
    });
  }

  [[nodiscard]] bool has_tags(Device /*device*/) const override { return true; }

  std::unique_ptr<Pending> start_all_gather(const Slots& slots,
                                            const std::shared_ptr<void>& memory) override {
    require_host(slots.device);
    if (slots.bytes_per_rank > kRoundBytes / size_) {
      return Communicator::start_all_gather(slots, memory);
    }
    return start("all_gather over MPI", memory, [&](Requests& requests) {
      check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, slots.data,
                           static_cast<int>(slots.bytes_per_rank), MPI_BYTE, lent_->comm,
                           requests.add()),
            "MPI_Iallgather");
    });
  }

  [[nodiscard]] bool has_reduce_scatter() const override { return true; }

  std::unique_ptr<Pending> start_reduce_scatter(const Sums& sums,
                                                const std::shared_ptr<void>& memory) override {
    require_host(sums.device);
    require(sums.dtype <= DType::float64, "MPI cannot sum ", sums.dtype, " here.");
    return start("reduce_scatter over MPI", memory,
                 [&](Requests& requests) { post_sums(sums, requests); });
  }

 private:
  struct Call final : Pending {
    // Open MPI makes progress only when asked about a request that is not complete.
    void poll() override { wait_for({}); }
    bool wait_for(std::chrono::milliseconds limit) override {
      const auto end = std::chrono::steady_clock::now() + limit;
      for (MPI_Request request : requests.handles) {
        int done = 0;
        // Errors are left for `wait`.
        while (!mpi->fuse_.blown() &&
               MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS &&
               done == 0) {
          if (std::chrono::steady_clock::now() >= end) return false;
          std::this_thread::yield();
        }
      }
      return true;
    }
    void wait(void* /*stream*/) override {
      run([&] { mpi->finish(requests, what); });
    }
    template <class Body>
    void run(Body body) {
      try {
        require<CommunicationError>(mpi_is_running(), what, " outlived MPI_Finalize.");
        mpi->fuse_.run(body);
      } catch (const CommunicationError&) {
        mpi->lent_->abandoned.push_back(memory);
        throw;
      }
    }

    std::shared_ptr<Mpi> mpi;
    const char* what = "";
    std::shared_ptr<void> memory;
    Requests requests;
  };

  template <class Post>
  std::unique_ptr<Pending> start(const char* what, const std::shared_ptr<void>& memory, Post post) {
    auto call = std::make_unique<Call>();
    call->mpi = shared_from_this();
    call->what = what;
    call->memory = memory;
    call->run([&] { post(call->requests); });
    return call;
  }

  /// The longest slot that one collective over all ranks takes.
  [[nodiscard]] std::size_t most_slot_bytes() const {
    return std::clamp<std::size_t>(kRoundBytes / size_, 1, kMessageBytes);
  }

  void post_sums(const Sums& sums, Requests& requests) {
    const std::size_t size = size_of(sums.dtype);
    MPI_Datatype wide = sums.dtype == DType::float32 ? MPI_FLOAT : MPI_DOUBLE;
    MPI_Datatype type = size == 2 ? MPI_UINT16_T : wide;
    MPI_Op sum = size == 2 ? sum_of_16_bits(sums.dtype) : MPI_SUM;
    const std::size_t slot_bytes = sums.count * size;
    if (slot_bytes <= most_slot_bytes()) {
      check(MPI_Ireduce_scatter_block(sums.send, sums.receive, static_cast<int>(sums.count), type,
                                      sum, lent_->comm, requests.add()),
            "MPI_Ireduce_scatter_block");
      return;
    }
    // A reduce-scatter cannot take a part of each slot, so long slots are summed one by one.
    const auto slots = comm::back_to_back(sums.send, std::vector(size_, slot_bytes));
    for_each_message(slots, [&](std::byte* terms, int bytes, int root) {
      const auto done = terms - static_cast<std::byte*>(slots[root].data);
      check(
          MPI_Ireduce(terms, root == rank_ ? static_cast<std::byte*>(sums.receive) + done : nullptr,
                      bytes / static_cast<int>(size), type, sum, root, lent_->comm, requests.add()),
          "MPI_Ireduce");
    });
  }

  /// MPI has no 16-bit floating types.
  MPI_Op sum_of_16_bits(DType dtype) {
    const bool half = dtype == DType::float16;
    MPI_Op& sum = sums_[half ? 0 : 1];
    if (sum == MPI_OP_NULL) {
      check(MPI_Op_create(half ? add_16_bits<math::Half> : add_16_bits<math::BFloat>, 1, &sum),
            "MPI_Op_create");
    }
    return sum;
  }

  static void require_host(Device device) {
    require(device.type == DeviceType::cpu, "MPI takes host memory, not memory on ", device, ".");
  }

  template <class Post>
  static void for_each_message(std::span<const Bytes> pieces, Post post) {
    for (int peer = 0; peer < std::ssize(pieces); ++peer) {
      const auto [data, bytes] = pieces[peer];
      for (std::size_t done = 0; done < bytes; done += kMessageBytes) {
        post(static_cast<std::byte*>(data) + done,
             static_cast<int>(std::min(kMessageBytes, bytes - done)), peer);
      }
    }
  }

  void post_messages(std::span<const Bytes> to, std::span<const Bytes> from, int tag,
                     Requests& requests) {
    for_each_message(from, [&](std::byte* data, int bytes, int peer) {
      check(MPI_Irecv(data, bytes, MPI_BYTE, peer, tag, lent_->comm, requests.add()), "MPI_Irecv");
      requests.expected.push_back(bytes);
    });
    for_each_message(to, [&](std::byte* data, int bytes, int peer) {
      check(MPI_Isend(data, bytes, MPI_BYTE, peer, tag, lent_->comm, requests.add()), "MPI_Isend");
    });
  }

  /// Gathers the first `bytes` of slots that lie `stride` apart.
  void gather(std::byte* slots, std::size_t stride, std::size_t bytes) {
    std::byte* packed = room(bytes * size_);
    std::memcpy(packed + rank_ * bytes, slots + rank_ * stride, bytes);
    check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, packed, static_cast<int>(bytes), MPI_BYTE,
                         lent_->comm, lent_->requests.add()),
          "MPI_Iallgather");
    finish(lent_->requests, "all_gather over MPI");
    for (int r = 0; r < size_; ++r) std::memcpy(slots + r * stride, packed + r * bytes, bytes);
  }

  std::byte* room(std::size_t bytes) {
    if (lent_->bytes.size() < bytes) lent_->bytes = std::vector<std::byte>(bytes);
    return lent_->bytes.data();
  }

  /// Waits for all requests, and checks the sizes of the messages received.
  void finish(Requests& requests, const char* what) {
    const std::vector<int>& expected = requests.expected;
    std::size_t next = 0;
    comm::poll(timeout_, what, rank_, [&] {
      for (; next < requests.handles.size(); ++next) {
        int done = 0;
        MPI_Status status;
        check(MPI_Test(&requests.handles[next], &done, &status), what);
        if (done == 0) return false;
        if (next >= expected.size()) continue;
        int bytes = 0;
        check(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
        require<CommunicationError>(bytes == expected[next], what, ": rank ", status.MPI_SOURCE,
                                    " sent ", bytes, " bytes where rank ", rank_, " expected ",
                                    expected[next], ".");
      }
      return true;
    });
    requests.handles.clear();
    requests.expected.clear();
  }

  comm::Seconds timeout_;
  int rank_ = 0;
  int size_ = 0;
  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>();
  std::array<MPI_Op, 2> sums_{MPI_OP_NULL, MPI_OP_NULL};
  comm::Fuse fuse_;
};

}  // namespace

std::shared_ptr<Communicator> mpi_communicator(MPI_Comm comm, comm::Seconds timeout) {
  comm::check_timeout(timeout);
  require(mpi_is_running(), "Call mpi_communicator between MPI_Init and MPI_Finalize.");
  require(comm != MPI_COMM_NULL, "mpi_communicator was given MPI_COMM_NULL.");
  int inter = 0;
  check(MPI_Comm_test_inter(comm, &inter), "MPI_Comm_test_inter");
  require(inter == 0, "mpi_communicator needs one group of ranks, not an intercommunicator.");
  auto made = std::make_shared<Mpi>(comm, timeout);
  made->join(comm);
  return made;
}

}  // namespace halfstep

#include <halfstep/mpi.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>
#include <vector>

#include "comm/engine.h"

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

/// All that MPI may still read or write after a call was given up. That is why it never sees the
/// caller's memory.
struct Lent {
  MPI_Comm comm = MPI_COMM_NULL;
  std::vector<std::byte> bytes;
  std::vector<MPI_Request> requests;
};

class Mpi final : public Communicator {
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
    }
  }

  void join(MPI_Comm parent) {
    fuse_.run([&] {
      check(MPI_Comm_idup(parent, &lent_->comm, new_request()), "MPI_Comm_idup");
      finish("MPI_Comm_idup");
      check(MPI_Comm_set_errhandler(lent_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    });
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(const Slots& slots) override {
    require_host(slots.device);
    fuse_.run([&] {
      const std::size_t most = std::clamp<std::size_t>(kRoundBytes / size_, 1, kMessageBytes);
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

      std::vector<int> expected;
      for_each_message(in, pieces.receive_bytes, [&](std::byte* data, int bytes, int peer) {
        check(MPI_Irecv(data, bytes, MPI_BYTE, peer, 0, lent_->comm, new_request()), "MPI_Irecv");
        expected.push_back(bytes);
      });
      for_each_message(out, pieces.send_bytes, [&](std::byte* data, int bytes, int peer) {
        check(MPI_Isend(data, bytes, MPI_BYTE, peer, 0, lent_->comm, new_request()), "MPI_Isend");
      });
      finish("all_to_all over MPI", expected);
      std::copy_n(in, incoming, static_cast<std::byte*>(pieces.receive));
    });
  }

 private:
  static void require_host(Device device) {
    require(device.type == DeviceType::cpu, "MPI takes host memory, not memory on ", device, ".");
  }

  template <class Post>
  static void for_each_message(std::byte* data, std::span<const std::size_t> sizes, Post post) {
    for (int peer = 0; peer < std::ssize(sizes); data += sizes[peer++]) {
      for (std::size_t done = 0; done < sizes[peer]; done += kMessageBytes) {
        post(data + done, static_cast<int>(std::min(kMessageBytes, sizes[peer] - done)), peer);
      }
    }
  }

  /// Gathers the first `bytes` of slots that lie `stride` apart.
  void gather(std::byte* slots, std::size_t stride, std::size_t bytes) {
    std::byte* packed = room(bytes * size_);
    std::memcpy(packed + rank_ * bytes, slots + rank_ * stride, bytes);
    check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, packed, static_cast<int>(bytes), MPI_BYTE,
                         lent_->comm, new_request()),
          "MPI_Iallgather");
    finish("all_gather over MPI");
    for (int r = 0; r < size_; ++r) std::memcpy(slots + r * stride, packed + r * bytes, bytes);
  }

  std::byte* room(std::size_t bytes) {
    if (lent_->bytes.size() < bytes) lent_->bytes = std::vector<std::byte>(bytes);
    return lent_->bytes.data();
  }

  MPI_Request* new_request() { return &lent_->requests.emplace_back(MPI_REQUEST_NULL); }

  /// Waits for all requests. The first ones are receives of the `expected` sizes.
  void finish(const char* what, std::span<const int> expected = {}) {
    std::size_t next = 0;
    comm::poll(timeout_, what, rank_, [&] {
      for (; next < lent_->requests.size(); ++next) {
        int done = 0;
        MPI_Status status;
        check(MPI_Test(&lent_->requests[next], &done, &status), what);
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
    lent_->requests.clear();
  }

  comm::Seconds timeout_;
  int rank_ = 0;
  int size_ = 0;
  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>();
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

// Ranks as threads of one process, for tests and simulation only.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/error.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <ctime>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

namespace halfstep::test {

using Seconds = std::chrono::duration<double>;

inline double thread_cpu_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

/// One rank's totals. What it sends to itself is not counted, and a slot is sent once.
struct Traffic {
  std::int64_t calls = 0;
  std::size_t sent = 0;
  std::size_t received = 0;
  double cpu_seconds = 0;  ///< Spent in standing in for a network.
};

/// Where the ranks of one communicator meet.
class GradientExchange {
 public:
  struct Offer {
    const std::byte* data = nullptr;
    bool on_host = true;
    bool gathers = false;
    std::vector<std::size_t> ends;  ///< Of each piece, or of the one slot.
  };

  GradientExchange(int ranks, Seconds timeout) : offers(ranks), timeout_(timeout) {}

  /// Runs `read` once all have made their offers, and returns once all have read. It says whether
  /// the offers fit.
  void attend(const std::function<bool()>& read) {
    wait_for_all(true);
    if (!read()) misfit_ = true;
    wait_for_all(false);  // All are here by now, and may be reading this rank's memory.
    if (misfit_) throw CommunicationError("The ranks made calls that do not fit each other.");
  }

  std::vector<Offer> offers;

 private:
  void wait_for_all(bool timed) {
    std::unique_lock lock(mutex_);
    const std::int64_t round = round_;
    if (!given_up_ && ++arrived_ == offers.size()) {
      arrived_ = 0;
      ++round_;
      changed_.notify_all();
    }
    const auto over = [&] { return round_ != round || given_up_; };
    if (timed) {
      changed_.wait_for(lock, timeout_, over);
    } else {
      changed_.wait(lock, over);
    }
    if (round_ != round) return;
    given_up_ = true;
    changed_.notify_all();
    throw CommunicationError("A rank never arrived.");
  }

  Seconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t arrived_ = 0;
  std::int64_t round_ = 0;
  bool given_up_ = false;
  std::atomic<bool> misfit_ = false;
};

class ThreadRank final : public Communicator {
 public:
  /// Queues a copy between any two kinds of memory. With `wait`, it has ended on return.
  using Copy = std::function<void(void* to, const void* from, std::size_t bytes, bool wait)>;
  /// Makes one stream wait for the work now on another.
  using Order = std::function<void(void* later, void* earlier)>;

  ThreadRank(std::shared_ptr<GradientExchange> meeting, int rank)
      : meeting_(std::move(meeting)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(meeting_->offers.size()); }
  [[nodiscard]] bool reaches(Device device) const override {
    return device.type == DeviceType::cpu || queue_copy != nullptr;
  }

  void all_gather(const Slots& slots) override {
    auto* data = static_cast<std::byte*>(slots.data);
    const std::size_t bytes = slots.bytes_per_rank;
    const bool on_host = slots.device.type == DeviceType::cpu;
    exchange({data + rank_ * bytes, on_host, true, {bytes}}, slots.stream,
             [&](int peer, const GradientExchange::Offer& offer) {
               if (!offer.gathers || offer.ends[0] != bytes) return false;
               if (peer != rank_) copy(data + peer * bytes, on_host, offer, 0, bytes);
               return true;
             });
    traffic.sent += bytes;
    traffic.received += bytes * (size() - 1);
  }

  void all_to_all(const Pieces& pieces) override {
    const bool on_host = pieces.device.type == DeviceType::cpu;
    GradientExchange::Offer mine{static_cast<const std::byte*>(pieces.send), on_host, false,
                                 std::vector<std::size_t>(size())};
    std::partial_sum(pieces.send_bytes.begin(), pieces.send_bytes.end(), mine.ends.begin());
    traffic.sent += mine.ends.back() - pieces.send_bytes[rank_];
    auto* in = static_cast<std::byte*>(pieces.receive);
    exchange(std::move(mine), pieces.stream, [&](int peer, const GradientExchange::Offer& offer) {
      if (offer.gathers) return false;
      const std::size_t begin = rank_ == 0 ? 0 : offer.ends[rank_ - 1];
      const std::size_t bytes = pieces.receive_bytes[peer];
      if (offer.ends[rank_] - begin != bytes) return false;
      copy(in, on_host, offer, begin, bytes);
      in += bytes;
      if (peer != rank_) traffic.received += bytes;
      return true;
    });
  }

  Traffic traffic;
  /// With it, this rank reaches a GPU. All ranks must then share that GPU, on whose default stream
  /// the copies run.
  Copy queue_copy;
  Order order_streams;

 private:
  template <class Take>
  void exchange(GradientExchange::Offer offer, void* stream, Take take) {
    const double start = thread_cpu_seconds();
    const bool is_aside = !offer.on_host && stream != nullptr;
    if (is_aside) order_streams(nullptr, stream);
    meeting_->offers[rank_] = std::move(offer);
    meeting_->attend([&] {
      for (int peer = 0; peer < size(); ++peer) {
        if (!take(peer, meeting_->offers[peer])) return false;
      }
      return true;
    });
    if (is_aside) order_streams(stream, nullptr);
    ++traffic.calls;
    traffic.cpu_seconds += thread_cpu_seconds() - start;
  }

  void copy(std::byte* to, bool to_host, const GradientExchange::Offer& from, std::size_t begin,
            std::size_t bytes) const {
    if (bytes == 0) return;
    if (to_host && from.on_host) {
      std::copy_n(from.data + begin, bytes, to);
    } else {
      queue_copy(to, from.data + begin, bytes, to_host || from.on_host);
    }
  }

  std::shared_ptr<GradientExchange> meeting_;
  int rank_;
};

using Rank = std::shared_ptr<ThreadRank>;

/// The ends of one new communicator.
inline std::vector<Rank> thread_ranks(int count, Seconds timeout = Seconds(60)) {
  const auto meeting = std::make_shared<GradientExchange>(count, timeout);
  std::vector<Rank> ranks;
  ranks.reserve(count);
  for (int r = 0; r < count; ++r) ranks.push_back(std::make_shared<ThreadRank>(meeting, r));
  return ranks;
}

/// Runs `body` on a thread for each rank. Afterwards it throws what was thrown first, if anything.
inline void run_ranks(const std::vector<Rank>& ranks,
                      const std::function<void(const Rank&)>& body) {
  std::exception_ptr first;
  std::atomic_flag failed;
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (const Rank& rank : ranks) {
    threads.emplace_back([&] {
      try {
        body(rank);
      } catch (...) {
        if (!failed.test_and_set()) first = std::current_exception();
      }
    });
  }
  threads.clear();
  if (first) std::rethrow_exception(first);
}

inline void run_ranks(int count, const std::function<void(const Rank&)>& body) {
  run_ranks(thread_ranks(count), body);
}

}  // namespace halfstep::test

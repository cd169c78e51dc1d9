#include "comm/conformance.h"

#include <halfstep/replicas.h>

#include <algorithm>
#include <cmath>

#include "support/zero_model.h"

namespace halfstep::test {
namespace {

using Ranks = std::shared_ptr<Communicator>;

/// Appends bytes that differ for every sender, receiver and round. Their period is a prime.
void append_message(Bytes& bytes, int from, int to, int round, std::size_t size) {
  const Bytes period =
      encode(DType::float64, Random(10000 * round + 100 * from + to + 1).uniform(512));
  for (std::size_t done = 0; done < size; done += 4093) {
    bytes.insert(bytes.end(), period.data(),
                 period.data() + std::min<std::size_t>(4093, size - done));
  }
}

/// Bytes on a target, at an odd address and between two guards.
class Guarded {
 public:
  Guarded(const Target& target, const Bytes& bytes)
      : memory_(target.memory), size_(bytes.size()), block_(memory_.allocate_zeroed(size_ + 2)) {
    if (size_ > 0) memory_.upload(data(), bytes.data(), size_);
  }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(block_.get()) + 1; }

  [[nodiscard]] bool holds(const Bytes& expected) const {
    Bytes found(size_ + 2);
    memory_.download(found.data(), block_.get(), found.size());
    return found.front() == std::byte{0} && found.back() == std::byte{0} &&
           std::equal(expected.begin(), expected.end(), found.begin() + 1, found.end() - 1);
  }

 private:
  Memory memory_;
  std::size_t size_;
  std::shared_ptr<void> block_;
};

bool gathers(Communicator& ranks, const Target& target, std::size_t bytes, int round = 0) {
  Bytes all, mine(ranks.rank() * bytes);
  for (int r = 0; r < ranks.size(); ++r) append_message(all, r, 0, round, bytes);
  append_message(mine, ranks.rank(), 0, round, bytes);
  mine.resize(all.size());
  const Guarded slots(target, mine);
  ranks.all_gather({slots.data(), bytes, target.device});
  return slots.holds(all);
}

bool delivers(Communicator& ranks, const Target& target,
              const std::function<std::size_t(int from, int to)>& size, int round = 0) {
  const int me = ranks.rank();
  Bytes outgoing, incoming;
  std::vector<std::size_t> send_bytes, receive_bytes;
  for (int r = 0; r < ranks.size(); ++r) {
    append_message(outgoing, me, r, round, send_bytes.emplace_back(size(me, r)));
    append_message(incoming, r, me, round, receive_bytes.emplace_back(size(r, me)));
  }
  const Guarded out(target, outgoing), in(target, Bytes(incoming.size()));
  ranks.all_to_all({out.data(), send_bytes, in.data(), receive_bytes, target.device});
  return in.holds(incoming) && out.holds(outgoing);
}

class Conformance : public testing::TestWithParam<Transport> {};

TEST_P(Conformance, AllGatherFillsEverySlotAndNothingElse) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    EXPECT_TRUE(ranks->reaches({}) && ranks->reaches(target.device));
    for (const std::size_t bytes : {1, 0, 7, 64, 100003}) {
      EXPECT_TRUE(gathers(*ranks, target, bytes)) << bytes;
    }
  });
}

TEST_P(Conformance, AllToAllDeliversUnevenAndEmptyPieces) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    EXPECT_TRUE(delivers(*ranks, target, [](int a, int b) { return 1 + 70001 * a + 3 * b; }));
    EXPECT_TRUE(delivers(*ranks, target, [](int a, int b) { return a < b ? 5 : 0; }));
    EXPECT_TRUE(delivers(*ranks, target, [](int a, int b) { return a + b == 0 ? 9 : 0; }));
  });
}

TEST_P(Conformance, EmptyExchangesNeedNoMemoryAndKeepTheRanksInStep) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    const std::vector<std::size_t> none(ranks->size());
    ranks->all_gather({nullptr, 0, target.device});
    ranks->all_to_all({nullptr, none, nullptr, none, target.device});
    EXPECT_TRUE(gathers(*ranks, target, 3));
  });
}

TEST_P(Conformance, CallsInARowDoNotMix) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    for (int t = 0; t < 12; ++t) {
      const auto size = [t](int a, int b) { return (a + 2 * b + t) % 3 * 11; };
      EXPECT_TRUE(t % 4 == 3 ? gathers(*ranks, target, t, t) : delivers(*ranks, target, size, t));
    }
  });
}

// A rank without parameters steps on the host, whatever the others do.
TEST_P(Conformance, OneRankMayUseHostMemoryWhereTheOthersDoNot) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    const Target own = ranks->rank() == 0 ? cpu_target() : target;
    EXPECT_TRUE(gathers(*ranks, own, 33));
    EXPECT_TRUE(delivers(*ranks, own, [](int a, int b) { return 1 + 5 * a + b; }));
  });
}

TEST_P(Conformance, LargeExchangesArriveWhole) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    constexpr std::size_t kBytes = (1 << 24) + 5;  // More than one of MPI's messages.
    const int last = ranks->size() - 1;
    EXPECT_TRUE(gathers(*ranks, target, kBytes));
    EXPECT_TRUE(delivers(*ranks, target,
                         [last](int a, int b) { return a == 0 && b == last ? kBytes : 1; }));
  });
}

TEST_P(Conformance, AStepSeesTheMeanGradientAndLeavesReplicasEqual) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    const Param p{"p", Buffer(target, DType::bfloat16, {9}), Buffer(target, DType::bfloat16, {9})};
    Optimizer optimizer({{.parameters = {p}}}, {.max_grad_norm = 1});
    optimizer.distribute({.group = ranks, .data = ranks});
    for (int t = 0; t < 3; ++t) {
      p.gradient.fill(2 * ranks->rank() + 1);
      optimizer.step();
      EXPECT_EQ(optimizer.report()->grad_norm, 3 * ranks->size());
    }
    EXPECT_LT(p.weight.download()[8], 0);
    const std::vector<Held> held{{{.name = "p"}, {{"weight", p.weight.view()}}}};
    EXPECT_TRUE(check_replicas(*ranks, held).empty());
  });
}

void finish(const std::unique_ptr<Pending>& call) {
  if (!call) return;
  call->poll();
  EXPECT_TRUE(call->wait_for(std::chrono::seconds(30)));
  call->wait(nullptr);
}

TEST_P(Conformance, StartedCallsMayBeWaitedForInAnyOrderWithOthersBetween) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    const int me = ranks->rank();
    std::vector<std::unique_ptr<Pending>> calls;
    std::vector<std::pair<Guarded, Bytes>> expected;
    for (int t = 0; t < 3; ++t) {
      // Every piece that leaves is a start of the same bytes. Some are empty.
      const auto size = [t](int a, int b) -> std::size_t {
        return a == b ? 0 : (a + 2 * b + t) % 3 * 35001;
      };
      Bytes outgoing;
      append_message(outgoing, me, 0, t, 70002);
      void* out = expected.emplace_back(Guarded(target, outgoing), outgoing).first.data();
      std::vector<halfstep::Bytes> to, from;
      for (int r = 0; r < ranks->size(); ++r) {
        Bytes incoming;
        append_message(incoming, r, 0, t, size(r, me));
        const Guarded in(target, Bytes(incoming.size()));
        expected.emplace_back(in, incoming);
        to.push_back({out, size(me, r)});
        from.push_back({in.data(), incoming.size()});
      }
      calls.push_back(ranks->start_exchange({to, from, target.device}, {}));

      const std::size_t bytes = 9 * static_cast<std::size_t>(t);
      Bytes all, mine(me * bytes);
      for (int r = 0; r < ranks->size(); ++r) append_message(all, r, 1, t, bytes);
      append_message(mine, me, 1, t, bytes);
      mine.resize(all.size());
      void* slots = expected.emplace_back(Guarded(target, mine), all).first.data();
      calls.push_back(ranks->start_all_gather({slots, bytes, target.device}, {}));
      EXPECT_TRUE(delivers(*ranks, target, size, t + 3));
    }
    if (me == 0) std::ranges::reverse(calls);
    for (const auto& call : calls) finish(call);
    for (const auto& [memory, bytes] : expected) EXPECT_TRUE(memory.holds(bytes));
    EXPECT_THROW(ranks->start_exchange({.device = target.device}, {}), ArgumentError);
  });
}

TEST_P(Conformance, ReduceScatterSumsEveryFloatingTypeOrIsRefused) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    if (!ranks->has_reduce_scatter()) {
      EXPECT_THROW(ranks->start_reduce_scatter({}, {}), ArgumentError);
      return;
    }
    constexpr std::int64_t kCount = 5;
    const int size = ranks->size();
    Values terms, sums;
    for (int i = 0; i < size * kCount; ++i) terms.push_back((i - 7) * (ranks->rank() + 1) / 4.0);
    for (int i = 0; i < kCount; ++i) {
      sums.push_back(static_cast<double>(ranks->rank() * kCount + i - 7) * size * (size + 1) / 8);
    }
    for (const DType dtype : kFloatingTypes) {
      const Buffer out(target, dtype, {size * kCount}), in(target, dtype, {kCount});
      out.upload(terms);
      finish(ranks->start_reduce_scatter(
          {out.view().data, in.view().data, kCount, dtype, target.device}, {}));
      EXPECT_TRUE(same(in.download(), sums)) << to_string(dtype);
    }
  });
}

TEST_P(Conformance, ZeroGivesTheBitsOfOneProcess) {
  GetParam().run([](const Ranks& ranks, const Target& target) {
    const auto agrees = [&](Zero zero) {
      zero.bucket_bytes = ZeroModel::kSmallBuckets;
      return same(two_steps(target, {.group = ranks, .zero = zero}, true), two_steps_alone());
    };
    EXPECT_TRUE(agrees({.stage = 2, .overlap_gather = true}));
    if (!ranks->has_reduce_scatter()) return;  // The threads' other cases are in zero_test.cpp.
    EXPECT_TRUE(agrees({.stage = 1}));
    EXPECT_TRUE(agrees({.stage = 2, .reduce_scatter = true}));
    if (ranks->size() == 1) return;
    const auto in_sets = [&] { agrees({.stage = 1, .group_size = 1, .reduce_scatter = true}); };
    EXPECT_TRUE(contains(error_from<ArgumentError>(in_sets), {"reduce_scatter", "group_size"}));
  });
}

INSTANTIATE_TEST_SUITE_P(Over, Conformance, testing::ValuesIn(transports()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace halfstep::test

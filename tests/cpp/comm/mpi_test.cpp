// Runs under mpirun.
#include <halfstep/mpi.h>

#include <array>
#include <thread>

#include "comm/conformance.h"
#include "support/zero_model.h"

namespace halfstep::test {

std::vector<Transport> transports() {
  return {{"mpi", [](const RankBody& body) {
             body(mpi_communicator(MPI_COMM_WORLD, std::chrono::seconds(60)), cpu_target());
           }}};
}

namespace {

TEST(Mpi, BadArgumentsAreRefusedAndDoNoHarm) {
  EXPECT_TRUE(backends().mpi);
  EXPECT_THROW(mpi_communicator(MPI_COMM_NULL), ArgumentError);
  EXPECT_THROW(mpi_communicator(MPI_COMM_WORLD, std::chrono::seconds(0)), ArgumentError);
  const auto self = mpi_communicator(MPI_COMM_SELF);
  char byte = 0;
  EXPECT_THROW(self->all_gather({&byte, 1, {DeviceType::cuda, 0}}), ArgumentError);
  EXPECT_THROW(self->all_to_all({}), ArgumentError);
  EXPECT_NO_THROW(self->all_gather({&byte, 1}));
}

TEST(Mpi, PollingAloneBringsInAMessageAfterTheLastSendHasEnded) {
  const auto ranks = mpi_communicator(MPI_COMM_WORLD);
  const int last = ranks->size() - 1;
  if (last == 0) return;  // Nothing travels.
  std::vector<char> large(1 << 20, static_cast<char>(ranks->rank()));
  char small = 0;
  std::vector<halfstep::Bytes> to(ranks->size()), from(ranks->size());
  if (ranks->rank() == 0) {
    to[last] = {&small, 1};
    from[last] = {large.data(), large.size()};
  } else {
    // The large message must leave after rank 0 has made all its other calls.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  if (ranks->rank() == last) {
    to[0] = {large.data(), large.size()};
    from[0] = {&small, 1};
  }
  const auto call = ranks->start_exchange({to, from}, {});
  if (ranks->rank() == 0) {
    const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (large.back() != last && std::chrono::steady_clock::now() < end) call->poll();
    EXPECT_EQ(large.back(), last);
  }
  call->wait(nullptr);
}

TEST(Mpi, ReduceScatterSumsSlotsOfSeveralMessages) {
  const auto ranks = mpi_communicator(MPI_COMM_WORLD);
  constexpr std::size_t kCount = (1 << 21) + 3;
  const int size = ranks->size();
  Values terms(kCount * size), sums(kCount), expected(kCount);
  for (std::size_t i = 0; i < terms.size(); ++i) terms[i] = static_cast<double>(i + ranks->rank());
  for (std::size_t i = 0; i < kCount; ++i) {
    expected[i] = size * (static_cast<double>(ranks->rank() * kCount + i) + (size - 1) / 2.0);
  }
  ranks->start_reduce_scatter({terms.data(), sums.data(), kCount, DType::float64}, {})
      ->wait(nullptr);
  EXPECT_TRUE(sums == expected);
}

// These need four ranks.

TEST(MpiNodes, ZeroGivesTheBitsOfOneProcess) {
  const auto ranks = mpi_communicator(MPI_COMM_WORLD, std::chrono::seconds(60));
  for (const int stage : {1, 2}) {
    const Zero zero{
        .stage = stage, .overlap_gather = stage == 2, .bucket_bytes = ZeroModel::kSmallBuckets};
    const Parallel parallel{.group = ranks,
                            .zero = on_node(zero, stage == 1 ? "abab" : "aaab", *ranks)};
    EXPECT_TRUE(same(two_steps(cpu_target(), parallel, true), two_steps_alone()));
  }
}

TEST(MpiNodes, BackwardEndsWhileANeighbourIsInAnotherCollective) {
  const auto ranks = mpi_communicator(MPI_COMM_WORLD, std::chrono::seconds(20));
  ZeroModel model(cpu_target(), 0), alone(cpu_target(), 0);
  const Zero zero{.stage = 2, .bucket_bytes = ZeroModel::kSmallBuckets};
  model.optimizer.distribute({.group = ranks, .zero = on_node(zero, "aabb", *ranks)});
  // Rank 0 starts its second hops only in the step, after later messages of both passes.
  if (ranks->rank() == 1) MPI_Barrier(MPI_COMM_WORLD);
  for (int pass = 0; pass < 2; ++pass) {
    model.backward(pass);
    alone.backward(pass);
  }
  if (ranks->rank() != 1) MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_EQ(model.step().grad_norm, alone.step().grad_norm);
  EXPECT_TRUE(same(model.outcome(), alone.outcome()));
}

// These leave calls unfinished, and need two ranks.

TEST(MpiFailure, APieceOfAnotherSizeIsAnErrorAndNotTheEndOfTheProgram) {
  const auto ranks = mpi_communicator(MPI_COMM_WORLD);
  const bool first = ranks->rank() == 0;
  std::array<char, 8> out{}, in{};
  std::array<std::size_t, 2> send{}, receive{};
  send.at(first ? 1 : 0) = 4;
  receive.at(first ? 1 : 0) = first ? 2 : 6;
  EXPECT_THROW(ranks->all_to_all({out.data(), send, in.data(), receive}), CommunicationError);
}

TEST(MpiFailure, AStartedCallThatFailsKeepsItsMemory) {
  const auto ranks = mpi_communicator(MPI_COMM_WORLD);
  auto memory = std::make_shared<std::array<char, 16>>();
  const std::weak_ptr<void> watcher = memory;
  std::array<halfstep::Bytes, 2> to{}, from{};
  to.at(1 - ranks->rank()) = {memory->data(), 4};
  from.at(1 - ranks->rank()) = {memory->data() + 8, 6};
  auto call = ranks->start_exchange({to, from}, memory);
  memory.reset();
  EXPECT_TRUE(contains(error_from<CommunicationError>([&] { call->wait(nullptr); }),
                       {"sent 4 bytes", "expected 6"}));
  call.reset();
  EXPECT_FALSE(watcher.expired());
}

TEST(MpiFailure, ARankThatNeverArrivesTimesOutAndItsLateBytesLandNowhere) {
  auto ranks = mpi_communicator(MPI_COMM_WORLD, std::chrono::seconds(3));
  std::array<int, 2> slots{};
  slots.at(ranks->rank()) = 7;
  const auto gather = [&] { ranks->all_gather({slots.data(), sizeof(int)}); };
  if (ranks->rank() == 0) {
    EXPECT_TRUE(contains(error_from<CommunicationError>(gather), {"rank 0", "after 3 s"}));
    EXPECT_TRUE(contains(error_from<CommunicationError>(gather), {"failed earlier"}));
    ranks.reset();
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    EXPECT_EQ(slots, (std::array{7, 0}));
  } else {
    MPI_Barrier(MPI_COMM_WORLD);
    gather();
    MPI_Barrier(MPI_COMM_WORLD);
    EXPECT_EQ(slots, (std::array{7, 7}));
  }
}

}  // namespace
}  // namespace halfstep::test

int main(int argc, char** argv) {
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  testing::InitGoogleTest(&argc, argv);
  const int failed = RUN_ALL_TESTS();
  MPI_Finalize();
  return failed;
}

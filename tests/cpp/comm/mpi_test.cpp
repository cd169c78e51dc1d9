// Runs under mpirun.
#include <halfstep/mpi.h>

#include <array>

#include "comm/conformance.h"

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
  MPI_Init(&argc, &argv);
  testing::InitGoogleTest(&argc, argv);
  const int failed = RUN_ALL_TESTS();
  MPI_Finalize();
  return failed;
}

// The emulator shows the faults that it is there to show.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "support/cuda.h"

namespace halfstep::test {
namespace {

using emulator::Order;
using Word = unsigned long long;

constexpr unsigned kThreads = 128, kBlocks = 8;

__global__ void sum_indices(Word* total, bool with_barrier) {
  __shared__ Word of_warp[kThreads / 32];
  Word sum = threadIdx.x;
  for (unsigned lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(~0U, sum, lanes);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  if (with_barrier) __syncthreads();
  if (threadIdx.x == 0) atomicAdd(total, std::accumulate(of_warp, of_warp + kThreads / 32, Word{}));
}

__global__ void ask_neighbour(Word* total, bool with_barrier) {
  __shared__ Word posted[kThreads];
  posted[threadIdx.x] = 1;
  if (with_barrier) __syncwarp();
  atomicAdd(total, posted[threadIdx.x ^ 1]);
}

__global__ void count_after_a_shuffle() {
  __shared__ Word count;
  if (threadIdx.x == 0) count = 0;
  __shfl_xor_sync(~0U, 0U, 1);
  if (threadIdx.x < 32) atomicAdd(&count, 1);
}

__global__ void diverge() {
  if (threadIdx.x != 5) __syncthreads();
}

__global__ void shuffle_in_half_a_warp(unsigned mask) {
  if (threadIdx.x % 32 < 16) __shfl_xor_sync(mask, 1U, 16);
}

__global__ void store(Word* to, int index, Word value) { to[index] = value; }

__global__ void copy_wide(uint4* to, const uint4* from) { *to = *from; }

template <class... Parameters, class... Arguments>
cudaError_t launch(cudaStream_t stream, void (*kernel)(Parameters...), Arguments... arguments) {
  const cudaLaunchConfig_t config{kBlocks, kThreads, 0, stream, nullptr, 0};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

class Emulator : public testing::Test {
 protected:
  void TearDown() override { emulator::set_order(Order::late); }

  template <class... Parameters, class... Arguments>
  void run(void (*kernel)(Parameters...), Arguments... arguments) {
    must(launch(nullptr, kernel, arguments...));
    must(cudaDeviceSynchronize());
  }

  Word take() {
    Word value = 0;
    must(cudaMemcpy(&value, words, sizeof value, cudaMemcpyDeviceToHost));
    must(cudaMemsetAsync(words, 0, sizeof value));
    return value;
  }

  const std::shared_ptr<void> memory = kDeviceMemory.allocate_zeroed(4 * sizeof(Word));
  Word* const words = static_cast<Word*>(memory.get());
  const Stream first = make_stream(), second = make_stream();
  const Event event = make_event();
};

using EmulatorDeathTest = Emulator;

TEST_F(Emulator, ASumOverABlockIsRightOnlyWithItsBarrier) {
  constexpr Word kSum = kBlocks * kThreads * (kThreads - 1) / 2;
  run(sum_indices, words, true);
  EXPECT_EQ(take(), kSum);
  run(sum_indices, words, false);
  EXPECT_NE(take(), kSum);
}

TEST_F(Emulator, LanesSeeEachOthersWritesOnlyWithAWarpBarrier) {
  run(ask_neighbour, words, true);
  EXPECT_EQ(take(), kBlocks * kThreads);
  run(ask_neighbour, words, false);
  EXPECT_NE(take(), kBlocks * kThreads);
}

TEST_F(EmulatorDeathTest, DivergentBarriersAndBadMasksEndTheProgram) {
  EXPECT_DEATH(run(diverge), "divergent barrier");
  EXPECT_DEATH(run(shuffle_in_half_a_warp, ~0U), "never arrives");
  EXPECT_DEATH(run(shuffle_in_half_a_warp, 0xFFFFU), "outside its mask");
}

TEST_F(EmulatorDeathTest, AShuffleDoesNotServeAsABarrier) {
  EXPECT_DEATH(run(count_after_a_shuffle), "no barrier parts an atomic");
}

TEST_F(EmulatorDeathTest, HostAndDevicesCannotReachEachOthersMemory) {
  EXPECT_DEATH(*static_cast<volatile Word*>(words) = 1, "");
  Word on_host = 0;
  EXPECT_DEATH(run(store, &on_host, 0, 1), "pageable host memory");
  EXPECT_DEATH((must(cudaSetDevice(1)), run(store, words, 0, 1)), "");
  EXPECT_EQ(cudaMemcpyAsync(&on_host, words, 8, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
}

TEST_F(EmulatorDeathTest, OverrunsAndMisalignedAccessesAreCaught) {
  for (const int index : {-1, 4, 32}) {
    EXPECT_DEATH((run(store, words, index, 1), must(cudaFree(words))), "") << index;
  }
  EXPECT_EQ(cudaMemsetAsync(words, 0, 33), cudaErrorInvalidValue);
  EXPECT_DEATH(run(copy_wide, reinterpret_cast<uint4*>(words), reinterpret_cast<uint4*>(words + 1)),
               "");
}

TEST_F(EmulatorDeathTest, MemoryFreedUnderQueuedWorkIsCaught) {
  const auto free_and_wait = [&] {
    must(cudaFree(words));
    must(cudaDeviceSynchronize());
  };
  EXPECT_DEATH((must(launch(nullptr, store, words, 0, 1)), free_and_wait()), "");
  EXPECT_DEATH((must(cudaMemsetAsync(words, 0, 8)), free_and_wait()), "freed while queued");
}

TEST_F(Emulator, FreshMemoryHoldsGarbageAndPinnedMemoryIsReadWhenTheCopyRuns) {
  void* pinned = nullptr;
  must(cudaHostAlloc(&pinned, sizeof(Word), cudaHostAllocDefault));
  Word& source = *static_cast<Word*>(pinned);
  EXPECT_NE(source, 0U);
  must(cudaMemcpyAsync(words, pinned, sizeof(Word), cudaMemcpyHostToDevice));
  source = 7;
  EXPECT_EQ(take(), 7U);
  must(cudaFreeHost(pinned));
}

TEST_F(Emulator, AMissingStreamWaitShowsWhicheverStreamTheHostWaitsFor) {
  for (const bool with_wait : {true, false}) {
    for (const Order order : {Order::late, Order::reversed}) {
      emulator::set_order(order);
      must(cudaDeviceSynchronize());
      must(launch(first.get(), store, words, 0, 1));
      must(cudaEventRecord(event.get(), first.get()));
      if (with_wait) must(cudaStreamWaitEvent(second.get(), event.get()));
      must(launch(second.get(), store, words, 0, 2));
      must(cudaStreamSynchronize(order == Order::late ? second.get() : first.get()));
      must(cudaDeviceSynchronize());
      EXPECT_EQ(take(), with_wait ? 2U : 1U);
    }
  }
}

TEST_F(Emulator, StreamsAndEventsBelongToOneDevice) {
  must(cudaSetDevice(1));
  EXPECT_EQ(launch(first.get(), diverge), cudaErrorInvalidResourceHandle);
  EXPECT_EQ(cudaEventRecord(event.get()), cudaErrorInvalidResourceHandle);
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  must(cudaSetDevice(0));
}

TEST_F(Emulator, ACapturedKernelRunsOnlyWhenItsGraphDoes) {
  const Graph graph = capture(first.get(), [&] { must(launch(first.get(), store, words, 0, 3)); });
  must(cudaDeviceSynchronize());
  EXPECT_EQ(take(), 0U);
  must(cudaGraphLaunch(graph.get(), nullptr));
  EXPECT_EQ(take(), 3U);
}

TEST_F(Emulator, CallsThatAreIllegalDuringACaptureSpoilIt) {
  const auto outcome = [&](const std::function<cudaError_t()>& attempt) {
    must(cudaEventRecord(event.get(), second.get()));
    must(cudaStreamBeginCapture(first.get(), cudaStreamCaptureModeGlobal));
    const cudaError_t result = attempt();
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(first.get(), &graph),
              result == cudaSuccess ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
    must(cudaGraphDestroy(graph));
    return result;
  };
  const auto relaxed = [&](const std::function<cudaError_t()>& attempt) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    must(cudaThreadExchangeStreamCaptureMode(&mode));
    const cudaError_t result = outcome(attempt);
    must(cudaThreadExchangeStreamCaptureMode(&mode));
    return result;
  };
  const auto wait = [&] { return cudaEventSynchronize(event.get()); };
  EXPECT_EQ(outcome([] { return cudaFree(nullptr); }), cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(outcome(wait), cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(relaxed(wait), cudaSuccess);
  EXPECT_EQ(relaxed([&] { return must(cudaEventRecord(event.get(), first.get())), wait(); }),
            cudaErrorCapturedEvent);
  EXPECT_EQ(relaxed([&] { return cudaStreamSynchronize(first.get()); }),
            cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(relaxed([&] { return cudaStreamWaitEvent(first.get(), event.get()); }),
            cudaErrorStreamCaptureIsolation);
}

TEST_F(Emulator, TheChosenCallFailsAndNoOther) {
  emulator::fail_call(2);
  const std::array results{cudaSetDevice(0), cudaDeviceSynchronize(), cudaSetDevice(0)};
  EXPECT_EQ(results, (std::array{cudaSuccess, cudaErrorUnknown, cudaSuccess}));
  EXPECT_EQ(emulator::failed_call(), "cudaDeviceSynchronize");
  EXPECT_EQ(cudaGetLastError(), cudaErrorUnknown);
}

}  // namespace
}  // namespace halfstep::test

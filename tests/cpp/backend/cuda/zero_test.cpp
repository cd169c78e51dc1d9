// ZeRO with a communicator that works on its own streams, and a caller who keeps changing streams.
#include "support/stream_ranks.h"
#include "trial.h"

namespace halfstep::test {
namespace {

using enum DType;
constexpr int kSteps = 3;

// With buckets of 8 KiB, the first is gathered in place, the second in place through a copy, and
// the rest packed. Later messages are larger than earlier ones, so buffers grow. The two small
// bfloat16 ones share a bucket, but not a stream.
std::vector<Spec> model() {
  return {{bfloat16, bfloat16, 8200},  {float16, float16, 4100, 0, {1, 2}},
          {float32, float32, 1500, 1}, {bfloat16, bfloat16, 70, 1},
          {bfloat16, bfloat16, 30, 1}, {float64, float64, 5, 1}};
}

/// Each gradient is made on one of two streams, in memory that held other values until then.
void backward(Trial& trial, int round, const std::array<Stream, 3>& streams) {
  Optimizer& optimizer = *trial.optimizer;
  for (std::size_t i = optimizer.size(); i-- > 0;) {
    cudaStream_t stream = streams[i % 2].get();
    optimizer.set_stream(stream);
    optimizer.wait(i);
    const TensorView& gradient = trial.gradients[kSteps + round][i].view();
    must(cudaMemcpyAsync(gradient.data, trial.gradients[round][i].view().data, gradient.bytes(),
                         cudaMemcpyDefault, stream));
    optimizer.gradient_ready(i, gradient);
  }
  optimizer.end_backward();
}

Values alone() {
  Trial trial(cpu_target(), model(), 2 * kSteps);
  for (int round = 0; round < kSteps; ++round) trial.step(round);
  Values all{trial.optimizer->report().value().grad_norm};
  for (const Buffer& storage : trial.storage) all = joined(all, storage.download());
  return all;
}

void expect_same_as_alone(const Target& gpu, int ranks, const Zero& zero, bool reaches = true) {
  static const Values expected = alone();
  run_ranks(ranks, [&](const Rank& thread) {
    Trial trial(gpu, model(), 2 * kSteps);
    std::vector<Buffer> seen;
    seen.reserve(trial.storage.size());
    for (const Buffer& storage : trial.storage) {
      seen.emplace_back(gpu, storage.view().dtype, storage.view().shape);
    }
    const std::array streams{make_stream(), make_stream(), make_stream()};
    Optimizer& optimizer = *trial.optimizer;
    optimizer.set_stream(streams[0].get());
    optimizer.distribute({.group = std::make_shared<StreamRank>(thread, reaches), .zero = zero});
    for (int round = 0; round < kSteps; ++round) {
      backward(trial, round, streams);
      optimizer.set_stream(streams[2].get());
      trial.step();
    }
    // As a forward pass would, this reads each weight with nothing but `wait` before it.
    for (std::size_t i = 0; i < seen.size(); ++i) {
      cudaStream_t stream = streams[i % 2].get();
      optimizer.set_stream(stream);
      optimizer.wait(zero.overlap_gather ? std::optional(i) : std::nullopt);
      const TensorView& storage = trial.storage[i].view();
      must(cudaMemcpyAsync(seen[i].view().data, storage.data, storage.bytes(), cudaMemcpyDefault,
                           stream));
    }
    for (const Stream& stream : streams) must(cudaStreamSynchronize(stream.get()));
    thread->all_gather({});  // What follows waits for the whole GPU.
    Values all{optimizer.report().value().grad_norm};
    for (const Buffer& buffer : seen) all = joined(all, buffer.download());
    EXPECT_TRUE(same(all, expected));
  });
}

TEST_P(Either, ZeroOrdersItsWorkAcrossStreams) {
  const bool offload = GetParam().offload;
  expect_same_as_alone(gpu, 2,
                       {.stage = offload ? 1 : 2, .overlap_gather = true, .bucket_bytes = 8192});
}

TEST_P(Gpu, ZeroOrdersItsWorkWithTheEnginesReduceScatter) {
  expect_same_as_alone(gpu, 2, {.stage = 1, .reduce_scatter = true, .bucket_bytes = 16384});
}

TEST_P(Gpu, ZeroOrdersItsWorkAcrossSets) {
  expect_same_as_alone(gpu, 2, {.stage = 2, .group_size = 1});
}

TEST(ZeroOnGpu, AnEngineThatCannotReachTheGpuSumsOnTheHost) {
  expect_same_as_alone(cuda_target(false), 2, {.stage = 2, .reduce_scatter = true}, false);
}

TEST_P(Gpu, AShardedOptimizerMayGoInTheMiddleOfBackwardAndAfterItsStreams) {
  run_ranks(2, [&](const Rank& thread) {
    for (const std::size_t announced : {1, 2}) {  // Only the second completes a bucket.
      Trial trial(gpu, {{bfloat16, bfloat16, 9}, {bfloat16, bfloat16, 9}}, 1);
      Stream own = make_stream();
      trial.optimizer->set_stream(own.get());
      trial.optimizer->distribute(
          {.group = std::make_shared<StreamRank>(thread), .zero = {.stage = 2}});
      for (std::size_t i = 0; i < announced; ++i) {
        trial.optimizer->gradient_ready(i, trial.gradients[0][i].view());
      }
      own.reset();
      trial.optimizer.reset();
      thread->all_gather({});
      EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);  // The emulator faults on freed memory.
    }
  });
}

TEST_P(Gpu, ToolsThatAreFarAheadOfTheGpuKeepEachCallsTable) {
  constexpr int kCalls = 80;
  const Buffer from(gpu, float32, {kCalls}), to(gpu, float32, {kCalls});
  const Values values = rounded(float32, Random(1).uniform(kCalls));
  from.upload(values);
  auto ops = make_device_ops(gpu.device, {});
  ops->set_stream(stream.get());
  for (int i = 0; i < kCalls; ++i) {
    ChunkList list;
    add_chunks(list.chunks,
               {{.data = from.view().data, .dtype = float32, .present = true}, i, 1, i});
    ops->pack(list, to.view().data, nullptr);
  }
  ops.reset();
  EXPECT_TRUE(same(to.download(), values));
}

#ifdef HALFSTEP_TESTS_EMULATE_CUDA
TEST(Costs, ASteadyBackwardUnderZeroWaitsForNothingThatItQueued) {
  run_ranks(2, [](const Rank& thread) {
    Trial trial(cuda_target(false), model(), 2 * kSteps);
    const std::array streams{make_stream(), make_stream(), make_stream()};
    trial.optimizer->distribute(
        {.group = std::make_shared<StreamRank>(thread),
         .zero = {.stage = 2, .overlap_gather = true, .bucket_bytes = 8192}});
    const auto counters_of_all = [&] {
      thread->all_gather({});
      const emulator::Counters now = emulator::counters();
      thread->all_gather({});
      return now;
    };
    for (int round = 0; round < kSteps; ++round) {
      backward(trial, round, streams);
      trial.step();
    }
    const auto before = counters_of_all();
    backward(trial, 0, streams);
    const auto after = counters_of_all();
    EXPECT_GT(after.launches, before.launches);
    EXPECT_LE(after.newest_awaited, before.queued);
    EXPECT_EQ(after.device_allocations, before.device_allocations);
    EXPECT_EQ(after.pageable_copies, before.pageable_copies);
  });
}
#endif

}  // namespace
}  // namespace halfstep::test

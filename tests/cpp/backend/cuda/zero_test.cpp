// ZeRO with a communicator that works on its own streams, and a caller who keeps changing streams.
#include "support/stream_ranks.h"
#include "support/watched_rank.h"
#include "support/zero_model.h"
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

void expect_same_as_alone(const Target& gpu, int ranks, const Zero& zero, bool reaches = true,
                          std::string_view nodes = {}) {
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
    optimizer.distribute({.group = std::make_shared<StreamRank>(thread, reaches),
                          .zero = on_node(zero, nodes, *thread)});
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

TEST_P(Gpu, ZeroGathersAnExternalUpdateOnlyOnceItIsInTheWeights) {
  const auto train = [](const Target& target, const std::shared_ptr<Communicator>& ranks) {
    const Stream own = make_stream();
    Trial trial(target, model(), 1, {.rule = "external", .loss_scale = 1.0});
    trial.optimizer->set_stream(own.get());
    if (ranks) trial.optimizer->distribute({.group = ranks, .zero = {.stage = 1}});
    trial.step(0);
    descend(target, *trial.optimizer);
    trial.optimizer->finish_step();
    must(cudaStreamSynchronize(own.get()));
    if (ranks) ranks->all_gather({});  // What follows waits for the whole GPU.
    Values all;
    for (const Buffer& storage : trial.storage) all = joined(all, storage.download());
    return all;
  };
  const Values expected = train(cpu_target(), nullptr);
  run_ranks(2, [&](const Rank& thread) {
    EXPECT_TRUE(same(train(gpu, std::make_shared<StreamRank>(thread, true)), expected));
  });
}

TEST_P(Gpu, ZeroOrdersItsWorkAcrossSets) {
  expect_same_as_alone(gpu, 2, {.stage = 2, .group_size = 1});
}

TEST_P(Gpu, ZeroOrdersItsWorkAcrossNodes) {
  expect_same_as_alone(gpu, 4, {.stage = 2, .overlap_gather = true, .bucket_bytes = 16384}, true,
                       "aabb");
}

/// Gradients that each fill a bucket.
constexpr std::size_t kBuckets = 6;
constexpr std::int64_t kBucketBytes = 1024;
std::vector<Spec> full_buckets() { return {kBuckets, {bfloat16, bfloat16, kBucketBytes / 2}}; }

/// As the next user of a caching allocator's block would.
void overwrite(void* memory, std::size_t bytes, const Stream& stream) {
  must(cudaMemsetAsync(memory, 0x7F, bytes, stream.get()));
}

/// Runs `body` on two ranks, with `full_buckets` under ZeRO, and a stream that is the current one.
void on_two_streams(const Target& gpu, int stage, bool reaches,
                    const std::function<void(Trial&, const Stream&, Watched&)>& body) {
  run_ranks(2, [&](const Rank& thread) {
    const Stream stream = make_stream();
    // Like torch's, it never waits for the GPU, and its blocks may still be in use on the stream.
    std::vector<std::shared_ptr<void>> blocks;
    const auto allocator = [&](std::size_t bytes, Device /*device*/) {
      void* block = nullptr;
      must(cudaMalloc(&block, bytes));
      overwrite(block, bytes, stream);
      return blocks.emplace_back(block, cudaFree);
    };
    Trial trial(gpu, full_buckets(), 2, {.loss_scale = 1.0, .allocator = allocator});
    const auto ranks = std::make_shared<Watched>(std::make_shared<StreamRank>(thread, reaches));
    trial.optimizer->set_stream(stream.get());
    trial.optimizer->distribute(
        {.group = ranks, .zero = {.stage = stage, .bucket_bytes = kBucketBytes}});
    body(trial, stream, *ranks);
    thread->all_gather({});
    must(cudaDeviceSynchronize());
  });
}

Values norms_of(const std::vector<Buffer>& gradients) {
  Values norms;
  for (const Buffer& gradient : gradients) norms.push_back(norm_of(gradient.download(), kInf));
  return norms;
}

Values mean_norms(Optimizer& optimizer) {
  Values norms;
  for (const auto& norm : optimizer.mean_norms(kInf)) norms.push_back(norm.value_or(kNan));
  return norms;
}

TEST_P(Gpu, AGradientThatZeroHasReleasedMayBeOverwrittenAtOnce) {
  enum class Release { of_owner, when_taken, at_end };
  for (const Release release : {Release::of_owner, Release::when_taken, Release::at_end}) {
    on_two_streams(gpu, 2, true, [&](Trial& trial, const Stream& own, Watched& /*ranks*/) {
      Optimizer& optimizer = *trial.optimizer;
      const std::vector<Buffer>& gradients = trial.gradients[0];
      const Values expected = norms_of(gradients);
      std::size_t freed = 0;
      const auto free = [&](std::size_t i) {
        overwrite(gradients[i].view().data, kBucketBytes, own);
        ++freed;
      };
      for (std::size_t i = kBuckets; i-- > 0;) {
        std::shared_ptr<void> owner;
        if (release == Release::of_owner) owner = {&trial, [&free, i](void*) { free(i); }};
        optimizer.lend_gradient(i, {gradients[i].view(), std::exchange(owner, {})});
        if (release == Release::at_end) continue;
        EXPECT_EQ(optimizer.take_sent_gradients(), std::vector{i});
        if (release == Release::when_taken) free(i);
      }
      if (release == Release::of_owner) {
        EXPECT_EQ(freed, kBuckets - 2);
      }
      optimizer.end_backward();
      for (std::size_t i = 0; release == Release::at_end && i < kBuckets; ++i) free(i);
      EXPECT_EQ(freed, kBuckets);
      EXPECT_TRUE(same(mean_norms(optimizer), expected));
    });
  }
}

TEST_P(Gpu, ZeroSendsAtAQueryTheGradientsThatAreStillBeingWritten) {
  for (const bool reaches : {true, false}) {
    on_two_streams(gpu, 1, reaches, [](Trial& trial, const Stream& own, Watched& /*ranks*/) {
      const Values first = norms_of(trial.gradients[0]), second = norms_of(trial.gradients[1]);
      trial.feed(0);
      EXPECT_TRUE(same(mean_norms(*trial.optimizer), first));
      trial.copy_gradients(0, 1, own.get());
      trial.feed(0);
      EXPECT_TRUE(same(mean_norms(*trial.optimizer), second));
    });
  }
}

TEST_P(Gpu, AfterAFailedGatherNothingWritesToTheWeights) {
  on_two_streams(gpu, 1, true, [](Trial& trial, const Stream& own, Watched& ranks) {
    trial.step(0);
    trial.feed(0);
    ranks.watch = [&](const Exchange& exchange) {
      const void* last = trial.weights.back().view().data;
      const int peer = 1 - ranks.rank();
      if (exchange.to[peer].data == last || exchange.from[peer].data == last) {
        throw CommunicationError("pretended");
      }
    };
    EXPECT_EQ(error_from<CommunicationError>([&] { trial.step(); }), "pretended");
    ranks.watch = {};
    for (const Buffer& weight : trial.weights) {
      must(cudaMemsetAsync(weight.view().data, 0, kBucketBytes, own.get()));
    }
    must(cudaStreamSynchronize(own.get()));
    ranks.all_gather({});
    for (const Buffer& weight : trial.weights) {
      EXPECT_TRUE(same(weight.download(), Values(kBucketBytes / 2, 0)));
    }
  });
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
TEST(Costs, BackwardsStreamWaitsForNoneOfZerosWork) {
  for (const std::string_view nodes : {"aa", "aabb"}) {
    run_ranks(static_cast<int>(nodes.size()), [&](const Rank& thread) {
      Trial trial(cuda_target(false), full_buckets(), 1);
      const Stream stream = make_stream();
      Optimizer& optimizer = *trial.optimizer;
      optimizer.set_stream(stream.get());
      optimizer.distribute(
          {.group = std::make_shared<StreamRank>(thread),
           .zero = on_node({.stage = 1, .bucket_bytes = kBucketBytes}, nodes, *thread)});
      const auto announce_all = [&] {
        for (std::size_t i = kBuckets; i-- > 0;)
          optimizer.gradient_ready(i, trial.gradients[0][i].view());
      };
      const auto counters_of_all = [&] {
        must(cudaStreamSynchronize(stream.get()));
        thread->all_gather({});
        const emulator::Counters now = emulator::counters();
        thread->all_gather({});
        return now;
      };
      announce_all();
      trial.step();
      const auto before = counters_of_all();
      announce_all();
      const auto after = counters_of_all();
      EXPECT_GE(after.launches - before.launches, std::ssize(nodes) * std::int64_t{kBuckets});
      EXPECT_EQ(after.kernels_run, before.kernels_run);
    });
  }
}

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
